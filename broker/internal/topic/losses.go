package topic

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/dispatch"
	"github.com/geminga-mq/geminga/broker/internal/events"
	"github.com/geminga-mq/geminga/geo"
	"github.com/geminga-mq/geminga/internal/ledgerlabel"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/policy"
	"github.com/geminga-mq/geminga/storage"
)

const (
	// The bookies are asked what they have lost every lossInterval. What no other region has is asked for
	// again after a pause that doubles up to lastRestoreRetry.
	lossInterval          = 2 * time.Second
	lastRestoreRetry      = 16 * time.Second
	restoreTimeout        = 30 * time.Second
	maxConcurrentRestores = 4
)

// Losses handles the entries that have no sound copy in this region. It fetches those of this node's topics from other
// regions, reports the rest, and gives them up when an operator asks.
type Losses struct {
	registry *Registry
	metrics  lossMetrics
	stops    []func()

	mu sync.Mutex
	// lost is the region's, as of the last round.
	lost []LostLedger
	// unloadable has the topics of those whose end is unknown.
	unloadable map[names.Topic]bool
	records    map[names.Topic]storage.LossRecord
	retries    map[int64]restoreBackoff // by ledger
}

type restoreBackoff struct {
	at    time.Time
	pause time.Duration
}

// LostLedger is what one ledger has lost, and what it is for.
type LostLedger struct {
	storage.Loss
	ledgerlabel.Label
	// UnreachableRegions says of each region that may hold the entries why it cannot be asked.
	UnreachableRegions []string `json:"unreachableRegions"`
}

func labelled(losses []storage.Loss) []LostLedger {
	all := make([]LostLedger, len(losses))
	for i, loss := range losses {
		all[i] = LostLedger{Loss: loss, Label: ledgerlabel.Of(loss.Metadata), UnreachableRegions: []string{}}
	}
	return all
}

func (l LostLedger) isSchema() bool { return l.Component == "schema" }

// Losses returns what looks after the entries that have no sound copy.
func (r *Registry) Losses() *Losses { return r.losses }

// watchLosses returns a Losses that leaves the topics alone until it is asked to serve.
func watchLosses(ctx context.Context, r *Registry) (*Losses, error) {
	w := &Losses{registry: r, metrics: newLossMetrics(r.node.Region()), records: map[names.Topic]storage.LossRecord{}}
	stop, err := r.storage.FollowLossRecords(ctx, w.observe)
	if err != nil {
		return nil, refuse(Unavailable, "reading what the topics have lost: %v", err)
	}
	w.stops = []func(){stop}
	return w, nil
}

func (w *Losses) serve() {
	r, rounds := w.registry, tasks.NewGroup()
	rounds.Every(lossInterval, w.round)
	w.stops = append(w.stops,
		geo.HandleRPC(r.links, lostEntriesSubject, w.answer),
		geo.HandleRPC(r.links, originMarkSubject, r.answerOriginMark),
		r.schemas.AnswerLosses(), rounds.Stop)
}

func (w *Losses) close() {
	for _, stop := range w.stops {
		stop()
	}
}

func (w *Losses) observe(log string, record storage.LossRecord) {
	name, err := names.TopicOfLog(log)
	w.mu.Lock()
	defer w.mu.Unlock()
	w.records[name] = record
	if err != nil || record.GivenUp == 0 && len(record.Notices) == 0 {
		delete(w.records, name)
	}
}

// Survey asks the region's bookies what they have lost. Notices are by topic.
func (w *Losses) Survey(ctx context.Context) (lost []LostLedger, notices map[names.Topic][]string, err error) {
	losses, err := w.registry.storage.Losses(ctx)
	w.mu.Lock()
	records := maps.Clone(w.records)
	w.mu.Unlock()
	notices = map[names.Topic][]string{}
	for name, followed := range records {
		if len(followed.Notices) == 0 {
			continue
		}
		switch record, err := w.registry.storage.LossRecord(ctx, name.LogName()); {
		case errors.Is(err, storage.ErrNoLog), err == nil && record.Created != followed.Created:
			w.observe(name.LogName(), record) // it outlived its topic
		case err != nil:
			notices[name] = followed.Notices
		case len(record.Notices) > 0:
			notices[name] = record.Notices
		}
	}
	return labelled(losses), notices, err
}

