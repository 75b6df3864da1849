// Package avroschema parses Avro schemas as leniently as Pulsar does.
package avroschema

import (
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"

	"github.com/hamba/avro/v2"
)

const (
	maxDepth = 200
	// MaxTypes bounds the types and fields of one schema.
	MaxTypes = 50_000

	// DefaultProperty holds a field's default, as JSON, where the parser does not judge it.
	DefaultProperty = "geminga.default"
)

// Parse returns a schema whose names are escaped where Avro would refuse them.
func Parse(definition []byte) (avro.Schema, error) {
	var tree any
	if err := json.Unmarshal(definition, &tree); err != nil {
		return nil, err
	}
	if tree == nil {
		return nil, errors.New("it is null")
	}
	var l relaxer
	tree = l.relax(tree, 0)
	if l.err != nil {
		return nil, l.err
	}
	relaxed, err := json.Marshal(tree)
	if err != nil {
		return nil, err
	}
	// The library's own cache would let one tenant's schema refer to the names of another's, and never shrink.
	return avro.ParseBytesWithCache(relaxed, "", &avro.SchemaCache{})
}

// relaxer rewrites what clients generate, and Pulsar accepts, into what Avro's specification allows:
// Java has "$" in the names of nested classes, and both it and Python give null as the default of any type.
type relaxer struct {
	types int
	err   error
}

func (l *relaxer) relax(node any, depth int) any {
	l.types++
	if depth > maxDepth || l.types > MaxTypes {
		l.err = fmt.Errorf("it has more than %d types and fields, or nests deeper than %d", MaxTypes, maxDepth)
		return nil
	}
	switch node := node.(type) {
	case string:
		return escapeName(node)
	case []any:
		for i := range node {
			node[i] = l.relax(node[i], depth+1)
		}
	case map[string]any:
		for _, key := range []string{"type", "items", "values", "name", "namespace", "aliases", "symbols"} {
			if value, ok := node[key]; ok {
				node[key] = l.relax(value, depth+1)
				l.types-- // counted with its owner
			}
		}
		if symbol, ok := node["default"].(string); ok && node["type"] == "enum" {
			node["default"] = escapeName(symbol)
		}
		fields, _ := node["fields"].([]any)
		for _, field := range fields {
			if field, ok := field.(map[string]any); ok {
				if value, has := field["default"]; has {
					text, _ := json.Marshal(value) // it came from JSON
					field[DefaultProperty] = string(text)
					delete(field, "default")
				}
			}
			l.relax(field, depth+1)
		}
	}
	return node
}

// escapeName spells out each byte that may not be where it is in a name.
func escapeName(name string) string {
	var escaped strings.Builder
	for i, c := range []byte(name) {
		startsPart := i == 0 || name[i-1] == '.'
		switch {
		case c == '_', 'a' <= c && c <= 'z', 'A' <= c && c <= 'Z', '0' <= c && c <= '9' && !startsPart:
			escaped.WriteByte(c)
		case c == '.' && !startsPart && i < len(name)-1:
			escaped.WriteByte(c)
		default:
			fmt.Fprintf(&escaped, "_x%02x", c)
		}
	}
	return escaped.String()
}

var escapedByte = regexp.MustCompile(`_x[0-9a-f]{2}`)

// Unescape returns the name that Parse would have escaped to this one.
func Unescape(name string) string {
	return escapedByte.ReplaceAllStringFunc(name, func(escaped string) string {
		c, _ := strconv.ParseUint(escaped[2:], 16, 8) // the pattern has checked it
		return string([]byte{byte(c)})
	})
}
