package admincmd

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"math"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/geminga-mq/geminga/cmd/geminga/internal/cli"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/policy"
)

// adminOption is a flag, and the place of its value in the request.
type adminOption struct {
	name, short string
	place       place
	key         string
	value       valueKind
	usage       string

	defaultValue string // used if the flag is not given
	example      string // puts the flag in its command's example
	isRequired   bool
}

// place is the part of a request that takes a flag's value.
type place int

const (
	inBody place = iota // a key has dots between those of nested objects, and an empty one is the whole body
	inQuery
	inPath // in place of {key}
)

func (p place) option(name, short, key string, value valueKind, usage string) adminOption {
	return adminOption{name: name, short: short, place: p, key: key, value: value, usage: usage}
}

func bodyOption(name, short string, value valueKind, usage string) adminOption {
	return inBody.option(name, short, "", value, usage)
}

func (o adminOption) withDefault(fallback string) adminOption {
	o.defaultValue = fallback
	return o
}

func (o adminOption) withExample(example string) adminOption {
	o.example = example
	return o
}

func (o adminOption) required(example string) adminOption {
	o.example, o.isRequired = example, true
	return o
}

// register returns the flag's part in the command's example.
func (o adminOption) register(cmd *cobra.Command) string {
	usage := o.usage
	if o.isRequired {
		usage += " (required)"
	} else if o.defaultValue != "" && !o.value.isBoolFlag {
		usage += " (default " + o.defaultValue + ")"
	}
	cmd.Flags().VarP(&rawFlagValues{kind: o.value}, o.name, o.short, usage)
	if o.value.isBoolFlag {
		cmd.Flags().Lookup(o.name).NoOptDefVal = "true"
	}
	if o.value.choices != nil {
		_ = cmd.RegisterFlagCompletionFunc(o.name, cobra.FixedCompletions(o.value.choices, cobra.ShellCompDirectiveNoFileComp)) // the flag exists
	}
	switch {
	case o.example == "":
		return ""
	case o.value.isBoolFlag:
		return "--" + o.name
	}
	return "--" + o.name + " " + o.example
}

func (o adminOption) apply(cmd *cobra.Command, r *adminRequest) error {
	given := cmd.Flags().Lookup(o.name).Value.(*rawFlagValues).texts
	switch {
	case len(given) > 1 && !o.value.repeatable:
		return cli.Usagef("--%s is given twice", o.name)
	case len(given) > 0:
	case o.isRequired:
		return cli.Usagef("%s needs --%s, as in `%s`", cmd.Name(), o.name, strings.TrimSpace(cmd.Example))
	case o.defaultValue == "":
		return nil
	default:
		given = []string{o.defaultValue}
	}
	value, err := o.value.parse(strings.Join(given, ","))
	if err != nil {
		return cli.Usagef("--%s cannot be %q: %w", o.name, strings.Join(given, ","), err)
	}
	switch {
	case o.place == inQuery:
		r.query.Set(o.key, fmt.Sprint(value))
	case o.place == inPath && value == "":
		return cli.Usagef("--%s is empty", o.name)
	case o.place == inPath:
		r.path = strings.Replace(r.path, "{"+o.key+"}", names.Escape(fmt.Sprint(value)), 1)
	case o.key == "" && r.body == nil:
		r.body = value
	case o.key == "" || !setKey(r.object(), o.key, value):
		return cli.Usagef("--%s contradicts another flag", o.name)
	}
	return nil
}

// setKey reports false if the key has a value already.
func setKey(object map[string]any, key string, value any) bool {
	outer, inner, nested := strings.Cut(key, ".")
	if !nested {
		_, taken := object[key]
		object[key] = value
		return !taken
	}
	if object[outer] == nil {
		object[outer] = map[string]any{}
	}
	return setKey(object[outer].(map[string]any), inner, value)
}

type rawFlagValues struct {
	kind  valueKind
	texts []string
}

func (g *rawFlagValues) Set(text string) error { g.texts = append(g.texts, text); return nil }
func (g *rawFlagValues) String() string        { return strings.Join(g.texts, ",") }
func (g *rawFlagValues) Type() string          { return g.kind.name }

// valueKind turns a flag's text into a JSON value.
type valueKind struct {
	name       string
	parse      func(string) (any, error)
	isBoolFlag bool // the flag needs no value
	repeatable bool
	choices    []string
}

