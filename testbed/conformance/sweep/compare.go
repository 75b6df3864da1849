package sweep

import (
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"
)

// A Difference is one way in which Geminga's answer to a call is not Pulsar's.
type Difference struct {
	Operation, Call string
	// What is one of these, in which Pulsar comes before an arrow:
	//
	//	404 -> 412                          the status
	//	no reason                           a refusal that does not say why
	//	empty -> application/json           the type of the content
	//	lacks .a.b, adds .a[].b             a field that only one has; null counts as absent
	//	type .a number -> string
	//	value .a                            of something that was set and read back
	What string
	// Detail quotes the answers.
	Detail string
}

func (d Difference) String() string { return d.Operation + " | " + d.Call + " | " + d.What }

// Compare returns how the answers to an operation's calls differ.
func Compare(o Operation, pulsar, geminga []Answer) (all []Difference) {
	for _, theirs := range pulsar {
		// Only a change that succeeded is read back.
		i := slices.IndexFunc(geminga, func(a Answer) bool { return a.Call == theirs.Call })
		if i < 0 {
			continue
		}
		ours := geminga[i]
		for _, what := range compareAnswers(theirs, ours, strings.HasPrefix(ours.Call, readBackPrefix)) {
			all = append(all, Difference{o.Name(), ours.Call, what, fmt.Sprintf("Pulsar: %.300q\nGeminga: %.300q", theirs.Body, ours.Body)})
		}
	}
	return all
}

func compareAnswers(theirs, ours Answer, values bool) []string {
	var refusal struct{ Reason string }
	if ours.Status >= 400 && (json.Unmarshal([]byte(ours.Body), &refusal) != nil || refusal.Reason == "") {
		return []string{"no reason"}
	}
	switch {
	case theirs.Status != ours.Status:
		return []string{fmt.Sprint(theirs.Status, " -> ", ours.Status)}
	case !ours.succeeded():
		return nil
	case theirs.content() != ours.content():
		return []string{theirs.content() + " -> " + ours.content()}
	}
	return slices.Compact(slices.Sorted(slices.Values(compareValues("", theirs.value(), ours.value(), values))))
}

func (a Answer) content() string {
	if a.Body == "" {
		return strings.TrimSpace("empty " + a.Type)
	}
	return a.Type
}

// text is a body that is no JSON.
type text string

func (a Answer) value() (value any) {
	if json.Unmarshal([]byte(a.Body), &value) != nil {
		return text(a.Body)
	}
	return value
}

func typeOf(value any) string {
	switch value.(type) {
	case map[string]any:
		return "object"
	case []any:
		return "list"
	case string:
		return "string"
	case float64:
		return "number"
	case bool:
		return "boolean"
	}
	return "text"
}

func compareValues(path string, theirs, ours any, values bool) (found []string) {
	where := path
	if where == "" {
		where = "."
	}
	switch {
	case theirs == nil && ours == nil:
		return nil
	case ours == nil:
		return []string{"lacks " + where}
	case theirs == nil:
		return []string{"adds " + where}
	case typeOf(theirs) != typeOf(ours):
		return []string{fmt.Sprintf("type %s %s -> %s", where, typeOf(theirs), typeOf(ours))}
	}
	switch theirs := theirs.(type) {
	case []any:
		ours := ours.([]any)
		if values && len(theirs) != len(ours) {
			return []string{"value " + where}
		}
		if len(theirs) > 0 && len(ours) > 0 {
			return compareValues(path+"[]", theirs[0], ours[0], values)
		}
	case map[string]any:
		theirs, ours := byField(theirs), byField(ours.(map[string]any))
		all := maps.Clone(theirs)
		maps.Copy(all, ours)
		for key := range all {
			found = append(found, compareValues(path+"."+key, theirs[key], ours[key], values)...)
		}
	default:
		if values && theirs != ours {
			return []string{"value " + where}
		}
	}
	return found
}

// byField puts the first of the keys that name a topic, a bundle or the like under NAME, and leaves out the others.
func byField(object map[string]any) map[string]any {
	fields := map[string]any{}
	for _, key := range slices.Sorted(maps.Keys(object)) {
		if !strings.ContainsAny(key, "/:") && !strings.HasPrefix(key, "0x") {
			fields[key] = object[key]
		} else if fields["NAME"] == nil {
			fields["NAME"] = object[key]
		}
	}
	return fields
}
