package config

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
)

const variablePrefix = "GEMINGA_"

var wordBoundary = regexp.MustCompile(`([a-z])([A-Z])`)

// variableOf turns storage.cacheSize into GEMINGA_STORAGE_CACHE_SIZE.
func variableOf(key string) string {
	return variablePrefix + strings.ToUpper(strings.ReplaceAll(wordBoundary.ReplaceAllString(key, "${1}_${2}"), ".", "_"))
}

func (l *loader) readEnvironment(environment []string) error {
	keys := settings()
	for _, pair := range environment {
		name, value, _ := strings.Cut(pair, "=")
		if !strings.HasPrefix(name, variablePrefix) || strings.TrimSpace(value) == "" {
			continue
		}
		key := slices.MinFunc(keys, func(a, b string) int { return distance(name, variableOf(a)) - distance(name, variableOf(b)) })
		if name == variableOf(key) {
			if err := l.set(Flag{Name: name, Key: key, Value: value}); err != nil {
				return err
			}
		} else if distance(name, variableOf(key)) <= maxTypos(key) {
			return fmt.Errorf("the variable %s is no setting; the nearest is %s", name, variableOf(key))
		}
	}
	return nil
}

// maxTypos says how far a variable may be from a setting's and still be a mistyping of it.
// Any further and it is someone else's: Kubernetes sets GEMINGA_PORT for a service of that name.
func maxTypos(key string) int {
	if len(key) < 8 {
		return 1
	}
	return 2
}
