// Package jackson reads JSON with the conversions of Jackson, the library with which Pulsar reads a request's body. Tools
// written for Pulsar depend on them without knowing it, most often by putting a number in quotes.
//
//	Wanted            Also taken
//	a whole number    its digits in quotes; a fraction, which is cut off
//	a fraction        the same in quotes
//	a boolean         "true", "True" or "TRUE", and so for false; a whole number, of which only 0 is false
//	any of those      "" or "null", for null
//	a string          a number or a boolean, as it is written
//	an [Enum]         its constant's index, in quotes or not
//
// Spaces around a quoted value of these kinds do not count, except in a string. All else is as in encoding/json, whose
// errors it returns.
package jackson

import (
	"bytes"
	"cmp"
	"encoding"
	"encoding/json"
	"math"
	"reflect"
	"slices"
	"strconv"
	"strings"
)

// An Enum is a type that stands for one of Pulsar's enums.
type Enum interface {
	// Constants returns their names, in Pulsar's order.
	Constants() []string
}

// Unmarshal reads data into what a pointer points to. It returns the keys, sorted, that set something for which a struct
// has no field.
func Unmarshal(data []byte, into any) (unknown []string, err error) {
	if !json.Valid(data) {
		return nil, json.Unmarshal(data, into)
	}
	var value any
	decoder := json.NewDecoder(bytes.NewReader(data))
	decoder.UseNumber()
	if err := decoder.Decode(&value); err != nil {
		return nil, err
	}
	converted, err := json.Marshal(convert(value, reflect.TypeOf(into), &unknown))
	if err != nil {
		return nil, err
	}
	return slices.Compact(slices.Sorted(slices.Values(unknown))), json.Unmarshal(converted, into)
}

// IsBlank reports whether data is a text that stands for null in what a pointer points to. Unmarshal then stores nothing,
// which a caller that needs a value must not take for 0 or false.
func IsBlank(data []byte, into any) bool {
	var text string
	return bytes.HasPrefix(bytes.TrimSpace(data), []byte(`"`)) && json.Unmarshal(data, &text) == nil && convert(text, reflect.TypeOf(into), nil) == nil
}

// convert leaves alone whatever it cannot make fit, so that encoding/json says what is wrong with it.
func convert(value any, wanted reflect.Type, unknown *[]string) any {
	for wanted.Kind() == reflect.Pointer {
		wanted = wanted.Elem()
	}
	switch target := reflect.New(wanted).Interface().(type) {
	case Enum:
		return toConstant(value, target.Constants())
	case json.Unmarshaler, encoding.TextUnmarshaler:
		return value
	}
	switch value := value.(type) {
	case []any:
		for i := 0; i < len(value) && wanted.Kind() == reflect.Slice; i++ {
			value[i] = convert(value[i], wanted.Elem(), unknown)
		}
	case map[string]any:
		for key, inner := range value {
			if held := typeUnder(wanted, key); held != nil {
				value[key] = convert(inner, held, unknown)
			} else if wanted.Kind() == reflect.Struct && inner != nil && inner != "" {
				*unknown = append(*unknown, key)
			}
		}
	case string:
		return fromString(value, wanted)
	case json.Number:
		return fromNumber(value, wanted)
	case bool:
		if wanted.Kind() == reflect.String {
			return strconv.FormatBool(value)
		}
	}
	return value
}

// typeUnder returns the type that a map or a struct has for a key, or nil.
func typeUnder(object reflect.Type, key string) reflect.Type {
	if object.Kind() == reflect.Map {
		return object.Elem()
	}
	if object.Kind() != reflect.Struct {
		return nil
	}
	for _, field := range reflect.VisibleFields(object) {
		name, _, _ := strings.Cut(field.Tag.Get("json"), ",")
		if field.IsExported() && name != "-" && (name != "" || !field.Anonymous) && strings.EqualFold(cmp.Or(name, field.Name), key) {
			return field.Type
		}
	}
	return nil
}

func isWhole(t reflect.Type) bool { return t.Kind() >= reflect.Int && t.Kind() <= reflect.Uint64 }

func isFraction(t reflect.Type) bool {
	return t.Kind() == reflect.Float32 || t.Kind() == reflect.Float64
}

func fromString(value string, wanted reflect.Type) any {
	text, boolean := strings.TrimSpace(value), wanted.Kind() == reflect.Bool
	switch {
	case !boolean && !isWhole(wanted) && !isFraction(wanted):
	case text == "" || text == "null":
		return nil
	case boolean:
		if on, err := strconv.ParseBool(text); err == nil && len(text) > 1 {
			return on
		}
	case isWhole(wanted):
		if n, err := strconv.ParseInt(text, 10, 64); err == nil {
			return n
		}
	default:
		if n, err := strconv.ParseFloat(text, 64); err == nil && !math.IsNaN(n) && !math.IsInf(n, 0) {
			return n
		}
	}
	return value
}

func fromNumber(value json.Number, wanted reflect.Type) any {
	switch whole := !strings.ContainsAny(value.String(), ".eE"); {
	case wanted.Kind() == reflect.String:
		return value.String()
	case wanted.Kind() == reflect.Bool && whole:
		return strings.Trim(value.String(), "-0") != ""
	case isWhole(wanted) && !whole:
		if n, err := value.Float64(); err == nil && math.Abs(n) < math.MaxInt64 {
			return int64(n)
		}
	}
	return value
}

func toConstant(value any, constants []string) any {
	var text string
	switch value := value.(type) {
	case string:
		text = strings.TrimSpace(value)
	case json.Number:
		text = value.String()
	default:
		return value
	}
	if i, err := strconv.Atoi(text); err == nil && i >= 0 && i < len(constants) {
		return constants[i]
	}
	return text
}
