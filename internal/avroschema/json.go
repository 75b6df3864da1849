package avroschema

import (
	"bytes"
	"encoding/json"
	"errors"
	"strings"
)

// A JSON value is nil, a bool, a string, an int64, a float64, a []any or an object. A number that fits neither type stays a
// json.Number.
type object = map[string]any

// maxJSONDepth is Pulsar's limit.
const maxJSONDepth = 1000

// WithoutComments returns a copy of JSON that has spaces in place of its comments, which are as in Java.
func WithoutComments(text []byte) []byte {
	text = bytes.Clone(text)
	inString := false
	for i := 0; i < len(text); i++ {
		size := 0
		switch rest := text[i:]; {
		case inString && rest[0] == '\\':
			i++
		case rest[0] == '"':
			inString = !inString
		case inString:
		case bytes.HasPrefix(rest, []byte("//")):
			size = bytes.IndexAny(rest, "\r\n")
			if size < 0 {
				size = len(rest)
			}
		case bytes.HasPrefix(rest, []byte("/*")):
			end := bytes.Index(rest[2:], []byte("*/"))
			if end < 0 {
				return text
			}
			size = end + 4
		}
		copy(text[i:], bytes.Repeat([]byte{' '}, size))
	}
	return text
}

func (p *parser) readJSON(definition []byte) (value any, err error) {
	plain := WithoutComments(definition)
	decoder := json.NewDecoder(bytes.NewReader(plain))
	decoder.UseNumber()
	if err := decoder.Decode(&value); err != nil {
		return nil, errors.New("it is not JSON: " + err.Error())
	}
	if bytes.ContainsFunc(definition[decoder.InputOffset():], func(r rune) bool { return r > ' ' }) {
		return nil, errors.New("something follows its end, where not even a comment may be")
	}
	p.needsV2 = !json.Valid(definition)
	return p.withNumbers(value, 1), nil
}

func (p *parser) withNumbers(value any, depth int) any {
	switch value := value.(type) {
	case json.Number:
		if n, err := value.Int64(); err == nil {
			return n
		}
		n, err := value.Float64()
		p.needsV2 = p.needsV2 || err != nil
		if err == nil && strings.ContainsAny(value.String(), ".eE") {
			return n
		}
		return value
	case []any:
		for i := range value {
			value[i] = p.withNumbers(value[i], depth+1)
		}
	case object:
		for key := range value {
			value[key] = p.withNumbers(value[key], depth+1)
		}
	default:
		return value
	}
	if depth > maxJSONDepth {
		p.flawed("it nests deeper than %d", maxJSONDepth)
	}
	return value
}