var (
	textValue = valueKind{name: "text", parse: func(text string) (any, error) { return text, nil }}
	listValue = valueKind{name: "list", repeatable: true, parse: func(text string) (any, error) { return splitList(text), nil }}
	intValue  = scaledValue("number", nil, 1, "write a whole number")
	boolValue = boolValueMeaning(true)
	fileValue = valueKind{name: "file", parse: func(path string) (any, error) { return readText(path) }}

	// Sizes and times are pulsar-admin's, in which K is 1024 and a bare time is in seconds. To go-humanize K is 1000.
	sizeValue      = sizeIn(1)
	secondsValue   = timeIn(1)
	millisValue    = scaledValue("time", milliUnits, 1, "write a whole number of seconds, or of ms, m, h, d, w or y")
	decimalValue   = valueKind{name: "number", parse: parseDecimal}
	pairsValue     = valueKind{name: "key=value,...", repeatable: true, parse: parsePairs}
	noPairsValue   = valueKind{name: "bool", isBoolFlag: true, parse: func(text string) (any, error) { return map[string]string{}, takesNoValue(text) }}
	messageIDValue = valueKind{name: "position", parse: parseMessageID, choices: []string{"earliest", "latest"}}
	timeUnits      = map[string]int64{"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400, "y": 365 * 86400}
	milliUnits     = map[string]int64{"ms": 1, "": 1e3, "s": 1e3, "m": 60e3, "h": 3600e3, "d": 86400e3, "w": 7 * 86400e3, "y": 365 * 86400e3}
	binaryUnits    = map[string]int64{
		"k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40, "kib": 1 << 10, "mib": 1 << 20, "gib": 1 << 30, "tib": 1 << 40,
	}
)

func sizeIn(unit int64) valueKind {
	return scaledValue("size", binaryUnits, unit, "write a whole number of bytes, or of K, M, G or T")
}

func timeIn(unit int64) valueKind {
	return scaledValue("time", timeUnits, unit, "write a whole number of seconds, or of m, h, d, w or y")
}

// scaledValue reads a number with one of the units, and gives it in the unit that the server takes. It
// rounds up, because 0 has a meaning of its own. So has -1, which passes unchanged.
func scaledValue(name string, units map[string]int64, unit int64, advice string) valueKind {
	return valueKind{name: name, parse: func(text string) (any, error) {
		text = strings.ToLower(strings.TrimSpace(text))
		digits := strings.TrimRight(text, "abcdefghijklmnopqrstuvwxyz")
		factor, known := units[text[len(digits):]]
		n, err := strconv.ParseInt(strings.TrimSpace(digits), 10, 64)
		factor = cmp.Or(factor, 1)
		switch {
		case err != nil, !known && digits != text:
			return nil, errors.New(advice)
		case n > (math.MaxInt64-unit)/factor:
			return nil, errors.New("it is too large")
		case n < 0:
			return n, nil
		}
		return (n*factor + unit - 1) / unit, nil
	}}
}

func boolValueMeaning(on bool) valueKind {
	return valueKind{name: "bool", isBoolFlag: true, parse: func(text string) (any, error) {
		given, err := strconv.ParseBool(text)
		if err != nil {
			return nil, errors.New("write true or false")
		}
		return given == on, nil
	}}
}

func oneOf(choices ...string) valueKind {
	return valueKind{name: "choice", choices: choices, parse: func(text string) (any, error) {
		if !slices.Contains(choices, text) {
			return nil, fmt.Errorf("write one of %s", strings.Join(choices, ", "))
		}
		return text, nil
	}}
}

func splitList(text string) []string {
	items := []string{}
	for item := range strings.SplitSeq(text, ",") {
		if item := strings.TrimSpace(item); item != "" {
			items = append(items, item)
		}
	}
	return items
}

func readText(path string) (string, error) {
	data, err := os.ReadFile(path)
	if bytes.Contains(data, []byte("PRIVATE KEY")) {
		return "", errors.New("it holds a private key, which must not leave its owner")
	}
	return string(data), err
}

func parseDecimal(text string) (any, error) {
	n, err := strconv.ParseFloat(text, 64)
	if err != nil || math.IsNaN(n) || math.IsInf(n, 0) {
		return nil, errors.New("write a number")
	}
	return n, nil
}

// parsePairs takes a comma for part of a value unless another key follows it.
func parsePairs(text string) (any, error) {
	pairs, last := map[string]string{}, ""
	for item := range strings.SplitSeq(text, ",") {
		if key, value, ok := strings.Cut(item, "="); ok && key != "" {
			pairs[key], last = value, key
		} else if last != "" {
			pairs[last] += "," + item
		} else {
			return nil, errors.New("write key=value")
		}
	}
	return pairs, nil
}

// parseMessageID returns an object that other flags can add to.
func parseMessageID(text string) (any, error) {
	named := map[string]int64{"earliest": -1, "latest": math.MaxInt64}
	if n, ok := named[text]; ok {
		return map[string]any{"ledgerId": n, "entryId": n}, nil
	}
	ledgerText, entryText, _ := strings.Cut(text, ":")
	ledger, err1 := strconv.ParseInt(ledgerText, 10, 64)
	entry, err2 := strconv.ParseInt(entryText, 10, 64)
	if err1 != nil || err2 != nil {
		return nil, errors.New("write earliest, latest, or LEDGER:ENTRY")
	}
	return map[string]any{"ledgerId": ledger, "entryId": entry}, nil
}

func policyVerbs(level policy.Level, specs []policy.Spec) (all []adminVerb) {
	for _, spec := range specs {
		if spec.Command != "" {
			all = append(all, verbsOf(spec, level)...)
		}
	}
	return all
}

func verbsOf(spec policy.Spec, level policy.Level) []adminVerb {
	argument, route := " NAMESPACE", namespaceRoute+"/"+spec.Path
	var scope []adminOption
	if level == policy.TopicLevel {
		argument, route = " TOPIC", topicRoute+"/"+spec.Path
		scope = []adminOption{inQuery.option("global", "g", "isGlobal", boolValue, "the policy of every region, not this region's own")}
	}
	get := verb("get-"+spec.Command+argument, "Show "+spec.Description, "GET "+route, scope...)
	set := verb("set-"+spec.Command+argument, "Set "+spec.Description, spec.SetMethod+" "+route, slices.Clone(scope)...)
	remove := verb(spec.RemoveVerb+"-"+spec.Command+argument, "Unset "+spec.Description, "DELETE "+route, slices.Clone(scope)...)
	get.options = append(get.options, inQuery.option("applied", "", "applied", boolValue, "show what holds, at whichever level it is set"))
	for _, param := range spec.Params {
		set.options = append(set.options, optionOf(param))
		if param.Unit == policy.Off {
			set.prepare = needsChoice(param.Key, "say whether to enable or disable it; see --help")
		}
		if param.InQuery && spec.QuotaType != "" {
			remove.options = append(remove.options, optionOf(param))
		}
	}
	if spec.QuotaType != "" { // the quotas are read all together
		get.use = "get-" + spec.Command + "s" + argument
		get.route += "Map"
		set.prepare = needsQuotaLimit
	}
	if level == policy.TopicLevel && spec.Name == policy.SubscriptionRatePolicy {
		return []adminVerb{ofOneSubscription(get), ofOneSubscription(set), ofOneSubscription(remove)}
	}
	return []adminVerb{get, set, remove}
}

var unitValues = map[policy.Unit]valueKind{
	policy.Count: intValue, policy.Decimal: decimalValue, policy.Text: textValue, policy.List: listValue,
	policy.Bytes: sizeValue, policy.Megabytes: sizeIn(1 << 20),
	policy.Milliseconds: millisValue, policy.Seconds: secondsValue, policy.Minutes: timeIn(60),
	policy.On: boolValue, policy.Off: boolValueMeaning(false),
}

func optionOf(p policy.Param) adminOption {
	o := adminOption{
		name: p.Flag, short: p.Short, key: p.Key, value: unitValues[p.Unit], usage: p.Usage,
		defaultValue: p.Default, example: p.Example, isRequired: p.Required,
	}
	if p.InQuery {
		o.place = inQuery
	}
	switch {
	case p.Choices != nil:
		last := len(p.Choices) - 1
		o.value = oneOf(p.Choices...)
		o.usage = cmp.Or(p.Usage, strings.Join(p.Choices[:last], ", ")+" or "+p.Choices[last])
	case p.Spellings != nil:
		o.value = valueKind{name: "text", parse: func(text string) (any, error) {
			if sent, ok := p.Spellings[strings.ToUpper(text)]; ok {
				return sent, nil
			}
			return nil, errors.New("write " + p.Usage)
		}}
	case p.Sends != "":
		o.value.parse = func(text string) (any, error) { return p.Sends, takesNoValue(text) }
	}
	return o
}

func takesNoValue(text string) error {
	if text != "true" {
		return errors.New("it takes no value")
	}
	return nil
}

// ofOneSubscription lets a verb on the rate of every subscription name one.
func ofOneSubscription(v adminVerb) adminVerb {
	v.options = append(slices.Clip(v.options), inQuery.option("subscription", "s", "subscription", textValue, "the rate of this subscription alone"))
	return v.withPrepare(func(r *adminRequest) error {
		if name := r.query.Get("subscription"); name != "" {
			r.path = strings.TrimSuffix(r.path, policy.SubscriptionRatePolicy) + names.Escape(name) + "/dispatchRate"
		} else if r.query.Has("subscription") {
			return cli.Usagef("--subscription is empty")
		}
		r.query.Del("subscription")
		return nil
	})
}

// needsChoice refuses a switch that is left out, which the server would read as off.
func needsChoice(key, complaint string) func(*adminRequest) error {
	return func(r *adminRequest) error {
		if r.body == nil || key != "" && r.object()[key] == nil {
			return cli.Usagef("%s", complaint)
		}
		return nil
	}
}

// needsQuotaLimit refuses a quota whose one limit is not the one that its type looks at.
func needsQuotaLimit(r *adminRequest) error {
	key, flag := "limitSize", "--limit"
	if r.query.Get("backlogQuotaType") == "message_age" {
		key, flag = "limitTime", "--limitTime"
	}
	if r.object()[key] == int64(-1) {
		return cli.Usagef("a quota of type %s needs %s", r.query.Get("backlogQuotaType"), flag)
	}
	return nil
}
