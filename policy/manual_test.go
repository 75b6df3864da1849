package policy

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/geminga-mq/geminga/internal/manualtest"
)

func TestManualIsUpToDate(t *testing.T) {
	const page, command = "../docs/policies.md", "go generate ./policy"
	table := "| Sets | Command | Namespace path | Topic path | Example of a body | Default |\n|---|---|---|---|---|---|\n"
	settings := "| Policy | Settings |\n|---|---|\n"
	defaults := builtInDefaults().Values()
	for _, s := range specs {
		namespace, topic := s.at(NamespaceLevel), s.at(TopicLevel)
		commands := slices.DeleteFunc(slices.Compact([]string{namespace.Command, topic.Command}), func(c string) bool { return c == "" })
		paths := slices.Compact([]string{namespace.pathCell(), topic.pathCell()})
		table += fmt.Sprintf("| %s | %s | %s | %s | `%s` | %s |\n", strings.ToUpper(s.Description[:1])+s.Description[1:],
			codeList(commands), paths[0], append(paths, "same")[1], s.Example, defaultCell(defaults[s.Name]))
		if len(s.settings) > 0 {
			settings += fmt.Sprintf("| `%s` | %s |\n", s.Name, codeList(slices.Sorted(maps.Keys(s.settings))))
		}
	}
	manualtest.Keep(t, page, command, table)
	manualtest.Keep(t, page, command+" # settings", settings)
}

// at returns the zero Spec if the policy cannot be set at the level.
func (s Spec) at(level Level) Spec {
	for _, there := range Specs(level) {
		if there.Name == s.Name {
			return there
		}
	}
	return Spec{}
}

func (s Spec) pathCell() string {
	if s.Path == "" {
		return ""
	}
	cell := "`" + s.Path + "`"
	if s.QuotaType != "" && s.QuotaType != DefaultQuotaType {
		cell = "`" + s.Path + "?backlogQuotaType=" + s.QuotaType + "`"
	}
	if s.SetMethod != http.MethodPost {
		cell += ", with `" + s.SetMethod + "`"
	}
	if s.SuperuserOnly {
		cell += ", changed only by a superuser"
	}
	return cell
}

func defaultCell(value json.RawMessage) string {
	if value == nil {
		return "None"
	}
	return "`" + strings.NewReplacer(`":`, `": `, `,"`, `, "`).Replace(string(value)) + "`"
}

func codeList(words []string) string {
	if len(words) == 0 {
		return ""
	}
	return "`" + strings.Join(words, "`, `") + "`"
}

// The command and the routes are made from a declaration with no check of their own.
func TestEverySpecIsConsistent(t *testing.T) {
	if len(specsByName) != len(specs) {
		t.Error("two policies have one name")
	}
	for _, level := range []Level{NamespaceLevel, TopicLevel} {
		taken := map[string]bool{}
		for _, s := range Specs(level) {
			if _, err := (Values{s.Name: json.RawMessage(s.Example)}).Checked(level, Policies{}); err != nil {
				t.Errorf("the example of %s is refused: %v", s.Name, err)
			}
			if s.Description == "" || (s.Command == "") != (s.Params == nil) || s.AnswersUnset != 0 && s.Unset == nil {
				t.Errorf("%s needs a description, parameters if and only if it has a command, and a value for AnswersUnset", s.Name)
			}
			for _, name := range []string{"path " + s.Path + s.QuotaType, "command " + cmp.Or(s.Command, s.Name), "key " + cmp.Or(s.ObjectKey, s.Name)} {
				if taken[name] {
					t.Errorf("%s has the %s of another policy", s.Name, name)
				}
				taken[name] = true
			}
			for _, p := range s.Params {
				if p.Required && p.Example == "" || p.Usage == "" && p.Choices == nil {
					t.Errorf("--%s of %s needs its usage and, if it is required, an example", p.Flag, s.Name)
				}
			}
		}
	}
	// A setting that is declared for a field of another type panics here.
	for name, s := range specsBySetting {
		field, setting := s.field.address(builtInDefaults()), s.settings[name]
		if !slices.ContainsFunc([]string{"7", "true"}, func(text string) bool { return setting.set(field, text) && setting.get(field) == text }) {
			t.Errorf("%s does not keep a value", name)
		}
	}
}
