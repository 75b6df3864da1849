package config

import (
	"fmt"
	"reflect"
	"regexp"
	"slices"
	"strings"

	"github.com/hbollon/go-edlib"
)

func keyOf(field reflect.StructField) string { return field.Tag.Get("yaml") }

func join(section, name string) string { return strings.TrimPrefix(section+"."+name, ".") }

func index(key string, i int) string { return fmt.Sprintf("%s[%d]", key, i) }

func fieldByKey(section reflect.Value, name string) (reflect.Value, bool) {
	if section.Kind() == reflect.Struct {
		for field, value := range section.Fields() {
			if keyOf(field) == name {
				return value, true
			}
		}
	}
	return reflect.Value{}, false
}

// settings returns the full key of every setting. A list counts as one.
func settings() []string { return appendSettings(nil, reflect.TypeFor[Config](), "") }

func appendSettings(keys []string, typ reflect.Type, section string) []string {
	for field := range typ.Fields() {
		if key := join(section, keyOf(field)); field.Type.Kind() == reflect.Struct {
			keys = appendSettings(keys, field.Type, key)
		} else {
			keys = append(keys, key)
		}
	}
	return keys
}

// unknownKey names the nearest key of the same section or, if it is nearer still, one of another
// section: that is what wrong indentation looks like.
func unknownKey(where, section, name string, typ reflect.Type) error {
	nearest, least := "", 0
	consider := func(key, spelling string) {
		if d := distance(name, spelling); nearest == "" || d < least {
			nearest, least = key, d
		}
	}
	if typ.Kind() == reflect.Struct {
		for field := range typ.Fields() {
			consider(join(section, keyOf(field)), keyOf(field))
		}
	}
	for _, key := range settings() {
		top, _, _ := strings.Cut(key, ".")
		consider(top, top)
		consider(key, key[strings.LastIndex(key, ".")+1:])
		consider(key, key)
	}
	if nearest == join(section, name) {
		return fmt.Errorf("%s: write %s as nested keys, without the dot", where, nearest)
	}
	return fmt.Errorf("%s: there is no setting %q; the nearest is %q", where, join(section, name), nearest)
}

var separators = strings.NewReplacer("_", "", "-", "")

// distance counts the typos between two keys: a letter added, left out, changed, or swapped with its neighbour. Letter
// case and word separators cost nothing.
func distance(from, to string) int {
	return edlib.OSADamerauLevenshteinDistance(separators.Replace(strings.ToLower(from)), separators.Replace(strings.ToLower(to)))
}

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
