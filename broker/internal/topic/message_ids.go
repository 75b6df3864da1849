package topic

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/geminga-mq/geminga/broker/internal/compaction"
	"github.com/geminga-mq/geminga/broker/internal/dispatch"
	"github.com/geminga-mq/geminga/broker/internal/messageid"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/wire"
	"github.com/geminga-mq/geminga/storage"
)

// Where the ids that clients see meet the positions that subscriptions use.

// AttachHistory is what is known of where a consumer has been.
type AttachHistory uint8

const (
	// MayHaveMoved is for a client that does not show whether it is reconnecting. Most do not.
	MayHaveMoved AttachHistory = iota
	// FirstAttach has never been attached.
	FirstAttach
	// Reconnected has been attached, here or elsewhere.
	Reconnected
)

// epochFor returns the epoch that keeps a consumer's message ids from going down. A reader that names its start needs
// none, since that id gives it.
func (t *Topic) epochFor(ctx context.Context, o *SubscribeOptions) int64 {
	if o.History == FirstAttach || !o.Durable && (o.History != Reconnected || o.NamesStart) {
		return 0
	}
	return t.ids.EpochNeeded(ctx, o.Subscription, o.Durable)
}

// attachIDs gives a consumer that has just joined its ids. subscriptionLock is held.
func (c *Consumer) attachIDs(ctx context.Context, o *SubscribeOptions) (err error) {
	c.key, o.IDs.Compacted = o.IDs.Key, o.Compacted
	c.IDs, err = c.sub.ids.Attach(ctx, o.IDs)
	if err != nil {
		return refuse(Unavailable, "subscribing to %s: %v", c.topic.name, err)
	}
	return nil
}

// findIDs is a messageid.Find.
func (r *Registry) findIDs(ctx context.Context, topic string) (*messageid.Topic, string, error) {
	name, err := names.ParseTopic(topic)
	if err != nil {
		return nil, "", err
	}
	if exists, err := r.storage.HasLog(ctx, name.LogName()); !exists {
		return nil, "", err
	}
	owner, local, err := r.Locate(ctx, name)
	if err != nil || !local {
		return nil, owner.Name, err
	}
	handle, err := r.loadOwned(ctx, name, false)
	if err != nil {
		return nil, "", err
	}
	return handle.topic.Load().ids, "", nil
}

// startIn resolves a start position to an index of the log.
func (t *Topic) startIn(ctx context.Context, log readable, place StartPosition) (messageid.Start, error) {
	if !place.Time.IsZero() {
		index, err := t.searchIn(ctx, log, place.Time.UnixMilli())
		return messageid.Start{Index: index}, err
	}
	start, err := t.ids.Resolve(ctx, log, place.Position)
	if _, compacted := log.(*compaction.View); compacted {
		start = t.ids.ForTable(start)
	}
	switch {
	case errors.Is(err, messageid.ErrInvalid):
		err = refuse(Invalid, "%v", err)
	case errors.Is(err, messageid.ErrForeign):
		err = refuse(NotAllowed, "%v", err)
	case err != nil:
		err = refuse(Unavailable, "reading %s: %v", t.name, err)
	}
	return start, err
}

// positionsOf replaces the ids that a consumer names with positions, and leaves out those that have none.
func (c *Consumer) positionsOf(ids []wire.ID, cumulative bool) (positions []wire.ID, failure error) {
	positions = ids[:0]
	for _, id := range ids {
		p, held, err := c.IDs.Acked(id, cumulative)
		if held {
			positions = append(positions, wire.ID{Ledger: p.Ledger, Entry: p.Entry, Remaining: id.Remaining})
		} else if err != nil && failure == nil {
			failure = fmt.Errorf("%w: %w", dispatch.ErrAckIgnored, err)
		}
	}
	return positions, failure
}

// Ack acknowledges messages by the ids that clients see. It overwrites them.
func (c *Consumer) Ack(ids []wire.ID) error {
	positions, err := c.positionsOf(ids, false)
	return cmp.Or(c.Consumer.Ack(positions), err)
}

// AckThrough acknowledges everything up to an id that clients see.
func (c *Consumer) AckThrough(id wire.ID) error {
	positions, err := c.positionsOf([]wire.ID{id}, true)
	if len(positions) == 0 {
		return err
	}
	return c.Consumer.AckThrough(positions[0])
}

// Redeliver has messages sent again by the ids that clients see, or with none all that the consumer holds.
func (c *Consumer) Redeliver(ids []wire.ID, epoch uint64) {
	for i, id := range ids {
		// One that is left as it is names nothing that the consumer holds.
		if p, held := c.topic.ids.Find(storage.Position{Ledger: id.Ledger, Entry: id.Entry}); held {
			ids[i] = wire.ID{Ledger: p.Ledger, Entry: p.Entry}
		}
	}
	c.Consumer.Redeliver(ids, epoch)
}

// unseenLog is a log whose last message is one that a consumer did not have in another region, if there is any such.
type unseenLog struct {
	readable
	log *storage.Log
	ids *messageid.View
}

func (u unseenLog) LastMessage() (index int64, ok bool) {
	index, ok = u.readable.LastMessage()
	for earlier, found := index, ok; found; earlier, found = u.log.NthMessage(earlier, -1) {
		if u.ids.SeenElsewhere(earlier) {
			continue
		}
		if kept, _ := u.IndexOf(u.PositionOf(earlier)); kept == earlier {
			return earlier, true
		}
	}
	return index, ok
}
