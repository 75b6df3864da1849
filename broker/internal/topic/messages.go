package topic

import (
	"context"

	"github.com/geminga-mq/geminga/internal/wire"
	"github.com/geminga-mq/geminga/storage"
)

// What an admin can read of a topic without subscribing to it.

// MessageID names a message as the admin API does.
type MessageID struct {
	Ledger     int64 `json:"ledgerId"`
	Entry      int64 `json:"entryId"`
	Partition  int   `json:"partitionIndex"`
	BatchIndex int32 `json:"batchIndex"`
}

// Message is a stored entry: one message or a batch, as its producer sent it.
type Message struct {
	Position storage.Position
	Data     []byte
}

func (t *Topic) idOf(p storage.Position) MessageID {
	_, partition := t.name.Partition()
	p = t.ids.Of(p)
	return MessageID{Ledger: p.Ledger, Entry: p.Entry, Partition: partition, BatchIndex: -1}
}

// requirePersistent refuses, for a non-persistent topic, what only makes sense with stored messages.
func (t *Topic) requirePersistent(done string) error {
	if t.name.Persistent {
		return nil
	}
	return refuse(NotAllowed, "topic %s stores no messages, so it cannot be %s", t.name, done)
}

// LastMessageID returns the id of the last message, or -1:-1 if there is none.
func (t *Topic) LastMessageID(ctx context.Context) (MessageID, error) {
	id := t.idOf(Earliest)
	if err := t.requirePersistent("searched"); err != nil {
		return id, err
	}
	entry, err := t.lastEntry(ctx, t.log.WithTrimmedSurvivors())
	if entry == nil {
		return id, err
	}
	id = t.idOf(entry.Position)
	if metadata, err := wire.ScanMetadata(entry.Data); err == nil && metadata.Batched {
		id.BatchIndex = lastIndex(entry.Surviving, metadata.Count)
	}
	return id, nil
}

// MessageIDAt returns the id of the first message that was published at or after a time, in Unix milliseconds.
func (t *Topic) MessageIDAt(ctx context.Context, millis int64) (MessageID, error) {
	if err := t.requirePersistent("searched"); err != nil {
		return MessageID{}, err
	}
	index, err := t.search(ctx, millis)
	if err != nil {
		return MessageID{}, err
	}
	index, found := t.log.NthMessage(index, 1)
	if !found {
		return MessageID{}, refuse(NotFound, "topic %s has no message from that time on", t.name)
	}
	return t.idOf(t.log.PositionOf(index)), nil
}

// MessageAt returns the entry that has an id.
func (t *Topic) MessageAt(ctx context.Context, p storage.Position) (Message, error) {
	p, held := t.ids.Find(p)
	index, match := t.log.WithTrimmedSurvivors().IndexOf(p)
	return t.message(ctx, index, held && match == storage.Exact)
}

// Examine returns the nth entry from the start of the topic, or from its end if n is negative.
func (t *Topic) Examine(ctx context.Context, n int64) (Message, error) {
	from, end := t.log.Bounds()
	if n < 0 {
		from = end
	}
	index, found := t.log.NthMessage(from, n)
	return t.message(ctx, index, found)
}

// Peek returns the nth entry of a subscription's backlog, counting from 1. For one that a client
// could make, it is what that would have if it began at the earliest.
func (t *Topic) Peek(ctx context.Context, subscription string, n int64) (Message, error) {
	sub, err := t.subscriptionNamed(subscription)
	if CodeOf(err) == NotFound && !t.rules.Load().noAutoSubscriptions {
		return t.Examine(ctx, n)
	}
	if err != nil {
		return Message{}, err
	}
	index, found := t.nthUnacked(sub.cursor, n)
	return t.message(ctx, index, found)
}

// LocateUnacked is Peek without the message's data. It reads no entry.
func (t *Topic) LocateUnacked(subscription string, n int64) (Message, error) {
	sub, err := t.subscriptionNamed(subscription)
	if err != nil {
		return Message{}, err
	}
	index, found := t.nthUnacked(sub.cursor, n)
	if !found {
		return Message{}, refuse(NotFound, "topic %s has no such message", t.name)
	}
	return Message{Position: t.log.WithTrimmedSurvivors().PositionOf(index)}, nil
}

func (t *Topic) message(ctx context.Context, index int64, found bool) (Message, error) {
	if err := t.requirePersistent("searched"); err != nil {
		return Message{}, err
	}
	if found {
		entry, err := t.entryIn(ctx, t.log.WithTrimmedSurvivors(), index)
		if err != nil {
			return Message{}, err
		}
		if entry != nil && entry.Kind == storage.Message {
			return Message{Position: t.ids.Of(entry.Position), Data: entry.Data}, nil
		}
	}
	return Message{}, refuse(NotFound, "topic %s has no such message", t.name)
}

func (t *Topic) subscriptionNamed(name string) (*subscription, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	switch sub := t.subs[name]; {
	case t.closed:
		return nil, errUnloading(t.name)
	case sub == nil:
		return nil, refuse(NotFound, "topic %s has no subscription %q", t.name, name)
	default:
		return sub, nil
	}
}
