package policy

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"maps"
	"math"
	"net/http"
	"slices"
	"strconv"
	"strings"

	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/policy/internal/record"
)

// Level is where a policy can be set.
type Level uint8

const (
	NamespaceLevel Level = 1 << iota
	TopicLevel
)

// Spec declares a policy. Its stored form, its default, its routes, who may call them, its commands and its row in the
// manual all come from here. Most fields are for Pulsar's irregularities, and a new policy leaves them out.
type Spec struct {
	// Name is the policy's key in [Values]. It is stored, so it never changes.
	Name string
	// Description follows "Show", "Set" or "Unset".
	Description string

	only         Level    // the one level at which it can be set, if not at both
	field        binding  // its field of Policies, and its codec
	defaultValue any      // of the type that the field points to; nil leaves it unset
	settings     settings // with which a region changes the default
	onTopic      topicOverrides

	// Path is below a namespace's or a topic's. It defaults to Name, and SetMethod to POST.
	Path, SetMethod string
	// Example is a body, which refusals show.
	Example string
	// SuperuserOnly keeps a tenant's admins from changing it. They may still read it.
	SuperuserOnly bool
	// Secret keeps the body out of the audit records.
	Secret bool
	// AllowedWhenFull lets it be set while the metadata store is full, as a way to make room.
	AllowedWhenFull bool
	// MovesClients has a change checked against the other regions, and its answer wait until they act on it.
	MovesClients bool
	// MayBeEmpty accepts an object that sets nothing. Otherwise that is refused, since every limit would read as 0.
	MayBeEmpty bool
	// RemovedByNull has the levels at which setting it with no body, or with null, removes it, as the Java client expects.
	RemovedByNull Level
	// TrueWithoutBody lets a request with no body turn it on.
	TrueWithoutBody bool
	// InQueryAs, if set, describes a value that may come in the query, under Name, in place of a body.
	InQueryAs string
	// PlainTextOf, if set, describes a value that is answered without JSON's quotes, and taken with or without them.
	PlainTextOf string
	// AlsoRemovedAt is a second path below a namespace's that takes DELETE.
	AlsoRemovedAt string
	// QuotaType tells apart the backlog quotas, which share their routes and commands.
	QuotaType string

	// ObjectKey is its key in Pulsar's object of all of a namespace's policies, if it is there.
	ObjectKey string
	// ByRegion says that the object holds the value once for each region. Here one value applies in all.
	ByRegion bool
	// Unset has the decoded JSON values that stand for "not set" in the object. The first is the one that is shown.
	Unset []any
	// AnswersUnset has the levels at which GET gives Unset[0] in place of 204, because clients fail on an empty answer.
	AnswersUnset Level

	// Command follows get-, set- and remove- in the verbs of `geminga admin`. If it is empty, there are none.
	Command string
	// RemoveVerb defaults to "remove".
	RemoveVerb string
	// AlsoUnderTopics has its verbs under the noun topics, as well as topicPolicies.
	AlsoUnderTopics bool
	// Params are the flags of the verb that sets it.
	Params []Param
}

// topicOverrides replace the fields of a [Spec] that Pulsar has in another form for a topic.
type topicOverrides struct {
	Path, SetMethod, Command string
	Params                   []Param
}

// Param is a flag, and the place of its value in the request that sets a policy.
type Param struct {
	Flag, Short string
	// Key is in the body's object or, with InQuery, in the query. If it is empty, the value is the whole body.
	Key     string
	InQuery bool

	Unit Unit
	// Choices, if any, are the texts that it takes. Usage defaults to a list of them.
	Choices []string
	// Spellings, if any, map the texts that it takes, in capitals, to those that are sent. Usage lists them.
	Spellings map[string]string
	// Sends is what a flag of the unit Off sends in place of false.
	Sends string

	Usage string
	// Default and Example are written as a user would type them.
	Default, Example string
	Required         bool
}

