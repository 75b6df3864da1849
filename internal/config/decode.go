package config

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"reflect"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/hbollon/go-edlib"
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

type Size int64

// Binary multiples of a byte.
const (
	KiB Size = 1 << (10 * (iota + 1))
	MiB
	GiB
	TiB
)

// Duration is a time.Duration that is written with a unit.
type Duration time.Duration

var sizeUnits = map[string]Size{
	"": 1, "b": 1, "byte": 1, "bytes": 1,
	"kb": 1e3, "mb": 1e6, "gb": 1e9, "tb": 1e12,
	"kib": KiB, "mib": MiB, "gib": GiB, "tib": TiB,
	"ki": KiB, "mi": MiB, "gi": GiB, "ti": TiB,
}

var durationUnits = map[string]time.Duration{
	"us": time.Microsecond, "µs": time.Microsecond,
	"ms": time.Millisecond, "millisecond": time.Millisecond, "milliseconds": time.Millisecond,
	"s": time.Second, "sec": time.Second, "secs": time.Second, "second": time.Second, "seconds": time.Second,
	"m": time.Minute, "min": time.Minute, "mins": time.Minute, "minute": time.Minute, "minutes": time.Minute,
	"h": time.Hour, "hr": time.Hour, "hour": time.Hour, "hours": time.Hour,
	"d": 24 * time.Hour, "day": 24 * time.Hour, "days": 24 * time.Hour,
	"w": 7 * 24 * time.Hour, "y": 365 * 24 * time.Hour,
}

// quantity matches a number and its unit. Zs takes in the no-break spaces that come with pasted text.
var quantity = regexp.MustCompile(`^[\s\p{Zs}]*(\d+(?:\.\d+)?|\.\d+)[\s\p{Zs}]*(\pL*)[\s\p{Zs}]*`)

// cutQuantity splits the first number and its unit, in lower case, off text.
func cutQuantity(text string) (number float64, unit, rest string, ok bool) {
	match := quantity.FindStringSubmatch(text)
	if match == nil {
		return 0, "", "", false
	}
	number, err := strconv.ParseFloat(match[1], 64)
	return number, strings.ToLower(match[2]), text[len(match[0]):], err == nil
}

// parseSize is ours because the libraries guess what "128M" means, and know no pasted no-break space.
func parseSize(text string) (Size, error) {
	number, unit, rest, ok := cutQuantity(text)
	multiple, known := sizeUnits[unit]
	if ok && rest == "" && len(unit) == 1 && strings.Contains("kmgt", unit) {
		// To Java "128M" is 128 MiB and to Kubernetes 128 MB, so either reading would surprise someone.
		return 0, fmt.Errorf("the unit is ambiguous: write %[1]siB or %[1]sB", strings.ToUpper(unit))
	}
	if !ok || !known || rest != "" {
		return 0, errors.New("write a size, such as 64MiB or 1.5GB")
	}
	bytes := number * float64(multiple)
	if bytes >= math.MaxInt64 {
		return 0, errors.New("that is too large")
	}
	return Size(math.Round(bytes)), nil
}

// String gives the size in the largest binary unit that divides it.
func (s Size) String() string {
	for i, unit := range []string{"TiB", "GiB", "MiB", "KiB"} {
		if multiple := TiB >> (10 * i); s != 0 && s%multiple == 0 {
			return fmt.Sprintf("%d%s", s/multiple, unit)
		}
	}
	return fmt.Sprintf("%dB", int64(s))
}

// parseDuration is ours because time.ParseDuration knows no days, and no space or word as in "30 seconds".
func parseDuration(text string) (Duration, error) {
	var total float64
	for more := true; more; more = text != "" {
		number, unit, rest, ok := cutQuantity(text)
		multiple, known := durationUnits[unit]
		if !ok || (!known && (number != 0 || unit != "")) {
			return 0, errors.New("write a duration with its unit, such as 30s or 150ms")
		}
		total += number * float64(multiple)
		text = rest
	}
	if total >= math.MaxInt64 {
		return 0, errors.New("that is too long")
	}
	return Duration(math.Round(total)), nil
}

func (d Duration) String() string { return time.Duration(d).String() }

// Set makes a Duration a flag's value, so that flags take the spellings that files do.
func (d *Duration) Set(text string) (err error) {
	*d, err = parseDuration(text)
	return err
}

func (*Duration) Type() string { return "duration" }
