package storage

import (
	"context"
	"errors"
	"math"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/storage/internal/ledger"
	"github.com/geminga-mq/geminga/storage/internal/volume"
)

// These properties keep the Truncated and Declared of TrimRules.
const (
	truncatedProperty = "truncated"
	unneededProperty  = "unneededBelow"
)

// The holds that every log has.
const (
	cursorsHold    = "cursors"
	compactionHold = "compaction"
)

// Trimmer deletes a log's oldest segments, as far as its holds and TrimRules allow. It deletes none that the saved
// snapshot does not cover, and none until it has been told the retention and the peers. mu guards it.
type Trimmer struct {
	*logEnv
	cursors     *cursorSet
	snapshots   *snapshots
	writer      *logWriter
	properties  *Properties
	producers   *Producers
	replication *Replication

	holds        []hold
	retention    Retention
	retentionSet bool
	// These are described in TrimRules.
	unneeded, declared, evictThrough int64
	// retentionReport is what RetentionReport last returned, and retentionReportBasis the state from which that was worked out.
	retentionReport      *RetentionReport
	retentionReportBasis retentionReportBasis
}

// hold is a reason to keep the entries from an index on. from runs under mu.
type hold struct {
	name string
	from func() int64
}

// load takes up what the head says. The log is being opened.
func (tr *Trimmer) load() {
	tr.declared = min(tr.properties.index(unneededProperty), tr.chain.end)
	tr.unneeded = tr.declared
}

// SetRetention sets what is kept beyond what holds and peers need.
func (tr *Trimmer) SetRetention(r Retention) {
	tr.mu.Lock()
	defer tr.mu.Unlock()
	tr.retention, tr.retentionSet = r, true
	tr.scanHandle.MarkActive()
}

// Hold keeps the entries from an index on, in place of any earlier hold of that name. Unlike a cursor, it can keep a
// ControlEntry. It is not saved.
func (tr *Trimmer) Hold(name string, from int64) {
	tr.mu.Lock()
	defer tr.mu.Unlock()
	others := slices.DeleteFunc(tr.holds, func(h hold) bool { return h.name == name })
	tr.holds = append(others, hold{name, func() int64 { return from }})
}

// needed returns the first index that any hold keeps, but for those named. mu is held.
func (tr *Trimmer) needed(except ...string) int64 {
	needed := tr.chain.end
	for _, h := range tr.holds {
		if !slices.Contains(except, h.name) {
			needed = min(needed, h.from())
		}
	}
	return needed
}

// unsubscribed reports whether the log has neither a subscription nor a retention policy. mu is held.
func (tr *Trimmer) unsubscribed() bool { return tr.retention.Unset && !tr.cursors.anyDurable() }

// rules returns them as they are now, leaving out the holds named. They are valid while mu is held.
func (tr *Trimmer) rules(now time.Time, except ...string) TrimRules {
	return TrimRules{
		Now: now, Retention: tr.retention, Needed: tr.needed(except...), Peers: tr.replication.view(),
		Truncated: tr.Truncated(), Unneeded: tr.unneeded, Declared: tr.declared, EvictThrough: tr.evictThrough,
		Unsubscribed: tr.unsubscribed(), UnsubscribedRetention: tr.service.timing.unsubscribedRetention,
	}
}

// expired returns the rules, and the segments that have expired by them. mu is held.
func (tr *Trimmer) expired(now time.Time, except ...string) (TrimRules, []*Segment) {
	rules := tr.rules(now, except...)
	if !tr.retentionSet || !rules.Peers.Known {
		return rules, nil
	}
	return rules, rules.Expired(tr.chain.segments)
}

// Truncated returns the index below which entries only wait to be deleted.
func (tr *Trimmer) Truncated() int64 { return tr.properties.index(truncatedProperty) }

// firstUntruncated returns the first index that does not only wait to be deleted. mu is held.
func (tr *Trimmer) firstUntruncated() int64 { return max(tr.chain.first, tr.Truncated()) }

// retentionFrom returns the index from which the log keeps entries that no cursor needs. mu is held.
func (tr *Trimmer) retentionFrom() int64 {
	if tr.retention.none() && !tr.unsubscribed() {
		return math.MaxInt64
	}
	return tr.Truncated()
}

