package volume

import (
	"fmt"
	"math"
	"sync"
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
	for i := range requests {
		r := &requests[i]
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
