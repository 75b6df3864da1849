package ops

import (
	"context"
	"maps"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/adminrpc"
	"github.com/geminga-mq/geminga/broker/internal/stats"
	"github.com/geminga-mq/geminga/broker/internal/topic"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/storage"
)

// Subscriptions creates and deletes subscriptions, and moves their cursors.
type Subscriptions struct {
	*Options
	reader *Reader
}

// Create makes the topic too, as subscribing would.
func (o *Subscriptions) Create(ctx context.Context, caller adminrpc.Caller, s Subscription, start storage.Position, properties map[string]string, replicated bool) (err error) {
	if err := topic.CheckProperties(errcode.Invalid, "subscription", maps.All(properties)); err != nil {
		return err // before the topic is made
	}
	atMessage := start != topic.Latest && start != topic.Earliest
	if auto, _ := o.Rules.Creation(s.Topic.Name.Namespace); atMessage && s.Topic.Partitions == 0 && auto.Partitions > 1 {
		// The topic would be made with partitions, and the id then be refused.
		if err := o.reader.Require(ctx, s.Topic.Name); err != nil {
			return err
		}
	}
	s.Topic.Partitions, err = o.Lookup.Partitions(ctx, s.Topic.Name, !caller.Forwarded)
	if err != nil {
		return err
	}
	if s.Topic.Partitions > 1 && atMessage {
		return errcode.Invalid.Errorf("a message id belongs to one partition: start at the earliest or the latest, or name the partition")
	}
	body := positionBody(start)
	c := call(SubscribeRoute, s.Name).withBody(body)
	if len(properties) > 0 {
		body["properties"], c = properties, c.sinceV2("making a subscription with properties")
	}
	return s.Topic.onPartitions(errcode.Exists, func(name names.Topic) error {
		err := doAtOwner(ctx, o.Options, caller, name, c, func() error {
			t, err := o.Topics.OpenForClient(ctx, name, true)
			if err != nil {
				return err
			}
			return t.Subscriptions().Create(ctx, s.Name, start, properties)
		})
		if err == nil && replicated {
			err = o.SetReplicated(ctx, caller, Subscription{Topic{Name: name}, s.Name}, true)
		}
		return err
	})
}

func positionBody(p storage.Position) map[string]any {
	return map[string]any{"ledgerId": p.Ledger, "entryId": p.Entry}
}

func targetBody(to topic.Target) map[string]any {
	body := positionBody(to.Position)
	body["batchIndex"], body["excluded"] = to.BatchIndex, to.Excluded
	return body
}

// Delete refuses a subscription that has consumers, unless it is forced.
func (o *Subscriptions) Delete(ctx context.Context, caller adminrpc.Caller, s Subscription, force bool) error {
	if s.Topic.Partitions > 1 && !force {
		// A refusal must not come after some partitions have dropped their backlog.
		err := o.reader.checkStats(ctx, caller, s.Topic, func(name names.Topic, found stats.Topic) error {
			if len(found.Subscriptions[s.Name].Consumers) > 0 {
				return errcode.Busy.Errorf("subscription %q of %s has consumers: close them"+topic.OrForce, s.Name, name)
			}
			return nil
		})
		if err != nil {
			return err
		}
	}
	c := call(UnsubscribeRoute, s.Name).withQuery("force=%t", force)
	return o.changeEach(ctx, caller, s, c, func(t *topic.Topic) error { return t.Subscriptions().Delete(ctx, s.Name, force) })
}

// changeEach makes one change on each partition that has the subscription.
func (o *Subscriptions) changeEach(ctx context.Context, caller adminrpc.Caller, s Subscription, c ownerCall, work func(*topic.Topic) error) error {
	return s.Topic.onPartitions(errcode.NotFound, func(name names.Topic) error { return changeAtOwner(ctx, o.Options, caller, name, c, work) })
}

// SetReplicated starts or stops keeping the subscription's acks in step with other regions.
func (o *Subscriptions) SetReplicated(ctx context.Context, caller adminrpc.Caller, s Subscription, on bool) error {
	c := call(SetReplicatedRoute, s.Name).withBody(on)
	return o.changeEach(ctx, caller, s, c, func(t *topic.Topic) error { return t.Subscriptions().SetReplicated(ctx, s.Name, on) })
}

// SetProperties replaces the subscription's properties.
func (o *Subscriptions) SetProperties(ctx context.Context, caller adminrpc.Caller, s Subscription, properties map[string]string) error {
	c := call(SetPropertiesRoute, s.Name).withBody(properties).sinceV2("setting a subscription's properties")
	return o.changeEach(ctx, caller, s, c, func(t *topic.Topic) error { return t.Subscriptions().SetProperties(ctx, s.Name, properties) })
}

// SkipThrough acks everything up to a position, which may be [topic.Latest].
func (o *Subscriptions) SkipThrough(ctx context.Context, caller adminrpc.Caller, s Subscription, last storage.Position) error {
	c := call(SkipThroughRoute, s.Name).withBody(positionBody(last))
	return o.changeEach(ctx, caller, s, c, func(t *topic.Topic) error { return t.Subscriptions().Skip(ctx, s.Name, last) })
}

