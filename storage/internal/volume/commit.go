package volume

import (
	"errors"
	"fmt"
	"time"

	"github.com/geminga-mq/geminga/storage/internal/badgerfile"
)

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
	if err := s.prepare(g.highestLedger()); err != nil {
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
