package storage

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/storage/internal/ledger"
	"github.com/geminga-mq/geminga/storage/internal/volume"
)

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

	evictionsAtOnce = 16
)

// Evictions counts what a log has lost to a lack of disk space since it was made.
type Evictions struct {
	Entries int64 `json:"entries"`
	Bytes   int64 `json:"bytes"`
	// Last is when it last did, in Unix milliseconds.
	Last int64 `json:"lastTimestamp"`
}

// Plus adds two counts.
func (e Evictions) Plus(more Evictions) Evictions {
	return Evictions{Entries: e.Entries + more.Entries, Bytes: e.Bytes + more.Bytes, Last: max(e.Last, more.Last)}
}

// Evictions returns what the log has lost to a lack of disk space.
func (l *Log) Evictions() Evictions {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.evictions
}

// AwaitsSubscription reports whether, at a time, the log would still keep entries for a first subscription.
func (l *Log) AwaitsSubscription(now time.Time) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.unsubscribed() && slices.ContainsFunc(l.chain.segments, func(s *segment) bool { return s.Entries > 0 && l.awaitsSubscription(s, now) })
}

// unsubscribed reports whether the log has neither a subscription nor a retention policy. l.mu is held.
func (l *Log) unsubscribed() bool { return l.retention.Unset && !l.subscribed() }

// awaitsSubscription reports whether an unsubscribed log keeps a segment while there is room. l.mu is held.
func (l *Log) awaitsSubscription(s *segment, now time.Time) bool {
	return s.end() > l.truncated && now.Sub(time.UnixMilli(s.Written)) < l.service.timing.unsubscribedRetention
}

// evictable returns those of the log's evictable segments that a bookie holds, oldest first.
func (l *Log) evictable(held func(ledger int64) bool) (segments []segment) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.err != nil || l.nonPersistent || !l.peersSet {
		return nil
	}
	needed := l.needed()
	if !l.unsubscribed() {
		needed = min(needed, l.unneeded)
	}
	for _, s := range l.chain.segments {
		if s.end() > needed || !l.peersHave(s) {
			break
		}
		// A trickle of writes would otherwise start a ledger in every round.
		if open := l.open; open != nil && open.segment == s && s.Bytes < minEarlyCloseBytes && time.Since(open.opened) < l.service.timing.trimDelay {
			break
		}
		if held(s.Ledger) {
			segments = append(segments, *s)
		}
	}
	return segments
}

// evict deletes the closed ledgers up to the given one, unless something has claimed them meanwhile.
func (l *Log) evict(ctx context.Context, through int64) error {
	return l.runTask(ctx, func(ctx context.Context) error {
		l.mu.Lock()
		l.evictThrough = through
		// An open one goes in a later round. Waiting for it could mean waiting for the room that this is to make.
		if l.open != nil && l.open.segment.Ledger <= through {
			l.open.full = true
		}
		l.advanceAndUnlock()
		l.runHousekeeping(ctx)
		l.mu.Lock()
		defer l.mu.Unlock()
		l.evictThrough = 0
		return nil
	})
}

// evictor answers the bookies that are low on disk, for all of a node's logs.
type evictor struct {
	service *Service
	// evicting lets one bookie's request run at a time.
	evicting sync.Mutex
	// lastSpaceNotice is when a bookie last said that space is coming back.
	lastSpaceNotice atomic.Pointer[time.Time]
}

func (e *evictor) Evictable(held func(ledger int64) bool) (ledgers []ledger.Evictable) {
	for _, l := range e.service.openLogs() {
		for _, s := range l.evictable(held) {
			ledgers = append(ledgers, ledger.Evictable{Written: s.Written, Bytes: s.Bytes})
		}
	}
	return ledgers
}

func (e *evictor) Evict(ctx context.Context, held func(ledger int64) bool, through int64) (ledgers []int64) {
	e.lastSpaceNotice.Store(new(time.Now()))
	if through == 0 {
		return nil
	}
	e.evicting.Lock()
	defer e.evicting.Unlock()
	var mu sync.Mutex
	tasks.Each(e.service.openLogs(), evictionsAtOnce, func(l *Log) {
		segments := l.evictable(held)
		segments = slices.DeleteFunc(segments, func(s segment) bool { return s.Written > through })
		if len(segments) == 0 || ctx.Err() != nil || l.evict(ctx, segments[len(segments)-1].Ledger) != nil {
			return
		}
		first, _ := l.Bounds()
		mu.Lock()
		defer mu.Unlock()
		for _, s := range segments {
			if s.Start < first {
				ledgers = append(ledgers, s.Ledger)
			}
		}
	})
	return ledgers
}

// freeingSpace reports whether an error is of a full disk, and space is coming back.
func (e *evictor) freeingSpace(err error) bool {
	noticed := e.lastSpaceNotice.Load()
	return errors.Is(err, volume.ErrFull) && noticed != nil && time.Since(*noticed) < spaceNoticeTTL
}

// awaitDiskSpace holds the log's appends back while too many disks are full, but about to have space again.
// A producer can outrun eviction, and is then to be slowed rather than refused.
func (l *Log) awaitDiskSpace(ctx context.Context) {
	for began := time.Now(); time.Since(began) < spaceWaitTimeout; {
		err := l.service.bookieWatcher.Writable(l.placement())
		expected := errors.Is(err, volume.ErrFull) && time.Since(began) < spaceNoticeTTL || l.service.evictor.freeingSpace(err)
		l.mu.Lock()
		closing := l.err != nil
		l.mu.Unlock()
		if !expected || closing || !tasks.Sleep(ctx, spacePollInterval) {
			return
		}
	}
}
