package ops

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"strings"
	"sync"

	"github.com/geminga-mq/geminga/broker/adminapi"
	"github.com/geminga-mq/geminga/broker/internal/adminrpc"
	"github.com/geminga-mq/geminga/broker/internal/compaction"
	"github.com/geminga-mq/geminga/broker/internal/events"
	"github.com/geminga-mq/geminga/broker/internal/stats"
	"github.com/geminga-mq/geminga/broker/internal/topic"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/storage"
)

// Reader asks a topic's owner about the topic and its messages, and changes nothing. Message ids are as they are
// stored, without the namespace's failover epoch.
type Reader struct{ *Options }

// Find counts a topic's partitions. Its namespace must be served in this region.
func (r *Reader) Find(ctx context.Context, name names.Topic) (Topic, error) {
	if _, err := FindNamespace(r.Catalog, name.Namespace); err != nil {
		return Topic{}, err
	}
	partitions, err := r.Directory.Partitions(ctx, name)
	return Topic{Name: name, Partitions: partitions}, err
}

// Require refuses a topic that has no log here.
func (r *Reader) Require(ctx context.Context, name names.Topic) error {
	if exists, err := r.Lookup.Exists(ctx, name); exists || err != nil {
		return err
	}
	return errcode.NotFound.Errorf("topic %s not found: it does not exist in this region", name) // programs look for "not found"
}

func (r *Reader) Stats(ctx context.Context, caller adminrpc.Caller, name names.Topic) (stats.Topic, error) {
	return withTopic(ctx, r.Options, caller, name, call(StatsRoute), func(t *topic.Topic) (stats.Topic, error) { return stats.Of(t), nil })
}

// FullStats is Stats with the owner's name, and all that [stats.Full] adds.
func (r *Reader) FullStats(ctx context.Context, caller adminrpc.Caller, name names.Topic, publishTimes bool) (stats.Topic, error) {
	c := call(StatsRoute).withQuery("getEarliestTimeInBacklog=%t", publishTimes)
	return withTopic(ctx, r.Options, caller, name, c, func(t *topic.Topic) (stats.Topic, error) {
		found, err := stats.Full(ctx, t, publishTimes)
		self := r.Node.Self()
		_, found.OwnerBroker, _ = strings.Cut(cmp.Or(self.HTTP, self.HTTPS), "://")
		return found, err
	})
}

func (r *Reader) checkStats(ctx context.Context, caller adminrpc.Caller, t Topic, test func(names.Topic, stats.Topic) error) error {
	return tasks.All(t.Logs(), func(name names.Topic) error {
		found, err := r.Stats(ctx, caller, name)
		if err != nil {
			return err
		}
		return test(name, found)
	})
}

func (r *Reader) InternalStats(ctx context.Context, caller adminrpc.Caller, name names.Topic) (stats.Internal, error) {
	return withTopic(ctx, r.Options, caller, name, call(InternalStatsRoute), func(t *topic.Topic) (stats.Internal, error) {
		internal := stats.InternalOf(t.Log())
		for _, v := range r.Schemas.Ledgers(name) {
			internal.SchemaLedgers = append(internal.SchemaLedgers, stats.Ledger{ID: v.Ledger, Entries: 1, Size: v.Size})
		}
		return internal, nil
	})
}

// Subscriptions lists those of any partition, in order.
func (r *Reader) Subscriptions(ctx context.Context, caller adminrpc.Caller, t Topic) ([]string, error) {
	lists, err := withEachLog(ctx, r.Options, caller, t, call(SubscriptionsRoute), func(t *topic.Topic) ([]string, error) { return t.Subscriptions().Names(), nil })
	return slices.Compact(slices.Sorted(slices.Values(slices.Concat(lists...)))), err
}

// Replicated says whether a subscription is replicated, by the full name of each partition that has it.
func (r *Reader) Replicated(ctx context.Context, caller adminrpc.Caller, s Subscription) (map[string]bool, error) {
	return mergeOfPartitions(ctx, r.Options, caller, s, call(ReplicatedRoute, s.Name), func(t *topic.Topic) (map[string]bool, error) {
		on, err := t.Subscriptions().Replicated(s.Name)
		return map[string]bool{t.Name().String(): on}, err
	})
}

// Properties returns those that a subscription has on any partition.
func (r *Reader) Properties(ctx context.Context, caller adminrpc.Caller, s Subscription) (map[string]string, error) {
	c := call(PropertiesRoute, s.Name).sinceV2("reading a subscription's properties")
	return mergeOfPartitions(ctx, r.Options, caller, s, c, func(t *topic.Topic) (map[string]string, error) { return t.Subscriptions().Properties(s.Name) })
}

// mergeOfPartitions asks each partition that has a subscription for a map, and returns them as one.
func mergeOfPartitions[V any](ctx context.Context, o *Options, caller adminrpc.Caller, s Subscription, c ownerCall, work func(*topic.Topic) (map[string]V, error)) (map[string]V, error) {
	var mu sync.Mutex
	all := map[string]V{}
	return all, s.Topic.onPartitions(errcode.NotFound, func(name names.Topic) error {
		one, err := withTopic(ctx, o, caller, name, c, work)
		if err == nil {
			mu.Lock()
			defer mu.Unlock()
			maps.Copy(all, one)
		}
		return err
	})
}

// Compaction returns the status of the partition that is furthest from success.
func (r *Reader) Compaction(ctx context.Context, caller adminrpc.Caller, t Topic) (compaction.Status, error) {
	all, err := withEachLog(ctx, r.Options, caller, t, call(CompactionRoute), func(t *topic.Topic) (compaction.Status, error) {
		return t.Compaction().Status(), nil
	})
	order := []string{compaction.Running, compaction.Failed, compaction.NotRun, compaction.Succeeded}
	return slices.MinFunc(all, func(a, b compaction.Status) int {
		return cmp.Compare(slices.Index(order, a.Status), slices.Index(order, b.Status))
	}), err
}

