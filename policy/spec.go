package policy

import (
	"cmp"
	"encoding/json"
	"errors"
	"net/http"

	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/policy/internal/record"
)

// Level is where a policy can be set.
type Level uint8

// The levels below the tenant.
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

// The units.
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

var specsByName = func() map[string]*Spec {
	byName := map[string]*Spec{}
	for i := range specs {
		byName[specs[i].Name] = &specs[i]
	}
	return byName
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
type binding interface {
	encode(p *Policies) json.RawMessage // nil if it is not set
	decode(p *Policies, name string, data []byte, strict bool) error
	inherit(p, fallback *Policies)
	set(p *Policies, value any)
	address(p *Policies) any
}

type boundField[F, W any] struct {
	of    func(*Policies) *F
	codec codec[F, W]
}

func bind[F, W any](field func(*Policies) *F, c codec[F, W]) binding {
	return boundField[F, W]{field, c}
}

func (f boundField[F, W]) encode(p *Policies) json.RawMessage {
	if shown := f.codec.encode(*f.of(p)); shown != nil {
		return record.Marshal(shown)
	}
	return nil
}

func (f boundField[F, W]) decode(p *Policies, name string, data []byte, strict bool) error {
	var given W
	if err := unmarshal(name, data, &given, strict); err != nil {
		return err
	}
	value, err := f.codec.decode(given)
	switch {
	case errors.Is(err, errNegative):
		return errcode.Invalid.Errorf("%s %v", name, err)
	case err == nil:
		*f.of(p) = value
	}
	return err
}

func (f boundField[F, W]) inherit(p, fallback *Policies) {
	if f.codec.encode(*f.of(p)) == nil {
		*f.of(p) = *f.of(fallback)
	}
}

func (f boundField[F, W]) set(p *Policies, value any) { *f.of(p) = f.codec.pointTo(value) }

func (f boundField[F, W]) address(p *Policies) any { return f.of(p) }
