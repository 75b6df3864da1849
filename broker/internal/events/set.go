package events

import (
	"bytes"
	"cmp"
	"encoding/json"
	"maps"
	"slices"

	"github.com/geminga-mq/geminga/internal/hlc"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/policy"
)

const topicName = "__change_events"

// TopicOf returns the topic that holds a namespace's events.
func TopicOf(namespace names.Namespace) names.Topic {
	return names.Topic{Persistent: true, Namespace: namespace, Local: topicName}
}

func IsTopic(name names.Topic) bool { return name == TopicOf(name.Namespace) }

// policySet is the local or the global policies of one generation of a topic. Its maps are never changed in place.
type policySet struct {
	Topic      string                 `json:"topic"`
	Global     bool                   `json:"global,omitempty"`
	Generation policy.Generation      `json:"generation,omitzero"`
	Fields     map[string]policyField `json:"fields,omitempty"`
	// Hides is when the topic was deleted in this region alone. Global policies from before then still apply to
	// same-name topics in other regions, but not here.
	Hides hlc.Stamp `json:"hides,omitzero"`
}

// policyField is one policy. A removed one stays, with no value, to outrank older changes.
type policyField struct {
	Value json.RawMessage `json:"value,omitempty"`
	Stamp hlc.Stamp       `json:"stamp"`
	// Call identifies the admin call, so that one whose answer was lost is not written twice.
	Call string `json:"call,omitempty"`
	// Seen is each region's latest change that this one is known to outrank.
	Seen map[string]hlc.Stamp `json:"seen,omitempty"`
}

// override is a change that lost to one which was made without knowing of it.
type override struct {
	name       string
	kept, lost policyField
}

// merge combines two states of one set. The result does not depend on the order or on repeats.
func merge(a, b policySet) (merged policySet, overrides []override) {
	merged = b
	if a.Hides.Compare(b.Hides) > 0 {
		merged.Hides = a.Hides
	}
	merged.Fields = make(map[string]policyField, len(a.Fields)+len(b.Fields))
	maps.Copy(merged.Fields, a.Fields)
	for name, kept := range b.Fields {
		if lost, both := a.Fields[name]; both {
			if lost.supersedes(kept) {
				kept, lost = lost, kept
			}
			if !kept.knows(lost.Stamp) && !bytes.Equal(kept.Value, lost.Value) {
				overrides = append(overrides, override{name: name, kept: kept, lost: lost})
			}
			kept = kept.after(lost)
		}
		merged.Fields[name] = kept
	}
	return merged, overrides
}

// supersedes falls back on the value, since a region that was rebuilt could repeat a stamp.
func (f policyField) supersedes(other policyField) bool {
	return cmp.Or(f.Stamp.Compare(other.Stamp), bytes.Compare(f.Value, other.Value)) > 0
}

func (f policyField) knows(change hlc.Stamp) bool {
	return change.Region == f.Stamp.Region || change.Compare(f.Seen[change.Region]) <= 0
}

// after returns f, knowing of all that an earlier field knew.
func (f policyField) after(earlier policyField) policyField {
	seen := map[string]hlc.Stamp{}
	maps.Copy(seen, f.Seen)
	for _, change := range append(slices.Collect(maps.Values(earlier.Seen)), earlier.Stamp) {
		if change.Region != f.Stamp.Region && change.Compare(seen[change.Region]) > 0 {
			seen[change.Region] = change
		}
	}
	if len(seen) > 0 {
		f.Seen = seen
	}
	return f
}

// hasNewer reports whether a set has any change that is later than those of another.
func (s policySet) hasNewer(to policySet) bool {
	for name, f := range s.Fields {
		if f.supersedes(to.Fields[name]) {
			return true
		}
	}
	return s.Hides.Compare(to.Hides) > 0
}

// values returns the policies that were set after a moment.
func (s policySet) values(since hlc.Stamp) policy.Values {
	values := policy.Values{}
	for name, f := range s.Fields {
		if f.Value != nil && f.Stamp.Compare(since) > 0 {
			values[name] = f.Value
		}
	}
	return values
}

// topicSets is the sets of one topic: the local and the global one, and those of other generations. An
// event may arrive before the delete that it follows, or long after the one that ended it.
type topicSets []policySet

func (sets topicSets) index(like policySet) int {
	return slices.IndexFunc(sets, func(s policySet) bool { return s.Global == like.Global && s.Generation == like.Generation })
}

// with returns the sets with s merged in, and whether that changed any policy.
func (sets topicSets) with(s policySet) (merged topicSets, changed bool, overrides []override) {
	i := sets.index(s)
	if i < 0 {
		return append(slices.Clip(sets), s), true, nil
	}
	merged = slices.Clone(sets)
	merged[i], overrides = merge(sets[i], s)
	return merged, s.hasNewer(sets[i]), overrides
}

// effective merges the local or the global sets that no delete has ended in this region.
func (sets topicSets) effective(global bool, generations policy.Generations) (all policySet) {
	for _, s := range sets {
		if s.Global == global && !generations.IsDeleted(s.Generation) && !generations.IsAhead(s.Generation) {
			all, _ = merge(all, s)
		}
	}
	return all
}

// TopicPolicies is the policies that are set on a topic itself.
type TopicPolicies struct{ Local, Global policy.Values }

func (sets topicSets) topicPolicies(generations policy.Generations) TopicPolicies {
	local := sets.effective(false, generations)
	hidden := slices.MaxFunc([]hlc.Stamp{local.Hides, generations.Cleared}, hlc.Stamp.Compare)
	return TopicPolicies{Local: local.values(hlc.Stamp{}), Global: sets.effective(true, generations).values(hidden)}
}

func (o TopicPolicies) Scope(global bool) policy.Values {
	if global {
		return o.Global
	}
	return o.Local
}

// Policies returns the local policies, and the global ones where those leave something unset.
func (o TopicPolicies) Policies() policy.Policies { return o.Local.Policies().Or(o.Global.Policies()) }

const nonPersistentKey = "non-persistent://"

// Key tells a topic's policies from the others of its namespace, where each domain may have a topic of one name.
func Key(topic names.Topic) string {
	if topic.Persistent {
		return topic.Local
	}
	return nonPersistentKey + topic.Local
}
