package events

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"time"

	"github.com/geminga-mq/geminga/internal/batch"
	"github.com/geminga-mq/geminga/internal/hlc"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/stored"
	"github.com/geminga-mq/geminga/internal/wire"
	"github.com/geminga-mq/geminga/policy"
	"github.com/geminga-mq/geminga/storage"
)

// globalKeyPrefix keeps a topic's global events apart from its local ones, under the keys that Pulsar uses.
const globalKeyPrefix = "__G__"

var eventFormat = stored.Format{Name: "topic policy event", Version: 1}

// event has the fields of Pulsar's own, but is JSON and not Avro: any client can then read it, with no
// schema to fetch. A DELETE has a payload too, since it must say who made it.
type event struct {
	EventType   string        `json:"eventType"`
	ActionType  string        `json:"actionType"`
	Policies    policiesEvent `json:"topicPoliciesEvent"`
	ReplicateTo []string      `json:"replicateTo,omitempty"`
	ChangedBy   string        `json:"changedBy"`
	Region      string        `json:"region"`
	// Change is all that brokers read. Merging whole sets would let one region's event undo what
	// another had done to a different policy meanwhile.
	Change policySet `json:"change"`
}

type policiesEvent struct {
	Domain    string `json:"domain"`
	Tenant    string `json:"tenant"`
	Namespace string `json:"namespace"`
	Topic     string `json:"topic"`
	// Policies is the whole local or global set after the change, as its region had it, and isGlobal.
	Policies policy.Values `json:"policies"`
}

// Change is what one admin call does to a topic's policies.
type Change struct {
	Topic  names.Topic // not a partition
	Global bool
	Values policy.Values // checked; null removes
	// By is the caller's role, if callers are authenticated.
	By string
}

// writeRequest is a Change on its way to the policy log.
type writeRequest struct {
	Change
	Call string
	// Clear removes every policy of the scope instead. A local one also hides the global policies.
	Clear bool
}

// eventFor returns the event that makes a change, or false if there is nothing left to do.
func eventFor(r writeRequest, sets topicSets, generations policy.Generations, now hlc.Stamp) (event, bool) {
	held, own := sets.effective(r.Global, generations), sets.topicPolicies(generations)
	change := policySet{
		Topic: Key(r.Topic), Global: r.Global, Generation: generations.Current, Fields: map[string]policyField{},
	}
	if r.Clear {
		r.Values = policy.Values{}
		for name := range own.Scope(r.Global) {
			r.Values[name] = nil
		}
		if !r.Global && len(own.Global) > 0 {
			change.Hides = now
		} else if len(r.Values) == 0 {
			return event{}, false
		}
	}
	for name, value := range r.Values {
		if string(value) == "null" {
			value = nil
		}
		f := policyField{Value: value, Stamp: now, Call: r.Call}
		if before, ok := held.Fields[name]; ok {
			if before.Call == r.Call {
				return event{}, false
			}
			f = f.after(before)
		}
		change.Fields[name] = f
	}

	sets, _, _ = sets.with(change)
	after := sets.topicPolicies(generations).Scope(r.Global)
	e := event{EventType: "TOPIC_POLICY", ActionType: "UPDATE", ChangedBy: r.By, Region: now.Region, Change: change}
	if len(after) == 0 {
		e.ActionType = "DELETE"
	} else if len(own.Scope(r.Global)) == 0 {
		e.ActionType = "INSERT"
	}
	e.Policies = policiesEvent{
		Domain: r.Topic.Domain(), Tenant: r.Topic.Namespace.Tenant, Namespace: r.Topic.Namespace.Name, Topic: r.Topic.Local,
		Policies: after,
	}
	after["isGlobal"] = strconv.AppendBool(nil, r.Global)
	if !r.Global {
		e.ReplicateTo = []string{now.Region}
	}
	return e, true
}