// Unit is the form in which the server takes a parameter. The command converts sizes and times to it.
type Unit int

const (
	Count Unit = iota
	Decimal
	Text
	List
	Bytes
	Megabytes
	Milliseconds
	Seconds
	Minutes
	On  // a flag with no value, which sends true
	Off // one that sends false; the user must then give this flag or another for the same key
)

var specsByName, specsBySetting = func() (byName, bySetting map[string]*Spec) {
	for i, s := range specs {
		byName = record.WithEntry(byName, s.Name, &specs[i])
		for setting := range s.settings {
			bySetting = record.WithEntry(bySetting, setting, &specs[i])
		}
	}
	return byName, bySetting
}()

func (s *Spec) canBeSetAt(level Level) bool { return s != nil && (s.only == 0 || s.only == level) }

// Specs returns the policies that can be set at a level, each in its form there and with its defaults filled in.
func Specs(level Level) (found []Spec) {
	for _, s := range specs {
		var own topicOverrides
		if level == TopicLevel {
			own, s.AlsoRemovedAt = s.onTopic, ""
		}
		s.Path = cmp.Or(own.Path, s.Path, s.Name)
		s.SetMethod = cmp.Or(own.SetMethod, s.SetMethod, http.MethodPost)
		s.Command = cmp.Or(own.Command, s.Command)
		s.RemoveVerb = cmp.Or(s.RemoveVerb, "remove")
		if own.Params != nil {
			s.Params = own.Params
		}
		if s.canBeSetAt(level) {
			found = append(found, s)
		}
	}
	return found
}

// binding reads and writes one field of Policies, whatever its type.
type binding struct {
	address func(*Policies) any
	encode  func(*Policies) json.RawMessage // nil if it is not set
	decode  func(p *Policies, name string, data []byte, strict bool) error
	inherit func(p, fallback *Policies)
	set     func(p *Policies, value any)
}

func bind[F, W any](field func(*Policies) *F, c codec[F, W]) binding {
	return binding{
		address: func(p *Policies) any { return field(p) },
		encode: func(p *Policies) json.RawMessage {
			if shown := c.encode(*field(p)); shown != nil {
				return record.Marshal(shown)
			}
			return nil
		},
		decode: func(p *Policies, name string, data []byte, strict bool) error {
			var given W
			if err := unmarshal(name, data, &given, strict); err != nil {
				return err
			}
			value, err := c.decode(given)
			if errors.Is(err, errNegative) {
				return errcode.Invalid.Errorf("%s %v", name, err)
			} else if err == nil {
				*field(p) = value
			}
			return err
		},
		inherit: func(p, fallback *Policies) {
			if c.encode(*field(p)) == nil {
				*field(p) = *field(fallback)
			}
		},
		set: func(p *Policies, value any) { *field(p) = c.pointTo(value) },
	}
}

// Pulsar's dynamic configuration changes a broker's settings while it runs. Here it changes the defaults
// of policies, in one region.
const dynamicSettingPrefix = "setting/"

// settings are a policy's dynamic settings, by name.
type settings map[string]dynamicSetting

// A dynamicSetting reads and changes part of a default, as text. It is given the address of the policy's field, and
// its set reports whether the text was valid.
type dynamicSetting struct {
	get func(field any) string
	set func(field any, text string) bool
	// lenient accepts an invalid value, as programs written for Pulsar expect. The default then applies.
	lenient bool
}

var (
	countSetting       = numberSetting(0, 1, whole[int])
	messageRateSetting = numberSetting(-1, 1, func(r *Rate) *int64 { return &r.Messages })
	byteRateSetting    = numberSetting(-1, 1, func(r *Rate) *int64 { return &r.Bytes })
)

func whole[T any](value *T) *T { return value }

// valueAt returns what a field points to, and makes it if the policy has no default.
func valueAt[T any](field any) *T {
	pointer := field.(**T)
	if *pointer == nil {
		*pointer = new(T)
	}
	return *pointer
}

