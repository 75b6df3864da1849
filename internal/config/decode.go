package config

import (
	"cmp"
	"errors"
	"fmt"
	"reflect"
	"strconv"
	"strings"
	"unicode/utf8"

	"go.yaml.in/yaml/v3"

	"github.com/geminga-mq/geminga/internal/geoaddr"
)

const maxValues = 100_000

// decoder copies YAML into the settings. The library's own decoding would not say which key was
// meant, nor remember the lines for the checks that come afterwards.
type decoder struct {
	where func(*yaml.Node) string
	setAt map[string]string
}

func (d decoder) decode(node *yaml.Node, target reflect.Value, key string) error {
	where := d.where(node)
	if node.Kind == yaml.AliasNode {
		node = node.Alias
	}
	if isNull(node) {
		return nil
	}
	// An alias repeats all that its anchor holds, so a small file can stand for a huge one.
	d.setAt[key] = where
	if len(d.setAt) > maxValues {
		return fmt.Errorf("%s: the settings have more than %d values", where, maxValues)
	}
	switch target.Kind() {
	case reflect.Struct:
		if strings.Contains(node.Value, ":\u00a0") { // which makes one text of a key and its value
			return fmt.Errorf("%s: this line has a no-break space where YAML needs a plain one", where)
		}
		if node.Kind != yaml.MappingNode {
			return fmt.Errorf("%s: %s must hold settings, such as \"%s: ...\"", where, cmp.Or(key, "the file"), keyOf(target.Type().Field(0)))
		}
		return d.decodeSection(node, target, key)
	case reflect.Slice:
		return d.decodeList(node, target, key)
	default:
		if node.Kind != yaml.ScalarNode {
			return fmt.Errorf("%s: %s takes a single value", where, key)
		}
		if err := setScalar(target, strings.TrimSpace(node.Value)); err != nil {
			return fmt.Errorf("%s: %s cannot be %q: %w", where, key, geoaddr.Public(node.Value), err)
		}
		return nil
	}
}

func (d decoder) decodeSection(node *yaml.Node, target reflect.Value, section string) error {
	lines := map[string]int{}
	for i := 0; i < len(node.Content); i += 2 {
		name, value := node.Content[i], node.Content[i+1]
		field, ok := fieldByKey(target, name.Value)
		if !ok {
			return unknownKey(d.where(name), section, name.Value, target.Type())
		}
		key := join(section, name.Value)
		if line, twice := lines[key]; twice {
			return fmt.Errorf("%s: %s is set twice, first on line %d", d.where(name), key, line)
		}
		lines[key] = name.Line
		if err := d.decode(value, field, key); err != nil {
			return err
		}
	}
	return nil
}

func (d decoder) decodeList(node *yaml.Node, target reflect.Value, key string) error {
	items := node.Content
	if node.Kind == yaml.ScalarNode && target.Type().Elem().Kind() == reflect.String {
		// No name or address has a comma, so "a" and "a, b" can only mean lists.
		for item := range strings.SplitSeq(node.Value, ",") {
			items = append(items, &yaml.Node{Kind: yaml.ScalarNode, Tag: "!!str", Value: item, Line: node.Line})
		}
	} else if node.Kind != yaml.SequenceNode {
		return fmt.Errorf("%s: %s must be a list, with \"- \" before each item", d.where(node), key)
	}
	target.Set(reflect.MakeSlice(target.Type(), len(items), len(items)))
	for i, item := range items {
		if isNull(item) {
			return fmt.Errorf("%s: %s has an empty item", d.where(item), key)
		}
		if err := d.decode(item, target.Index(i), index(key, i)); err != nil {
			return err
		}
	}
	return nil
}

func setScalar(target reflect.Value, text string) (err error) {
	if strings.ContainsRune(text, utf8.RuneError) {
		return errors.New("save the file as UTF-8")
	}
	switch value := target.Addr().Interface().(type) {
	case *string:
		*value = text
	case *bool:
		*value, err = parseBool(text)
	case *int:
		*value, err = strconv.Atoi(text)
		if err != nil {
			err = errors.New("write a whole number")
		}
	case *Size:
		*value, err = parseSize(text)
	case *Duration:
		*value, err = parseDuration(text)
	default:
		panic(fmt.Sprintf("config: no parser for %T", value))
	}
	return err
}

func parseBool(text string) (bool, error) {
	switch strings.ToLower(text) {
	case "true", "yes", "on", "1":
		return true, nil
	case "false", "no", "off", "0":
		return false, nil
	}
	return false, errors.New("write true or false")
}

func isNull(node *yaml.Node) bool { return node.ShortTag() == "!!null" }
