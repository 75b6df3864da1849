package storage

import (
	"context"
	"math"
	"sync"

	"github.com/RoaringBitmap/roaring/v2/roaring64"

	"github.com/geminga-mq/geminga/storage/internal/acks"
)

// Companion keeps a durable cursor's acks as Numbers, for other regions. Its state is saved
// in the same writes as the cursor, so that no crash leaves one of them ahead of the other.
//
// Its lock comes after a cursor's saving and before the log's.
type Companion interface {
	sync.Locker
	// Stirred says that the cursor has acks to take, or has moved. It must not block, or call the log.
	Stirred()
	// Encode returns the whole state, or the changes since it was last called. The lock is held.
	Encode(whole bool) []byte
	// Seeking says that the cursor is being moved. The lock is held.
	Seeking(to Place)
}

// Place is a point of a log in terms that other regions understand.
type Place struct {
	// Through is the numbers that lie before it.
	Through Marks
	// Seen is those of them whose messages this region is known to have held.
	Seen Numbers
}

// accompanied is the part of a Cursor that serves a Companion. The cursor's mu guards it.
type accompanied struct {
	// companion changes only under the cursor's saving too.
	companion Companion
	// records are what a companion saved, until one takes them.
	records [][]byte
	// fresh is what has been acked here since the companion last asked, or nil.
	fresh *acks.Set
	// early has the acks that other regions sent ahead of their entries, and awaited the last of each origin's.
	early   Numbers
	awaited Marks
	// placed is what the cursor was put after, or made to drop. What else it has passed was acked.
	placed Marks
	// savedFloor is the floor as it was last written.
	savedFloor int64
}

// view is a log's numbering at one moment, for work that is not to hold up appends.
type view struct {
	numbering
	first, end int64
}

// view needs l.mu.
func (l *Log) view() view { return view{l.summary.numbering.frozen(), l.chain.first, l.chain.end} }

// PlaceOf describes the point before an index, or the nearest that the log has.
func (l *Log) PlaceOf(index int64) Place {
	l.mu.Lock()
	v := l.view()
	index = min(max(index, v.first), v.end)
	messages := acks.From(index)
	messages.Unack(l.summary.hidden)
	l.mu.Unlock()

	p := Place{Through: v.through(index), Seen: v.numbers(messages, v.first)}
	// Of what is trimmed, only the last number that came without its message is remembered.
	for origin, trimmed := range v.through(v.first) {
		p.Seen.Add(origin, v.line(origin).unseen+1, trimmed)
	}
	return p
}

// NewAccompaniedCursor adds a durable cursor at the log's first entry, in one write with its companion's state.
func (l *Log) NewAccompaniedCursor(ctx context.Context, name string, companion Companion) (*Cursor, error) {
	c := l.newCursor(name, true)
	c.companion = companion
	return l.addCursor(ctx, c, 0, false)
}

// SavedCompanion returns what the cursor's companion had saved when the log was opened: a whole state, and changes.
func (c *Cursor) SavedCompanion() [][]byte {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.records
}

// Rejoin gives the cursor of a log that has just been opened the companion that SavedCompanion describes.
func (c *Cursor) Rejoin(companion Companion) {
	c.saving.Lock()
	defer c.saving.Unlock()
	c.mu.Lock()
	defer c.mu.Unlock()
	c.companion, c.records = companion, nil
}

// Rearrange gives the cursor a companion, runs change under its lock, and saves both afresh.
func (c *Cursor) Rearrange(ctx context.Context, companion Companion, change func()) error {
	return c.log.run(context.WithoutCancel(ctx), func(ctx context.Context) error {
		c.saving.Lock()
		defer c.saving.Unlock()
		companion.Lock()
		c.mu.Lock()
		c.companion, c.records = companion, nil
		c.mu.Unlock()
		change()
		c.mu.Lock()
		c.unsaved = true // so that a Sync from now on waits
		c.mu.Unlock()
		companion.Unlock()
		return c.saveWhole(ctx, (*journal).park)
	})
}

// Dismiss takes the cursor's companion away, with what it has saved.
func (c *Cursor) Dismiss(ctx context.Context) error {
	return c.log.run(context.WithoutCancel(ctx), func(ctx context.Context) error {
		c.saving.Lock()
		defer c.saving.Unlock()
		c.mu.Lock()
		c.accompanied = accompanied{placed: c.placed}
		c.mu.Unlock()
		return c.saveWhole(ctx, (*journal).park)
	})
}

// Accompanied reports whether the cursor has a companion.
func (c *Cursor) Accompanied() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.companion != nil
}

// Touch has the cursor saved, because its companion has changed.
func (c *Cursor) Touch() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.changed()
}

// noting returns where to note an ack for the companion, or nil if there is none. c.mu is held.
func (c *Cursor) noting() *acks.Set {
	if c.companion != nil && c.fresh == nil {
		c.fresh = acks.From(0)
		c.companion.Stirred()
	}
	return c.fresh
}