// unneededBelow returns the index below which no subscription may start. mu is held.
func (tr *Trimmer) unneededBelow() int64 { return tr.unneeded }

// Retained returns the first index that the log keeps for its own region. What lies before it is there only for the peers.
func (tr *Trimmer) Retained() int64 {
	tr.mu.Lock()
	defer tr.mu.Unlock()
	return tr.retained()
}

func (tr *Trimmer) retained() int64 { return max(tr.chain.first, min(tr.unneeded, tr.needed())) }

// declareUnneeded takes the first step with the expired segments, if it is due. housekeeping is held.
func (tr *Trimmer) declareUnneeded(ctx context.Context, now time.Time) error {
	tr.mu.Lock()
	rules, expired := tr.expired(now)
	below := rules.ToDeclare(expired)
	tr.unneeded = max(tr.unneeded, below)
	tr.mu.Unlock()
	if below == 0 {
		return nil
	}
	if err := tr.properties.Set(ctx, unneededProperty, strconv.FormatInt(below, 10)); err != nil {
		return err
	}
	tr.mu.Lock()
	defer tr.mu.Unlock()
	tr.declared = below
	return nil
}

// trim deletes the expired ledgers, as far as the snapshot reaches. housekeeping is held.
func (tr *Trimmer) trim(ctx context.Context, now time.Time) error {
	tr.mu.Lock()
	_, expired := tr.expired(now)
	below := endOf(expired)
	tr.mu.Unlock()
	if below == 0 {
		return nil
	}
	if err := tr.producers.saveIDsBelow(ctx, below); err != nil {
		return err
	}
	for {
		// They leave memory first, under the lock that a new cursor needs to claim them.
		tr.mu.Lock()
		change, evicted := tr.dropTrimmable(now, below)
		first := tr.chain.first
		tr.mu.Unlock()
		if len(change.Deletes) == 0 {
			return nil
		}
		if _, err := tr.records.commitHead(ctx, change, func(h *headRecord) { h.Start, h.Evictions = first, h.Evictions.Plus(evicted) }); err != nil {
			return err
		}
	}
}

// dropTrimmable takes some segments below an index out of the chain, and returns the change that deletes them. mu is held.
func (tr *Trimmer) dropTrimmable(now time.Time, below int64) (change cluster.Change, evicted Evictions) {
	rules, expired := tr.expired(now)
	count := 0
	for _, s := range rules.Trimmable(expired[:min(len(expired), partsPerChange)]) {
		// While a ledger rolls, the last one's seal may not be on record yet.
		if s.end() > below || !tr.snapshots.covers(s.end()) || tr.writer.rolling() && s.end() == tr.chain.end {
			break
		}
		change.Deletes = append(change.Deletes, s.keys(tr.records)...)
		if rules.awaitsSubscription(s) && s.Ledger <= tr.evictThrough {
			evicted = evicted.Plus(Evictions{Entries: s.Entries, Bytes: s.Bytes, Last: now.UnixMilli()})
			tr.service.metrics.evictedEntries.Add(float64(s.Entries))
		}
		tr.chain.first = s.end()
		count++
	}
	tr.chain.segments = slices.Delete(tr.chain.segments, 0, count)
	return change, evicted
}

// Trim does at once what housekeeping would soon do. It closes the open ledger if nothing in it is needed.
func (l *Log) Trim(ctx context.Context) error {
	return l.runTask(ctx, func(ctx context.Context) error {
		l.mu.Lock()
		_, expired := l.Trimmer.expired(time.Now())
		drained := len(expired) == len(l.chain.segments)
		l.mu.Unlock()
		if drained && l.writer.rollOver(ctx) != nil {
			return errClosed
		}
		l.runHousekeeping(ctx)
		return nil
	})
}

// AwaitsSubscription reports whether, at a time, the log would still keep entries for a first subscription.
func (tr *Trimmer) AwaitsSubscription(now time.Time) bool {
	tr.mu.Lock()
	defer tr.mu.Unlock()
	rules := tr.rules(now)
	return slices.ContainsFunc(tr.chain.segments, func(s *Segment) bool { return s.Entries > 0 && rules.awaitsSubscription(s) })
}