// Skip acks the next unacked entries. It first finds where to stop, so that an attempt which is repeated skips no more.
func (o *Subscriptions) Skip(ctx context.Context, caller adminrpc.Caller, s Subscription, count int64) error {
	newest, err := o.reader.LastMessageID(ctx, caller, s.Topic)
	if err != nil {
		return err
	}
	last, err := o.reader.LocateUnacked(ctx, caller, s, count)
	if errcode.Of(err) == errcode.NotFound { // the backlog is shorter
		last.Position = storage.Position{Ledger: newest.Ledger, Entry: newest.Entry}
	} else if err != nil {
		return err
	}
	return o.SkipThrough(ctx, caller, s, last.Position)
}

// ExpireOlder expires the messages that are at least so many seconds old.
func (o *Subscriptions) ExpireOlder(ctx context.Context, caller adminrpc.Caller, s Subscription, seconds int64) error {
	return o.changeEach(ctx, caller, s, call(ExpireOlderRoute, s.Name, seconds), func(t *topic.Topic) error {
		now := time.Now()
		return t.Subscriptions().ExpireOlder(ctx, s.Name, now.UnixMilli()-1000*min(seconds, now.Unix())+1)
	})
}

func (o *Subscriptions) ExpireOlderInAll(ctx context.Context, caller adminrpc.Caller, t Topic, seconds int64) error {
	return tasks.All(t.Logs(), func(name names.Topic) error {
		return o.onAll(ctx, caller, Topic{Name: name}, func(s Subscription) error { return o.ExpireOlder(ctx, caller, s, seconds) })
	})
}

// onAll does some work for every subscription of a topic.
func (o *Subscriptions) onAll(ctx context.Context, caller adminrpc.Caller, t Topic, work func(Subscription) error) error {
	all, err := o.reader.Subscriptions(ctx, caller, t)
	if err != nil {
		return err
	}
	return tasks.All(all, func(name string) error { return errcode.Ignore(errcode.NotFound, work(Subscription{t, name})) })
}

func (o *Subscriptions) ExpireThrough(ctx context.Context, caller adminrpc.Caller, s Subscription, to topic.Target) error {
	return o.move(ctx, caller, s, ExpireThroughRoute, to, func(t *topic.Topic) error { return t.Subscriptions().ExpireThrough(ctx, s.Name, to) })
}

func (o *Subscriptions) ResetTo(ctx context.Context, caller adminrpc.Caller, s Subscription, to topic.Target) error {
	return o.move(ctx, caller, s, ResetToRoute, to, func(t *topic.Topic) error { return t.Subscriptions().ResetTo(ctx, s.Name, to) })
}

// move is changeEach for a message id. Earliest and latest apply to every partition; any other needs a single log.
func (o *Subscriptions) move(ctx context.Context, caller adminrpc.Caller, s Subscription, route string, to topic.Target, work func(*topic.Topic) error) error {
	if err := s.Topic.RequireOneLog(); err != nil && to.Position != topic.Earliest && to.Position != topic.Latest {
		return err
	}
	return o.changeEach(ctx, caller, s, call(route, s.Name).withBody(targetBody(to)), work)
}

func (o *Subscriptions) ResetToTime(ctx context.Context, caller adminrpc.Caller, s Subscription, millis int64) error {
	return o.changeEach(ctx, caller, s, call(ResetToTimeRoute, s.Name, millis), func(t *topic.Topic) error {
		return t.Subscriptions().ResetTo(ctx, s.Name, topic.Target{Time: time.UnixMilli(max(0, millis))})
	})
}

// ClearBacklog skips all messages in a scope, for the subscriptions of one name, or if that is empty, for all.
func (o *Subscriptions) ClearBacklog(ctx context.Context, caller adminrpc.Caller, scope Scope, subscription string) error {
	skip := func(s Subscription) error { return o.SkipThrough(ctx, caller, s, topic.Latest) }
	return o.onTopics(ctx, scope, func(t Topic) error {
		if subscription == "" {
			return o.onAll(ctx, caller, t, skip)
		}
		return skip(Subscription{t, subscription})
	})
}

// Unsubscribe deletes the subscriptions of one name in a scope.
func (o *Subscriptions) Unsubscribe(ctx context.Context, caller adminrpc.Caller, scope Scope, subscription string) error {
	return o.onTopics(ctx, scope, func(t Topic) error { return o.Delete(ctx, caller, Subscription{t, subscription}, false) })
}

// onTopics does some work for each persistent log in a scope, and passes over those where it finds nothing.
func (o *Subscriptions) onTopics(ctx context.Context, scope Scope, work func(Topic) error) error {
	topics, err := o.Directory.List(ctx, scope.Namespace)
	if err != nil {
		return err
	}
	return tasks.All(topics, func(name names.Topic) error {
		if !name.Persistent || scope.Bundle != nil && !scope.Bundle.Contains(name.String()) {
			return nil
		}
		return errcode.Ignore(errcode.NotFound, work(Topic{Name: name}))
	})
}
