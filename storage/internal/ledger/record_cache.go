package ledger

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/geminga-mq/geminga/internal/tasks"
)

const followTimeout = 2 * time.Second

// recordCache follows the record of every ledger, without its metadata. It may lag, so nothing unsafe rests on it.
type recordCache struct {
	mu   sync.Mutex
	byID map[int64]Ledger
	// changed has those that the repairer has yet to look at. It is nil if there is no repairer.
	changed map[int64]bool
	// revision is that of the latest change that it has.
	revision int64
}

func (r *recordCache) apply(l Ledger, deleted bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.revision = max(r.revision, l.Revision)
	if deleted {
		delete(r.byID, l.ID)
		delete(r.changed, l.ID)
		return
	}
	r.byID[l.ID] = l
	if r.changed != nil {
		r.changed[l.ID] = true
	}
}

func (r *recordCache) get(id int64) (l Ledger, known bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	l, known = r.byID[id]
	return l, known
}

func (r *recordCache) len() int {
	r.mu.Lock()
	defer r.mu.Unlock()
	return len(r.byID)
}

// all is an iterator. It holds the lock, so a loop over it must be quick and must not use the cache.
func (r *recordCache) all(yield func(Ledger) bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	maps.Values(r.byID)(yield)
}

func (r *recordCache) count(counts func(Ledger) bool) (count int) {
	for l := range r.all {
		if counts(l) {
			count++
		}
	}
	return count
}

// takeChanged returns every ledger if asked to. Otherwise it returns those that have changed since the last call, and
// if there are any, those to retry too.
func (r *recordCache) takeChanged(every bool, retry map[int64]bool) (ledgers []Ledger) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if every {
		ledgers = slices.AppendSeq(make([]Ledger, 0, len(r.byID)), maps.Values(r.byID))
	} else if len(r.changed) > 0 {
		maps.Copy(r.changed, retry)
		for id := range r.changed {
			if l, ok := r.byID[id]; ok {
				ledgers = append(ledgers, l)
			}
		}
	}
	r.changed = map[int64]bool{}
	return ledgers
}

func (r *recordCache) awaitRevision(ctx context.Context, revision int64) error {
	ctx, cancel := context.WithTimeout(ctx, followTimeout)
	defer cancel()
	for {
		r.mu.Lock()
		reached := r.revision >= revision
		r.mu.Unlock()
		if reached {
			return nil
		}
		if !tasks.Sleep(ctx, followTimeout/100) {
			return errors.New("its view of the ledgers is behind")
		}
	}
}