// evictable returns those of the log's evictable segments that a bookie holds, oldest first.
func (tr *Trimmer) evictable(held func(ledger int64) bool) (segments []Segment) {
	tr.mu.Lock()
	defer tr.mu.Unlock()
	rules := tr.rules(time.Now())
	if tr.err != nil || tr.nonPersistent || !rules.Peers.Known {
		return nil
	}
	if !rules.Unsubscribed {
		rules.Needed = min(rules.Needed, tr.unneeded)
	}
	for _, s := range tr.chain.segments {
		// A trickle of writes would otherwise start a ledger in every round.
		young := s.Bytes < minEarlyCloseBytes && tr.writer.openedWithin(s, rules.Now, tr.service.timing.trimDelay)
		if young || s.end() > rules.Needed || !rules.Peers.have(s) {
			break
		}
		if held(s.Ledger) {
			segments = append(segments, *s)
		}
	}
	return segments
}

// allowEviction names the last ledger that may be trimmed to make room. Zero allows none.
func (tr *Trimmer) allowEviction(through int64) {
	tr.mu.Lock()
	defer tr.mu.Unlock()
	tr.evictThrough = through
}

// A log with no subscription and no retention policy keeps its ledgers for a consumer that starts
// late. Nobody has a claim on them, so they are evicted when a bookie that holds them is low on disk. So are
// the ledgers that any log has declared unneeded, and keeps only because a peer keeps them.

const (
	// spaceNoticeTTL is how long a bookie's notice that it is freeing space holds, and how long a writer waits for
	// one.
	spaceNoticeTTL = 3 * time.Second
	// spaceWaitTimeout is the longest that a writer waits for that space.
	spaceWaitTimeout  = 20 * time.Second
	spacePollInterval = 20 * time.Millisecond
)

// Evictions counts what a log has lost to a lack of disk space since it was made.
type Evictions struct {
	Entries int64 `json:"entries"`
	Bytes   int64 `json:"bytes"`
	// Last is when it last did, in Unix milliseconds.
	Last int64 `json:"lastTimestamp"`
}

func (e Evictions) Plus(more Evictions) Evictions {
	return Evictions{Entries: e.Entries + more.Entries, Bytes: e.Bytes + more.Bytes, Last: max(e.Last, more.Last)}
}

func (tr *Trimmer) Evictions() Evictions { return tr.records.head.Load().Evictions }

// evictor answers the bookies that are low on disk, for all of a node's logs.
type evictor struct {
	service *Service
	// evicting lets one bookie's request run at a time.
	evicting sync.Mutex
	// lastSpaceNotice is when a bookie last said that space is coming back.
	lastSpaceNotice atomic.Pointer[time.Time]
}

func (e *evictor) Evictable(held func(ledger int64) bool) (ledgers []ledger.Evictable) {
	for _, l := range e.service.openLogs.All() {
		for _, s := range l.Trimmer.evictable(held) {
			ledgers = append(ledgers, ledger.Evictable{Written: s.Written, Bytes: s.Bytes})
		}
	}
	return ledgers
}

func (e *evictor) Evict(ctx context.Context, held func(ledger int64) bool, through int64) []int64 {
	e.lastSpaceNotice.Store(new(time.Now()))
	if through == 0 {
		return nil
	}
	e.evicting.Lock()
	defer e.evicting.Unlock()
	evicted, _ := tasks.Map(e.service.openLogs.All(), func(l *Log) (ledgers []int64, err error) {
		segments := slices.DeleteFunc(l.Trimmer.evictable(held), func(s Segment) bool { return s.Written > through })
		if len(segments) == 0 || ctx.Err() != nil {
			return nil, nil
		}
		err = l.evict(ctx, segments[len(segments)-1].Ledger) // the next round tries again
		first, _ := l.Bounds()
		for _, s := range segments {
			if err == nil && s.Start < first {
				ledgers = append(ledgers, s.Ledger)
			}
		}
		return ledgers, err
	})
	return slices.Concat(evicted...)
}

// freeingSpace reports whether an error is of a full disk, and space is coming back.
func (e *evictor) freeingSpace(err error) bool {
	noticed := e.lastSpaceNotice.Load()
	return errors.Is(err, volume.ErrFull) && noticed != nil && time.Since(*noticed) < spaceNoticeTTL
}