// TakeAcks returns what consumers and operators have acked since it was last called. Entries that are
// local or no messages are not among them, and neither is what was dropped or came through Apply.
func (c *Cursor) TakeAcks() Numbers {
	c.mu.Lock()
	fresh := c.fresh
	c.fresh = nil
	c.mu.Unlock()
	if fresh == nil {
		return Numbers{}
	}
	return c.log.numbersOf(fresh)
}

// numbersOf translates the messages among some indexes, which it may change.
func (l *Log) numbersOf(indexes *acks.Set) Numbers {
	l.mu.Lock()
	v := l.view()
	indexes.Unack(l.summary.hidden)
	l.mu.Unlock()
	return v.numbers(indexes, v.first)
}

// Consumed returns the messages that the cursor is known to have passed by their being acked.
func (c *Cursor) Consumed() Numbers {
	c.mu.Lock()
	acked, placed := c.acks.Clone(), c.placed
	c.mu.Unlock()
	passed := c.log.PlaceOf(acked.Floor()).Seen.With(c.log.numbersOf(acked))
	for origin, mark := range placed {
		if set := passed.sets[origin]; set != nil {
			before := roaring64.New()
			before.AddRange(firstNumber, mark+1)
			set.Unack(before)
		}
	}
	return Numbers{}.With(passed)
}

// Passed returns, for each origin, the number up to which the cursor has nothing to deliver.
func (c *Cursor) Passed() Marks {
	c.log.mu.Lock()
	defer c.log.mu.Unlock()
	return c.log.summary.numbering.through(max(c.Floor(), c.log.chain.first))
}

// Apply acks what was acked in another region, and reports whether that was news to the cursor.
// Entries that have yet to arrive are acked as they do. Those acks are not saved: the companion has them.
func (c *Cursor) Apply(numbers Numbers) bool {
	c.log.mu.Lock()
	v := c.log.view()
	c.mu.Lock()
	first, marks := max(v.first, c.acks.Floor()), NumbersThrough(c.log.summary.marks)
	if c.early.AddAll(numbers.Beyond(marks)); !c.early.Empty() {
		c.early, c.awaited, c.log.expectsAcked = c.early.Beyond(marks), Marks{}, true
		for origin, set := range c.early.sets {
			c.awaited[origin] = uint64(set.Last())
		}
	}
	repeats := c.log.summary.repeats.from(first)
	c.mu.Unlock()
	c.log.mu.Unlock()

	indexes := v.indexes(numbers, first)
	repeats.passAcks(numbers, indexes)
	c.mu.Lock()
	defer c.mu.Unlock()
	news := indexes.Beyond(c.acks, 0)
	if news != nil {
		c.acks.Take(news)
		c.changed()
	}
	return news != nil
}

// arrived takes a new entry as acked if it is no message, or was acked in another region. That
// need not be saved: the log or the companion knows it. It reports whether acks still wait for entries.
func (c *Cursor) arrived(e *Entry) (expects bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if e.Kind == Repeat && repeatOf(e).passAck(c.early, c.acks) {
		c.changed()
	}
	if e.Kind != Message || c.early.Has(e.Origin, e.Sequence) {
		if c.acks.Ack(e.Index); c.companion != nil {
			c.companion.Stirred()
		}
	} else if remaining := c.early.Remaining(e.Origin, e.Sequence); remaining != nil {
		c.acks.AckPart(e.Index, remaining)
	}
	if e.Sequence >= c.awaited[e.Origin] {
		delete(c.early.sets, e.Origin)
	}
	return !c.early.Empty()
}

// Reopen makes the cursor's acks of numbered entries those given, even if they are fewer.
// Local entries stay as they are. It is for the change of a Rearrange.
func (c *Cursor) Reopen(acked Numbers) {
	c.log.mu.Lock()
	v := c.log.view()
	c.mu.Lock()
	c.early = Numbers{}
	c.mu.Unlock()
	c.log.mu.Unlock()
	// Entries that arrive from here on are not acked until Apply says so.
	var due Numbers
	for origin, trimmed := range v.through(v.first) {
		due.put(origin, acks.Of(acked.of(origin).Unacked(int64(trimmed)+1, int64(v.line(origin).mark)+1)))
	}
	indexes := v.indexes(due, v.first)

	c.log.mu.Lock()
	indexes.Unack(c.log.summary.hidden)
	c.mu.Lock()
	c.acks.Unack(indexes.Bitmap(c.log.chain.first))
	c.mu.Unlock()
	c.log.mu.Unlock()
	c.Apply(acked)
}

// Wants reports whether the cursor has any message to deliver that is not of the given origin.
func (c *Cursor) Wants(besides Origin) bool {
	c.log.mu.Lock()
	v := c.log.view()
	c.mu.Lock()
	acked := c.acks.Clone()
	c.mu.Unlock()
	c.log.mu.Unlock()
	acked.AckBelow(v.first)
	acked.Union(v.indexes(NumbersThrough(Marks{besides: math.MaxInt64 - 1}), acked.Floor()))
	return acked.Floor() < v.end
}
