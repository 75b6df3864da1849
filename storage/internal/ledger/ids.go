package ledger

import (
	"context"
	"crypto/rand"
	"errors"
	"sync/atomic"
	"time"

	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/stored"
	"github.com/geminga-mq/geminga/internal/version"
)

// The number in an id is a revision of the metadata store, which repeats once the region's folders have been put back
// from a copy. Clients would then drop new messages for their ids, and ack them with old ones. So an offset is added,
// which each node raises after its start until the numbers have caught up with the clock.
const (
	offsetKey   = "ledger-id-offset"
	sequenceKey = "sequence"

	// ClockTick is the time that a number stands for. A region that writes its metadata more often than that, on
	// average since a node last started, runs ahead of the clock. Its ids still grow, but may repeat those of a lost history.
	ClockTick = 2 * time.Millisecond
	// maxClockNumber leaves room for writes after a clock that is decades ahead.
	maxClockNumber = 3 << (53 - tagBits - 2)
)

var (
	clockStart   = time.Date(2026, time.January, 1, 0, 0, 0, 0, time.UTC)
	offsetFormat = stored.Format{Name: "ledger id offset", Version: 1}
)

type offset struct {
	Offset   int64 `json:"offset"`
	revision int64
}

// idSequence draws the numbers of ledger ids.
type idSequence struct {
	node *cluster.Node
	// known is the offset as it was last read, or nil.
	known    atomic.Pointer[offset]
	caughtUp atomic.Bool
	// least is a number that the next one is to reach.
	least atomic.Int64
}

func ClockNumber(t time.Time) int64 {
	return min(max(int64(t.Sub(clockStart)/ClockTick), 0), maxClockNumber)
}

func NumberOf(id int64) int64 { return id >> tagBits }

// FirstID returns the lowest id that has a number.
func FirstID(number int64) int64 { return number << tagBits }

// SkipTo has the ledgers that this node makes from now on take at least a number, in a region of version 2.
func (c *Client) SkipTo(number int64) {
	for least := c.ids.least.Load(); least < number && !c.ids.least.CompareAndSwap(least, number); {
		least = c.ids.least.Load()
	}
}

// next returns a number greater than any that has been drawn on any node of the region.
func (s *idSequence) next(ctx context.Context) (int64, error) {
	for {
		number, err := s.draw(ctx)
		if !errors.Is(err, cluster.ErrConflict) {
			return number, err
		}
		s.known.Store(nil)
	}
}

// draw returns cluster.ErrConflict if the offset has changed.
func (s *idSequence) draw(ctx context.Context) (int64, error) {
	o, err := s.offset(ctx)
	if err != nil {
		return 0, err
	}
	store, guards := s.node.Store(), []cluster.Guard{{Key: offsetKey, Revision: o.revision}}
	revision, err := store.Commit(ctx, cluster.Change{Guards: guards, Puts: []cluster.Record{{Key: sequenceKey, Value: []byte(rand.Text())}}})
	if err != nil {
		return 0, err
	}
	// A node of version 1 would draw lower numbers again.
	least := s.least.Load()
	if s.caughtUp.Load() && least <= revision+o.Offset || s.node.RegionVersion() < version.V2 {
		return revision + o.Offset, nil
	}
	due := max(ClockNumber(time.Now()), least)
	if due <= revision+o.Offset {
		s.caughtUp.Store(true)
		return revision + o.Offset, nil
	}
	raised := cluster.Record{Key: offsetKey, Value: offsetFormat.Marshal(offset{Offset: due - revision})}
	if _, err := store.Commit(ctx, cluster.Change{Guards: guards, Puts: []cluster.Record{raised}}); err != nil {
		return 0, err
	}
	s.caughtUp.Store(true)
	return 0, cluster.ErrConflict
}

func (s *idSequence) offset(ctx context.Context) (o *offset, err error) {
	if o := s.known.Load(); o != nil {
		return o, nil
	}
	o = &offset{}
	o.revision, err = s.node.Store().Read(ctx, offsetKey, offsetFormat, o)
	if err != nil {
		return nil, err
	}
	s.known.Store(o)
	return o, nil
}
