package events

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/policy"
	"github.com/geminga-mq/geminga/storage"
)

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