func (w *Losses) round(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, restoreTimeout)
	defer cancel()
	losses, err := w.registry.storage.Losses(ctx)
	if err != nil {
		return // the metadata store does not answer, which shows by itself
	}
	lost, retries, now := labelled(losses), map[int64]restoreBackoff{}, time.Now()
	var due []LostLedger
	unloadable := map[names.Topic]bool{}
	for _, l := range lost {
		if l.EndUnknown {
			unloadable[l.Owner()] = true
		}
	}
	w.mu.Lock()
	for _, l := range lost {
		next := w.retries[l.Ledger]
		if !now.Before(next.at) && (l.isSchema() || w.loaded(l.Owner()) != nil) {
			next, due = restoreBackoff{now.Add(next.pause), min(max(2*next.pause, lossInterval), lastRestoreRetry)}, append(due, l)
		}
		retries[l.Ledger] = next
	}
	w.lost, w.unloadable, w.retries = lost, unloadable, retries
	w.mu.Unlock()
	tasks.Each(due, maxConcurrentRestores, func(l LostLedger) {
		if _, err := w.restore(ctx, l, w.loaded(l.Owner())); err != nil && ctx.Err() == nil {
			w.registry.logger.Warn("lost entries cannot be stored again yet", "topic", l.Topic, "ledger", l.Ledger, "error", err)
		}
	})
}

// blocksLoading reports whether a topic, if it is not open yet, is known not to load until an operator acts.
func (w *Losses) blocksLoading(name names.Topic) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.unloadable[name] || w.unloadable[events.TopicOf(name.Namespace)]
}

// loaded returns the handle of a topic that is open on this node, or nil.
func (w *Losses) loaded(name names.Topic) *topicHandle {
	r := w.registry
	r.mu.Lock()
	defer r.mu.Unlock()
	if handle := r.handles[name]; handle != nil && !handle.closing && handle.topic.Load() != nil {
		return handle
	}
	return nil
}

// restore stores again what can be had of a ledger's lost entries, and returns the regions that could not be asked.
func (w *Losses) restore(ctx context.Context, l LostLedger, handle *topicHandle) (unreachable []string, err error) {
	r := w.registry
	if l.isSchema() {
		name := l.Owner()
		peers := slices.DeleteFunc(slices.Clone(r.catalog.Namespaces.OtherServingRegions(name.Namespace)), r.catalog.Regions.Retired)
		return r.schemas.Restore(ctx, name, l.Ledger, peers)
	}
	if handle == nil {
		return nil, nil
	}
	t := handle.topic.Load()
	f := &fetcher{registry: r, topic: t, unreachable: map[string]error{}}
	restored, err := t.log.Restore(ctx, l.Ledger, f.fetch)
	if restored > 0 {
		t.logger.Info("stored lost entries again", "ledger", l.Ledger, "entries", restored)
		handle.entriesReplaced()
	}
	for _, region := range slices.Sorted(maps.Keys(f.unreachable)) {
		unreachable = append(unreachable, region+" ("+f.unreachable[region].Error()+")")
	}
	return unreachable, err
}

// entriesReplaced wakes what may have been waiting at a lost entry.
func (handle *topicHandle) entriesReplaced() {
	t := handle.topic.Load()
	for _, sub := range *t.subsSnapshot.Load() {
		sub.Reconcile()
	}
	t.appended()
	if handle.policyLog != nil {
		handle.policyLog.Notify()
	}
}

// skipLostReader reads as if the log's entries that have no sound copy were not there.
type skipLostReader struct {
	dispatch.Log
	whole *storage.Log
}

func (p skipLostReader) Read(ctx context.Context, from int64, maxEntries, maxBytes int) ([]storage.Entry, error) {
	for {
		entries, err := p.Log.Read(ctx, from, maxEntries, maxBytes)
		if err == nil {
			return entries, nil
		}
		var lost bool
		from, lost = p.whole.LostRun(ctx, from)
		if !lost {
			return nil, err
		}
	}
}

var errPoliciesLost = errors.New("a topic policy of its namespace has no sound copy, and may be one that keeps them here")

// withoutDropping turns off every policy that deletes messages. It is used while some of a topic's policies cannot be
// read, since those might keep any message.
func withoutDropping(p policy.Policies) policy.Policies {
	p.Retention = &policy.Retention{Minutes: -1, Megabytes: -1}
	p.MessageTTL, p.BacklogSize, p.BacklogAge, p.CompactionThreshold = nil, nil, nil, nil
	p.SubscriptionExpiry, p.InactiveTopics = nil, nil
	return p
}
