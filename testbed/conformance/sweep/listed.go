package sweep

import (
	_ "embed"
	"fmt"
	"slices"
	"strings"
)

//go:embed differences.txt
var listedText string

// Listed is the differences that are known. It remembers which of them have been seen.
type Listed struct{ lines []*line }

// A line has the patterns for a difference's operation, its call and what differs. One of each column must match.
type line struct {
	number  int
	columns [3][]string
	seen    [3]map[string]bool
}

// Known returns what differences.txt lists.
func Known() (*Listed, error) { return parseListed(listedText) }

func parseListed(text string) (*Listed, error) {
	listed, explained := new(Listed), false
	for i, row := range strings.Split(text, "\n") {
		if row == "" || strings.HasPrefix(row, "#") {
			explained = row != ""
			continue
		}
		columns := strings.Split(row, " | ")
		if len(columns) != 3 || !explained {
			return nil, fmt.Errorf("differences.txt:%d: a line has three columns, and a reason above it", i+1)
		}
		l := &line{number: i + 1}
		for c, column := range columns {
			l.columns[c], l.seen[c] = strings.Split(column, ", "), map[string]bool{}
		}
		listed.lines = append(listed.lines, l)
	}
	return listed, nil
}

// Unlisted returns the differences that no line has.
func (l *Listed) Unlisted(found []Difference) []Difference {
	return slices.DeleteFunc(slices.Clone(found), func(d Difference) bool {
		return slices.ContainsFunc(l.lines, func(l *line) bool { return l.takes(d) })
	})
}

func (l *line) takes(d Difference) bool {
	var matched [3]string
	for c, text := range []string{d.Operation, d.Call, d.What} {
		i := slices.IndexFunc(l.columns[c], func(pattern string) bool { return matches(pattern, text) })
		if i < 0 {
			return false
		}
		matched[c] = l.columns[c][i]
	}
	for c, pattern := range matched {
		l.seen[c][pattern] = true
	}
	return true
}

// Unseen returns the patterns that no difference has needed, of the lines whose operations have all been tried.
func (l *Listed) Unseen(tried func(Operation) bool) (unseen []string) {
	for _, l := range l.lines {
		if slices.ContainsFunc(Operations, func(o Operation) bool { return o.is(l.columns[0]...) && !tried(o) }) {
			continue
		}
		for c, patterns := range l.columns {
			for _, pattern := range patterns {
				if !l.seen[c][pattern] {
					unseen = append(unseen, fmt.Sprintf("differences.txt:%d: %s", l.number, pattern))
				}
			}
		}
	}
	return unseen
}
