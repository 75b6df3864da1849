package policy

import (
	"encoding/json"
	"maps"
	"slices"
	"strings"

	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/policy/internal/record"
)

// PropertyPrefix starts the name of each property in [Values], so that properties merge one by one.
const PropertyPrefix = "property/"

// Values are policies by name, each in Pulsar's JSON. In this form they are stored, merged field by
// field, and shown. Where Values describe a change, nil or null removes a policy.
type Values map[string]json.RawMessage

func isRemoved(value json.RawMessage) bool { return value == nil || string(value) == "null" }

// Values returns the policies that are set.
func (p Policies) Values() Values {
	values := Values{}
	for i := range specs {
		if value := specs[i].field.encode(&p); value != nil {
			values[specs[i].Name] = value
		}
	}
	for key, value := range p.Properties {
		values[PropertyPrefix+key] = record.Marshal(value)
	}
	return values
}

// Policies reads stored values. It passes over what it does not understand, which a newer binary wrote.
func (v Values) Policies() Policies {
	var p Policies
	for name, value := range v {
		if !isRemoved(value) {
			_ = p.read(name, value, false) // see above
		}
	}
	return p
}

func (p *Policies) read(name string, value json.RawMessage, strict bool) error {
	key, isProperty := strings.CutPrefix(name, PropertyPrefix)
	if !isProperty {
		if spec, ok := specsByName[name]; ok {
			return spec.field.decode(p, name, value, strict)
		}
		return nil
	}
	var text string
	if json.Unmarshal(value, &text) != nil {
		return errcode.Malformed.Errorf("the value of property %.200q must be a JSON string", key)
	}
	p.Properties = withEntry(p.Properties, key, text)
	return nil
}

// Checked validates an admin's change, and returns it as it is to be stored. The argument held is what the level has
// set so far.
func (v Values) Checked(level Level, held Policies) (Values, error) {
	var p Policies
	for _, name := range slices.Sorted(maps.Keys(v)) {
		key, isProperty := strings.CutPrefix(name, PropertyPrefix)
		switch {
		case !isProperty && !specsByName[name].canBeSetAt(level):
			return nil, errcode.Invalid.Errorf("there is no policy %.200q at this level", name)
		case isProperty && (key == "" || len(key) > maxTextLength):
			return nil, errcode.Invalid.Errorf("the name of a property has from 1 to %d bytes, not %d", maxTextLength, len(key))
		case isRemoved(v[name]):
			continue
		case len(v[name]) > maxValueBytes:
			return nil, errcode.Invalid.Errorf("the value of %s has %d bytes: the limit is %d", name, len(v[name]), maxValueBytes)
		}
		if err := p.read(name, v[name], true); err != nil {
			return nil, err
		}
	}
	checked := p.Values()
	for name := range v {
		if checked[name] == nil {
			checked[name] = json.RawMessage("null")
		}
	}
	if len(p.Properties) == 0 {
		return checked, nil
	}
	all := p.Or(held).Properties
	return checked, require(len(all) <= maxListLength && len(record.Marshal(all)) <= maxFieldSetBytes,
		"that would be too many properties: the limits are %d of them and %d bytes in all", maxListLength, maxFieldSetBytes)
}
