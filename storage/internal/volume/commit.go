package volume

import (
	"errors"
	"fmt"
	"math"
	"sync"
	"time"

	"github.com/geminga-mq/geminga/storage/internal/badgerfile"
)

const (
	defaultQueueSize = 256 << 20
	// requestOverhead makes tiny batches count against the bound too.
	requestOverhead = 256
)

// request is a batch or a barrier on its way through the committer.
type request struct {
	batch   Batch
	barrier bool
	size    int64 // counted against the queue's bound; an upper estimate of its size on disk
	done    func(error)
	err     error
}

// requestQueue passes requests to one goroutine, which takes all that have gathered at once.
type requestQueue struct {
	mu       sync.Mutex
	arrived  sync.Cond
	requests *[]request // nil when there are none
	closed   bool
	spare    sync.Pool // so that what a burst grew is reused, but not kept when idle
}

func newRequestQueue() *requestQueue {
	q := &requestQueue{}
	q.spare.New = func() any { return new([]request) }
	q.arrived.L = &q.mu
	return q
}

// put reports false if the queue is closed.
func (q *requestQueue) put(requests ...request) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.closed {
		return false
	}
	if q.requests == nil {
		q.requests = q.spare.Get().(*[]request)
	}
	*q.requests = append(*q.requests, requests...)
	q.arrived.Signal()
	return true
}

func (q *requestQueue) close() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.closed = true
	q.arrived.Signal()
}

// serve hands requests to handle until the queue is closed and empty.
func (q *requestQueue) serve(handle func([]request)) {
	for {
		q.mu.Lock()
		for q.requests == nil && !q.closed {
			q.arrived.Wait()
		}
		taken := q.requests
		q.requests = nil
		q.mu.Unlock()
		if taken == nil {
			return
		}
		handle(*taken)
		clear(*taken)
		*taken = (*taken)[:0]
		q.spare.Put(taken)
	}
}

// Append stores a batch and calls done once it is durable or has failed. It never blocks.
//
// done never runs inside Append or under a lock of the store. It may call any method but Close,
// and delays other completions while it runs. Accepted batches complete in order; one refused
// with ErrBusy may overtake them. A batch that failed may have been stored in part.
func (s *Store) Append(b Batch, done func(error)) {
	size, err := b.check()
	if err != nil {
		s.refuse(done, err)
		return
	}
	// The largest batch fits alone.
	if queued := s.queued.Add(size); queued > s.queueSize && queued > size {
		s.queued.Add(-size)
		s.refuse(done, fmt.Errorf("%w: the bound is %d MiB", ErrBusy, s.queueSize>>20))
		return
	}
	if !s.pending.put(request{batch: b, size: size, done: done}) {
		s.queued.Add(-size)
		s.refuse(done, ErrClosed)
	}
}

// Barrier calls done once every batch appended before it has completed. The error is nil unless
// the store has failed or is closed.
func (s *Store) Barrier(done func(error)) {
	if !s.pending.put(request{barrier: true, done: done}) {
		s.refuse(done, ErrClosed)
	}
}

func (s *Store) refuse(done func(error), err error) {
	if !s.finished.put(request{done: done, err: err}) {
		go done(err)
	}
}

func (s *Store) complete(requests []request) {
	for _, r := range requests {
		s.queued.Add(-r.size)
		r.done(r.err)
	}
}

func (b *Batch) check() (size int64, err error) {
	if b.Ledger < 0 || b.First < 0 || b.First > math.MaxInt64-maxPackEntries-int64(len(b.Entries)) {
		return 0, fmt.Errorf("ledger %d, entry %d: id is out of range", b.Ledger, b.First)
	}
	size = requestOverhead
	for _, entry := range b.Entries {
		if len(entry) > maxEntrySize {
			return 0, fmt.Errorf("an entry of %d bytes is over the limit of %d", len(entry), maxEntrySize)
		}
		size += lengthSize + int64(len(entry))
	}
	return size, nil
}

// maxSealing bounds the full volumes that wait to be sealed; beyond it the committer waits.
const maxSealing = 2

