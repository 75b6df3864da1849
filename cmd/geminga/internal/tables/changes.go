package tables

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"time"

	"github.com/geminga-mq/geminga/internal/stored"
)

var eventFormat = stored.Format{Name: "topic policy event", Version: 1}

// events has a row for each policy that an event changed.
func (s *scan) events(ctx context.Context, add func(row ...any) error) error {
	return s.each(ctx, func(m *message) error {
		var e struct {
			ChangedBy, Region  string
			TopicPoliciesEvent struct{ Domain, Topic string }
			Change             struct {
				Global bool
				Fields map[string]struct{ Value json.RawMessage }
				Hides  json.RawMessage
			}
		}
		if err := cmp.Or(m.problem, eventFormat.Unmarshal(m.Payload, &e)); err != nil {
			return fmt.Errorf("event %s of %s: %w", m.id, s.topic, err)
		}
		topic, scope := s.topic.Namespace.String()+"/"+e.TopicPoliciesEvent.Topic, "local"
		if domain := e.TopicPoliciesEvent.Domain; domain != "persistent" {
			topic = domain + "://" + topic
		}
		if e.Change.Global {
			scope = "global"
		}
		row := func(policy any, action string, value any) error {
			return add(m.id, timeOf(m.header.PublishTime), textOrNull(e.ChangedBy), e.Region, topic, scope, policy, action, value)
		}
		for _, policy := range slices.Sorted(maps.Keys(e.Change.Fields)) {
			value, action := string(e.Change.Fields[policy].Value), "set"
			if value == "" {
				action = "remove"
			}
			if err := row(policy, action, textOrNull(value)); err != nil {
				return err
			}
		}
		if e.Change.Hides != nil {
			return row(nil, "hide", nil)
		}
		return nil
	})
}

func (r Region) openAdminChanges(ctx context.Context) (Reader, error) {
	var changes []struct {
		Time                                                        time.Time
		ChangedBy, Region, Tenant, Namespace, Policy, Method, Value string
	}
	err := r.Node.Get(ctx, "geminga/v1/changes", &changes)
	return func(_ context.Context, add func(row ...any) error) error {
		for _, c := range changes {
			action := "set"
			if c.Method == http.MethodDelete {
				action = "remove"
			} else if c.Method == http.MethodPut && c.Policy == "" {
				action = "create"
			}
			err := add(formatTime(c.Time), textOrNull(c.ChangedBy), c.Region, textOrNull(c.Tenant), textOrNull(c.Namespace), textOrNull(c.Policy), action, textOrNull(c.Value))
			if err != nil {
				return err
			}
		}
		return nil
	}, err
}
