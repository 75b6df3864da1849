package topic

import (
	"context"
	"time"

	"github.com/geminga-mq/geminga/internal/wire"
)

// checkDelay refuses a message that is delayed for longer than the policy allows.
func checkDelay(r *rules, metadata *wire.Metadata) error {
	if r.maxDelay == 0 || metadata.DeliverAt <= 0 {
		return nil
	}
	// Both times are by the producer's clock, so it does not matter if that is wrong.
	if limit := r.maxDelay.Milliseconds(); metadata.DeliverAt-max(metadata.PublishTime, 0) > limit {
		return refuse(Exceeded, "Exceeds max allowed delivery delay of %d milliseconds", limit) // programs compare Pulsar's words
	}
	return nil
}

// expireFromDue applies a time to live that starts when a message is due. A
// delayed message may outlive many after it, so the backlog does not lose a prefix.
func (t *Topic) expireFromDue(ctx context.Context, r *rules, now time.Time) error {
	cutoff, owed := now.Add(-r.ttl).UnixMilli(), t.replicationFloor(r)
	low := owed
	for _, sub := range *t.subsSnapshot.Load() {
		if sub.cursor.Durable() {
			low = min(low, sub.ExpiryScanEnd())
		}
	}
	expire := func(below int64) error {
		if err := t.lockSubscriptions(ctx); err != nil {
			return err
		}
		defer t.unlockSubscriptions()
		for _, sub := range *t.subsSnapshot.Load() {
			if sub.cursor.Durable() {
				sub.ExpireFromDue(below, cutoff)
			}
		}
		// A peer can only be spared a prefix. What it is sent too late expires there.
		if owed < below {
			t.replica.SkipReplicationBelow(t.log.FirstDueAfter(owed, below, cutoff-1), t.rules.Load().remoteAcks)
		}
		return nil
	}
	// What was spared before grows old whether or not anything else has.
	if err := expire(0); err != nil {
		return err
	}
	return t.findOlder(ctx, &t.oldestUnexpired, low, cutoff, expire)
}