func boolSetting[T any](part func(*T) *bool) dynamicSetting {
	return dynamicSetting{
		lenient: true,
		get:     func(field any) string { return strconv.FormatBool(*part(valueAt[T](field))) },
		set: func(field any, text string) bool {
			on := strings.EqualFold(text, "true")
			if !on && !strings.EqualFold(text, "false") {
				return false
			}
			*part(valueAt[T](field)) = on
			return true
		},
	}
}

func numberSetting[T any, N ~int | ~int64](least int64, unit N, part func(*T) *N) dynamicSetting {
	return dynamicSetting{
		get: func(field any) string { return strconv.FormatInt(int64(*part(valueAt[T](field))/unit), 10) },
		set: func(field any, text string) bool {
			n, err := strconv.ParseInt(text, 10, 64)
			if err != nil || n < least || n > math.MaxInt64/int64(unit) {
				return false
			}
			*part(valueAt[T](field)) = N(n) * unit
			return true
		},
	}
}

// builtInDefaults never discard a message that a subscription still needs.
func builtInDefaults() *Policies {
	p := new(Policies)
	for i := range specs {
		if value := specs[i].defaultValue; value != nil {
			specs[i].field.set(p, value)
		}
	}
	return p
}

// Defaults says what holds where a policy is not set: the levels above a topic, down to this region's dynamic settings.
type Defaults struct {
	store      *store
	tenants    *Tenants
	namespaces *Namespaces
}

// Inherited returns what holds for a topic that sets nothing: the namespace's policies, then the
// tenant's, then the region's defaults. Properties describe their owner alone, so it has none.
func (ds *Defaults) Inherited(name names.Namespace) Policies {
	n, _ := ds.namespaces.Get(name)
	n.Properties = nil
	var tenant Policies
	if t, _ := ds.tenants.Get(name.Tenant); t.MessageTTL > 0 {
		tenant.MessageTTL = &t.MessageTTL
	}
	n.SchemaStrategy = new(n.Strategy())
	return n.Or(tenant).Or(ds.Region())
}

func (ds *Defaults) overrides() map[string]string {
	r, _ := ds.store.Find(regionPath(ds.store.region))
	return fieldsUnder[string](r, dynamicSettingPrefix)
}

// Settings returns the values that an admin has given this region's settings, and the value in force of every one.
func (ds *Defaults) Settings() (given, inForce map[string]string) {
	given, inForce = ds.overrides(), map[string]string{}
	p := ds.Region()
	for name, spec := range specsBySetting {
		inForce[name] = spec.settings[name].get(spec.field.address(&p))
	}
	return given, inForce
}

// Region returns the built-in defaults, with this region's changes.
func (ds *Defaults) Region() Policies {
	p := builtInDefaults()
	for name, text := range ds.overrides() {
		if spec, known := specsBySetting[name]; known { // a newer binary may have set others
			spec.settings[name].set(spec.field.address(p), text)
		}
	}
	return *p
}

// Set changes one of this region's settings, or with nil returns it to its default.
func (ds *Defaults) Set(ctx context.Context, name string, value *string) error {
	spec, known := specsBySetting[name]
	stored := FieldSet{ds.store, regionPath(ds.store.region), dynamicSettingPrefix}
	switch {
	case !known:
		return errcode.Invalid.Errorf("%.200q is no dynamic setting: those are %s", name, strings.Join(slices.Sorted(maps.Keys(specsBySetting)), ", "))
	case value == nil:
		return stored.Set(ctx, name, nil)
	case !spec.settings[name].lenient && !spec.settings[name].set(spec.field.address(new(Policies)), *value):
		return errcode.Invalid.Errorf("%s cannot be %.100q: it takes a whole number, such as 100", name, *value)
	}
	return stored.Set(ctx, name, *value)
}