// entry returns the event as a message for the log.
func (e event) entry(topic names.Topic, sequence, millis int64) storage.Entry {
	key := topic.String()
	if e.Change.Global {
		key = globalKeyPrefix + key
	}
	draft := batch.Draft{
		Producer: "geminga-" + e.Region, Sequence: uint64(sequence), PublishTime: millis,
		Key: &key, ReplicateTo: e.ReplicateTo, Payload: eventFormat.Marshal(e),
	}
	data, _ := draft.Encode() // only compressing can fail
	return storage.Entry{Count: 1, Local: !e.Change.Global, Data: data}
}

func eventIn(entry *storage.Entry) (e event, err error) {
	_, payload, err := wire.Parts(entry.Data)
	if err == nil {
		err = eventFormat.Unmarshal(payload, &e)
	}
	return e, err
}

// setsIn returns what an entry has to merge.
func setsIn(entry *storage.Entry) ([]policySet, error) {
	switch entry.Kind {
	case storage.Message:
		e, err := eventIn(entry)
		return []policySet{e.Change}, err
	case storage.ControlEntry:
		var part snapshotPart
		err := snapshotFormat.Unmarshal(entry.Data, &part)
		return part.Sets, err
	}
	return nil, nil
}

// One call stops after the window in which it reaches either of these.
const (
	enoughChanges = 100
	enoughEntries = 10_000
)

// ChangeHistory is some of the changes to one topic's policies, the last to reach this region first.
type ChangeHistory struct {
	Changes []ChangeRecord `json:"changes"`
	// Before is where to go on for earlier ones. It is zero if the log has nothing earlier.
	Before int64 `json:"before,omitempty"`
}

// ChangeRecord is one admin call.
type ChangeRecord struct {
	Time      time.Time     `json:"time"`
	Region    string        `json:"region"`
	ChangedBy string        `json:"changedBy"`
	Global    bool          `json:"global"`
	Policies  policy.Values `json:"policies"` // null for one that was removed
}

type historyQuery struct {
	Topic  string
	Before int64
}

// ChangeHistory returns the changes that stand before an index of the namespace's events. Those of a partition are its topic's.
func (s *Service) ChangeHistory(ctx context.Context, topic names.Topic, before int64) (ChangeHistory, error) {
	topic, _ = topic.Partition()
	n, err := s.askIfHasEvents(ctx, rpcRequest{Namespace: topic.Namespace, Past: &historyQuery{Key(topic), before}})
	if err != nil {
		return ChangeHistory{}, fmt.Errorf("reading the history of %s: %w", topic, err)
	}
	return n.Past, nil
}

// readChangeHistory reads the log backwards, a window at a time. It does not take logLock, so it holds up no change.
func (pl *PolicyLog) readChangeHistory(ctx context.Context, q historyQuery) (p ChangeHistory, err error) {
	first, end := pl.log.Bounds()
	end = min(end, q.Before)
	for stop := max(first, end-enoughEntries); end > stop && len(p.Changes) < enoughChanges; {
		from := max(first, end-readEntries)
		var changes []ChangeRecord
		_, err := scan(ctx, pl.log, indexRange{from, end}, true, func(entry *storage.Entry) error {
			if entry.Kind != storage.Message {
				return nil
			}
			// One that cannot be read was written by a newer binary, and has had no effect here.
			if e, err := eventIn(entry); err == nil && e.Change.Topic == q.Topic {
				changes = append(changes, e.asChange())
			}
			return nil
		})
		if err != nil {
			return p, err
		}
		slices.Reverse(changes)
		p.Changes, end = append(p.Changes, changes...), from
	}
	if end > first {
		p.Before = end
	}
	return p, nil
}

func (e event) asChange() ChangeRecord {
	c := ChangeRecord{Region: e.Region, ChangedBy: e.ChangedBy, Global: e.Change.Global, Policies: policy.Values{}}
	millis := e.Change.Hides.Millis
	for name, f := range e.Change.Fields {
		c.Policies[name], millis = f.Value, f.Stamp.Millis
	}
	c.Time = time.UnixMilli(millis).UTC()
	return c
}