// commitAll is the committer's turn: it writes all that gathered during the last one, in as few
// commits as their size allows, and passes each request on as soon as its last entry is durable.
func (s *Store) commitAll(requests []request) {
	s.writeMu.Lock()
	defer s.writeMu.Unlock()

	passed := 0
	// flush commits the group, which holds what is unwritten of requests[passed:upTo].
	flush := func(upTo int) error {
		err := s.writeGroup()
		for i := passed; i < upTo; i++ {
			if r := &requests[i]; r.barrier {
				r.err = s.failure()
			} else if r.err == nil {
				r.err = err
			}
		}
		s.finished.put(requests[passed:upTo]...)
		passed = upTo
		return err
	}

	left := s.spaceLeft()
	for i := range requests {
		r := &requests[i]
		if r.barrier {
			continue
		}
		r.err = s.failure()
		if r.err == nil {
			r.err = s.space.admit(left-r.size, r.batch.Urgent)
		}
		for rest := r.batch; r.err == nil; {
			var whole bool
			rest, whole = s.group.add(rest)
			if whole {
				left -= r.size
				break
			}
			r.err = flush(i)
			if r.err == nil {
				left = s.spaceLeft()
			}
		}
	}
	_ = flush(len(requests)) // the requests carry the error
}

// spaceLeft is the free space less what sealing the active volume will take.
func (s *Store) spaceLeft() int64 {
	left := s.space.measure()
	if s.active != nil {
		left -= s.active.indexBytes
	}
	return left
}

func (s *Store) writeGroup() error {
	g := &s.group
	if len(g.packs) == 0 {
		return nil
	}
	defer g.reset()
	if err := s.failure(); err != nil {
		return err
	}
	start := time.Now()
	// Nothing of the group is written yet, so the next one may try again.
	if err := s.prepare(g.highest); err != nil {
		s.logger.Error("cannot prepare a volume for writing", "error", err)
		return fmt.Errorf("%w: %w", ErrFailed, err)
	}
	w := s.active
	if err := w.commit(g); errors.Is(err, ErrFull) {
		return err
	} else if err != nil {
		return s.fail(err)
	}

	s.mu.Lock()
	for i := range g.packs {
		if ext, made := w.volume.recordPack(g.packs[i].packKey, int64(g.packs[i].size)); made {
			s.ledgers[ext.ledger] = append(s.ledgers[ext.ledger], ext)
		}
	}
	s.mu.Unlock()
	s.lastWrite = time.Now()
	s.metrics.commitSeconds.Observe(s.lastWrite.Sub(start).Seconds())
	s.metrics.writtenBytes.Add(float64(g.bytes))

	if w.bytes >= s.volumeSize || w.indexBytes >= badgerfile.MaxIndexBytes {
		s.active = nil
		s.sealSlots <- struct{}{}
		s.sealers.Go(func() {
			defer func() { <-s.sealSlots }()
			if err := s.seal(w.volume); err != nil {
				w.volume.logger.Warn("cannot seal the volume yet", "error", err)
			}
		})
	}
	return nil
}

// prepare sees that there is an active volume, listed as holding ledgers up to highest. A volume is
// made only when it is needed, because an open one costs memory and looks large.
func (s *Store) prepare(highest int64) error {
	if s.active == nil {
		w, err := s.newWriter()
		if err != nil {
			return err
		}
		s.active, s.lastWrite = w, time.Now()
		s.mu.Lock()
		s.attach(w.volume)
		s.mu.Unlock()
	}
	if w := s.active; highest > w.ceiling {
		if err := s.inventory.list(w.volume.id, ceilingAbove(highest)); err != nil {
			return err
		}
		w.ceiling = ceilingAbove(highest)
	}
	return nil
}

// fail ends all writing. After a failed sync the kernel may call the lost pages clean, so no later
// sync proves anything.
func (s *Store) fail(cause error) error {
	err := fmt.Errorf("%w: %w", ErrFailed, cause)
	if s.failed.CompareAndSwap(nil, &err) {
		s.logger.Error("storage has failed and takes no more writes until it is restarted", "error", cause)
	}
	return s.failure()
}

func (s *Store) failure() error {
	if err := s.failed.Load(); err != nil {
		return *err
	}
	return nil
}