// withOneLog is withTopic for a topic that may have no partitions.
func withOneLog[T any](ctx context.Context, o *Options, caller adminrpc.Caller, t Topic, c ownerCall, work func(*topic.Topic) (T, error)) (none T, _ error) {
	if err := t.RequireOneLog(); err != nil {
		return none, err
	}
	return withTopic(ctx, o, caller, t.Name, c, work)
}

// Peek returns a subscription's nth unacked entry, counting from 1.
func (r *Reader) Peek(ctx context.Context, caller adminrpc.Caller, s Subscription, n int64) (topic.Message, error) {
	return withOneLog(ctx, r.Options, caller, s.Topic, call(PeekRoute, s.Name, n), func(t *topic.Topic) (topic.Message, error) {
		return t.Subscriptions().Peek(ctx, s.Name, n)
	})
}

// LocateUnacked is like Peek, but returns only the id. So it works for an entry that cannot be read.
func (r *Reader) LocateUnacked(ctx context.Context, caller adminrpc.Caller, s Subscription, n int64) (topic.Message, error) {
	c := call(PeekRoute, s.Name, n).withQuery("idOnly=true")
	return withOneLog(ctx, r.Options, caller, s.Topic, c, func(t *topic.Topic) (topic.Message, error) { return t.Subscriptions().LocateUnacked(s.Name, n) })
}

func (r *Reader) MessageAt(ctx context.Context, caller adminrpc.Caller, t Topic, at storage.Position) (topic.Message, error) {
	c := call(MessageAtRoute, at.Ledger, at.Entry)
	return withOneLog(ctx, r.Options, caller, t, c, func(t *topic.Topic) (topic.Message, error) { return t.Messages().MessageAt(ctx, at) })
}

// Examine returns the nth entry from the start, or for a negative n, from the end.
func (r *Reader) Examine(ctx context.Context, caller adminrpc.Caller, t Topic, n int64) (topic.Message, error) {
	from := "earliest"
	if n < 0 {
		from = "latest"
	}
	c := call(ExamineRoute).withQuery("initialPosition=%s&messagePosition=%d", from, max(n, -n))
	return withOneLog(ctx, r.Options, caller, t, c, func(t *topic.Topic) (topic.Message, error) { return t.Messages().Examine(ctx, n) })
}

// MessageIDAt finds a message by its publish time.
func (r *Reader) MessageIDAt(ctx context.Context, caller adminrpc.Caller, t Topic, millis int64) (topic.MessageID, error) {
	c := call(MessageIDAtRoute, millis)
	return withOneLog(ctx, r.Options, caller, t, c, func(t *topic.Topic) (topic.MessageID, error) { return t.Messages().MessageIDAt(ctx, millis) })
}

// MessageIDByIndex finds a message by how many came before it in this region.
func (r *Reader) MessageIDByIndex(ctx context.Context, caller adminrpc.Caller, t Topic, index int64) (topic.MessageID, error) {
	c := call(MessageIDByIndexRoute).withQuery("index=%d", index).sinceV2("finding a message by its index")
	return withOneLog(ctx, r.Options, caller, t, c, func(t *topic.Topic) (topic.MessageID, error) { return t.Messages().MessageIDByIndex(ctx, index) })
}

// BacklogSize estimates the bytes that follow a message.
func (r *Reader) BacklogSize(ctx context.Context, caller adminrpc.Caller, t Topic, after storage.Position) (int64, error) {
	c := call(BacklogSizeRoute).withBody(positionBody(after)).sinceV2("measuring a backlog from a message")
	return withOneLog(ctx, r.Options, caller, t, c, func(t *topic.Topic) (int64, error) { return t.Messages().BytesAfter(ctx, after) })
}

// AnalyzeBacklog counts a subscription's unacked entries and messages, from a message on.
func (r *Reader) AnalyzeBacklog(ctx context.Context, caller adminrpc.Caller, s Subscription, from topic.Target) (topic.BacklogAnalysis, error) {
	c := call(AnalyzeBacklogRoute, s.Name).withBody(targetBody(from)).sinceV2("analyzing a backlog")
	return withOneLog(ctx, r.Options, caller, s.Topic, c, func(t *topic.Topic) (topic.BacklogAnalysis, error) {
		return t.Subscriptions().AnalyzeBacklog(ctx, s.Name, from)
	})
}

func (r *Reader) LastMessageID(ctx context.Context, caller adminrpc.Caller, t Topic) (topic.MessageID, error) {
	return withOneLog(ctx, r.Options, caller, t, call(LastMessageIDRoute), func(t *topic.Topic) (topic.MessageID, error) { return t.Messages().LastMessageID(ctx) })
}

// Scan returns a page of entries, between the indexes from and end.
func (r *Reader) Scan(ctx context.Context, caller adminrpc.Caller, t Topic, from, end int64) (adminapi.Page, error) {
	c := call(ScanRoute).withQuery("from=%d&end=%d", from, end)
	page, err := withOneLog(ctx, r.Options, caller, t, c, func(t *topic.Topic) (adminapi.Page, error) { return t.Messages().Scan(ctx, from, end) })
	if events.IsTopic(t.Name) && errcode.Of(err) == errcode.NotFound {
		return adminapi.Page{Entries: []adminapi.PageEntry{}}, nil // it is made at the first change
	}
	return page, err
}
