package admincmd

import (
	"cmp"
	"errors"
	"slices"
	"strings"

	"github.com/geminga-mq/geminga/cmd/geminga/internal/cli"
	"github.com/geminga-mq/geminga/policy"
)

// policyVerbs returns the verbs of every policy of a level.
func policyVerbs(level policy.Level) (all []adminVerb) {
	for _, spec := range policy.Specs(level) {
		all = append(all, verbsOf(spec, level)...)
	}
	return all
}

// policyVerbsOfTopics returns those that the noun topics has too.
func policyVerbsOfTopics() (all []adminVerb) {
	for _, spec := range policy.Specs(policy.TopicLevel) {
		if spec.AlsoUnderTopics {
			all = append(all, verbsOf(spec, policy.TopicLevel)...)
		}
	}
	return all
}

func verbsOf(spec policy.Spec, level policy.Level) []adminVerb {
	if spec.Command == "" {
		return nil
	}
	argument, route := " NAMESPACE", namespaceRoute+"/"+spec.Path
	var scope []adminOption
	if level == policy.TopicLevel {
		argument, route = " TOPIC", topicRoute+"/"+spec.Path
		scope = []adminOption{queryOption("global", "g", "isGlobal", boolValue, "the policy of every region, not this region's own")}
	}
	get := verb("get-"+spec.Command+argument, "Show "+spec.Description, "GET "+route, scope...)
	set := verb("set-"+spec.Command+argument, "Set "+spec.Description, spec.SetMethod+" "+route, slices.Clone(scope)...)
	remove := verb(spec.RemoveVerb+"-"+spec.Command+argument, "Unset "+spec.Description, "DELETE "+route, slices.Clone(scope)...)
	get.options = append(get.options, queryOption("applied", "", "applied", boolValue, "show what holds, at whichever level it is set"))
	for _, param := range spec.Params {
		set.options = append(set.options, optionOf(param))
		if param.Unit == policy.Off {
			set.prepare = needsChoice(param.Key)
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
		o.value.parse = func(text string) (any, error) {
			if text != "true" {
				return nil, errors.New("it takes no value")
			}
			return p.Sends, nil
		}
	}
	return o
}

// needsChoice refuses a switch that is left out, which the server would read as off.
func needsChoice(key string) func(*adminRequest) error {
	return func(r *adminRequest) error {
		if r.body == nil || key != "" && r.object()[key] == nil {
			return cli.Usagef("say whether to enable or disable it; see --help")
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
