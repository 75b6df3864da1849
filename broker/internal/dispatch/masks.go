package dispatch

import (
	"context"
	"fmt"
	"time"

	"github.com/geminga-mq/geminga/internal/wire"
)

// The mask of a partly acked batch is kept, saved, copied to other regions and sent with each redelivery.
// So one that is wider than narrowMask words is first cut down to its batch, which costs one read for each batch.
const (
	narrowMask = 16 // enough for a stock client's batch of 1,000
	fitTimeout = 5 * time.Second
)

// FitMask returns a mask without the words that lie beyond the messages of its entry.
func FitMask(ctx context.Context, log Log, index int64, mask []uint64) ([]uint64, error) {
	if len(mask) <= narrowMask {
		return mask, nil
	}
	ctx, cancel := context.WithTimeout(ctx, fitTimeout)
	defer cancel()
	entries, err := log.Read(ctx, index, 1, readBytes)
	if err != nil {
		return nil, fmt.Errorf("reading a batch that is partly acked: %w", err)
	}
	if len(entries) == 0 || entries[0].Index != index {
		return nil, fmt.Errorf("entry %d, which is partly acked, is no longer in the log", index)
	}
	return mask[:min(len(mask), max(1, (int(entries[0].Count)+63)/64))], nil
}

// fitMask may read the log, so s.mu is not held.
func (s *Subscription) fitMask(id *wire.ID) (err error) {
	if len(id.Remaining) <= narrowMask {
		return nil
	}
	s.mu.Lock()
	log := s.source()
	index, found := s.find(*id)
	s.mu.Unlock()
	if !found || s.cursor.NextUnacked(index) != index {
		return nil // nothing of it is kept
	}
	if kept := s.cursor.Remaining(index); kept != nil {
		id.Remaining = id.Remaining[:min(len(id.Remaining), len(kept))]
		return nil
	}
	id.Remaining, err = FitMask(context.Background(), log, index, id.Remaining)
	return err
}

// fitMasks leaves out the wide masks from the first whose entry cannot be read. Their messages stay unacked.
func (s *Subscription) fitMasks(ids []wire.ID) (fitted []wire.ID, err error) {
	fitted = ids[:0]
	for _, id := range ids {
		if len(id.Remaining) > narrowMask {
			if err == nil {
				err = s.fitMask(&id)
			}
			if err != nil {
				continue
			}
		}
		fitted = append(fitted, id)
	}
	return fitted, err
}
