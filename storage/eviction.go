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
func (tr *Trimmer) Evictions() Evictions {
	tr.mu.Lock()
	defer tr.mu.Unlock()
	return tr.evictions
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
