package volume

import (
	"errors"
	"fmt"
	"math"
	"runtime"
	"slices"
	"sync"
	"time"

	"github.com/geminga-mq/geminga/storage/internal/badgerfile"
)

const (
	defaultQueueSize = 256 << 20
	// requestOverhead makes tiny batches count against the bound too.
	requestOverhead = 256
	// maxSpareRequests is the room that an idle store keeps of what a burst has grown.
	maxSpareRequests = 2 * maxCommitPacks
)

// request is a batch or a barrier on its way through the committer.
type request struct {
	batch   Batch // what is not written yet
	barrier bool
	begun   bool  // an earlier commit has admitted it, and may have written its start
	size    int64 // counted against the queue's bound; an upper estimate of its size on disk
	done    func(error)
	err     error
}

// requestQueue passes requests to the committer.
type requestQueue struct {
	mu       sync.Mutex
	arrived  sync.Cond
	requests []request
	closed   bool
}

func newRequestQueue() *requestQueue {
	q := &requestQueue{}
	q.arrived.L = &q.mu
	return q
}

// put reports false if the queue is closed.
func (q *requestQueue) put(r request) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	if !q.closed {
		q.requests = append(q.requests, r)
		q.arrived.Signal()
	}
	return !q.closed
}

func (q *requestQueue) close() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.closed = true
	q.arrived.Signal()
}

// take appends all that is queued to a backlog. It waits until there is something, or the queue is closed.
func (q *requestQueue) take(backlog []request) []request {
	q.mu.Lock()
	defer q.mu.Unlock()
	for len(backlog)+len(q.requests) == 0 && !q.closed {
		if cap(backlog)+cap(q.requests) > maxSpareRequests {
			backlog, q.requests = nil, nil
		}
		q.arrived.Wait()
	}
	backlog = append(backlog, q.requests...)
	q.requests = slices.Delete(q.requests, 0, len(q.requests))
	return backlog
}

// Append stores a batch and calls done once it is durable or has failed. It never blocks.
//
// done never runs inside Append or under a lock of the store. It holds up the next commit, which
// so takes what done appends. It must not block, as Read and Close may. Accepted batches complete in order; one refused
// with ErrBusy may overtake them. A batch that failed may have been stored in part.
func (s *Store) Append(b Batch, done func(error)) {
	size, err := b.check()
	if err != nil {
		go done(err)
		return
	}
	// The largest batch fits alone.
	if queued := s.queued.Add(size); queued > s.queueSize && queued > size {
		s.queued.Add(-size)
		go done(fmt.Errorf("%w: the bound is %d MiB", ErrBusy, s.queueSize>>20))
		return
	}
	if !s.pending.put(request{batch: b, size: size, done: done}) {
		s.queued.Add(-size)
		go done(ErrClosed)
	}
}

// Barrier calls done once every batch appended before it has completed. The error is nil unless
// the store has failed or is closed.
func (s *Store) Barrier(done func(error)) {
	if !s.pending.put(request{barrier: true, done: done}) {
		go done(ErrClosed)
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

// commitLoop is the committer. It ends once the queue is closed and all that it had is complete.
func (s *Store) commitLoop() {
	for backlog := s.pending.take(nil); len(backlog) > 0; backlog = s.pending.take(backlog) {
		finished := s.commitFirst(backlog)
		for i := range finished {
			r := &backlog[i]
			s.queued.Add(-r.size)
			r.done(r.err)
		}
		backlog = slices.Delete(backlog, 0, finished)
		if finished > 1 {
			// Most of a commit's cost is fixed. On a busy node, whoever is ready to run may have more for the next one.
			runtime.Gosched()
		}
	}
}

// commitFirst writes as much of a backlog as one commit takes. It returns how many of the requests have their outcome.
func (s *Store) commitFirst(backlog []request) (finished int) {
	s.writeMu.Lock()
	defer s.writeMu.Unlock()

	for left := s.spaceLeft(); finished < len(backlog); finished++ {
		r := &backlog[finished]
		if r.barrier {
			continue
		}
		r.err = s.failure()
		if r.err == nil && !r.begun {
			r.err = s.space.admit(left-r.size, r.batch.Urgent)
		}
		if r.err != nil {
			continue
		}
		rest, whole := s.group.add(r.batch)
		if !whole {
			r.batch, r.begun = rest, true
			break
		}
		left -= r.size
	}
	s.group.following = sizeOfNextCommit(backlog[finished:])
	err := s.writeGroup()
	if err != nil && finished < len(backlog) {
		finished++ // its start may have been in the group
	}
	for i := range finished {
		if r := &backlog[i]; r.barrier {
			r.err = s.failure()
		} else if r.err == nil {
			r.err = err
		}
	}
	return finished
}

// sizeOfNextCommit is a low estimate.
func sizeOfNextCommit(backlog []request) (size int64) {
	for i := range backlog {
		for _, entry := range backlog[i].batch.Entries {
			if size+int64(len(entry)) > maxCommitBytes {
				return size
			}
			size += int64(len(entry))
		}
	}
	return size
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
	w.valueLog.Unread = s.reading.idle(start)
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
