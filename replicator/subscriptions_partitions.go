package replicator

import (
	"context"
	"errors"

	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/replicator/internal/progress"
)

// One region may add partitions to a topic while another, which has not heard of that, makes or ends a replicated
// subscription. So the state on the first partition says how many partitions it covers. Each region that knows of
// more gives them the subscription, or its end, and then raises that number.

// SetPartitions tells the first partition of a topic how many there are.
func (subs *Subscriptions) SetPartitions(count int) {
	if subs.partitions.Swap(int64(count)) != int64(count) && subs.Count() > 0 {
		subs.wakeUp()
	}
}

// extendToNewPartitions starts giving added partitions the subscriptions that they lack, if they lack any.
func (subs *Subscriptions) extendToNewPartitions(replicated []*replicatedSubscription) {
	count := int(subs.partitions.Load())
	if count == 0 {
		return
	}
	var behind []*replicatedSubscription
	for _, sub := range replicated {
		sub.Lock()
		if covered := sub.progress.State().Partitions; covered == 0 && sub.progress.Live() {
			sub.setPartitions(count) // version 1 does not keep the number
		} else if covered > 0 && covered < count {
			behind = append(behind, sub)
		}
		sub.Unlock()
	}
	if len(behind) == 0 || !subs.extending.CompareAndSwap(false, true) {
		return
	}
	subs.tasks.Go(func(ctx context.Context) {
		var err error
		for _, sub := range behind {
			err = errors.Join(err, subs.extend(ctx, sub, count))
		}
		if err != nil && tasks.Sleep(ctx, endRetryDelay) {
			subs.topic.service.logger.Warn("added partitions have yet to get a replicated subscription", "topic", subs.topic.name, "error", err)
		}
		subs.extending.Store(false)
		subs.wakeUp()
	})
}

func (subs *Subscriptions) extend(ctx context.Context, sub *replicatedSubscription, count int) error {
	sub.Lock()
	state := sub.progress.State()
	epoch, covered, inherited := state.Epoch, state.Partitions, sub.withAttributes(state.ForAddedPartition()).Append(nil)
	sub.Unlock()
	for partition := max(covered, 1); partition < count; partition++ {
		if err := subs.currentHost().ExtendToPartition(ctx, partition, sub.name, inherited); err != nil {
			return err
		}
	}
	sub.Lock()
	defer sub.Unlock()
	if state := sub.progress.State(); state.Epoch == epoch && state.Partitions == covered {
		sub.setPartitions(count)
	}
	return nil
}

// setPartitions has the number of partitions saved. sub is locked.
func (sub *replicatedSubscription) setPartitions(partitions int) {
	sub.progress.SetPartitions(partitions)
	if sub.progress.Ended() {
		sub.tombstone = nil
	}
	sub.syncWithCursor()
}

// Inherit takes the state that the first partition has passed to Host.ExtendToPartition. It is durable on return.
func (subs *Subscriptions) Inherit(ctx context.Context, name string, state []byte) error {
	theirs, err := progress.Decode(state)
	if err != nil {
		return err
	}
	defer subs.wakeUp()
	return subs.withSubscriptionLock(ctx, func(ctx context.Context, host Host) error {
		sub := subs.lookupOrNew(name)
		sub.Lock()
		sub.takeAcks()
		known := sub.progress.OnlyAcks(theirs)
		sub.Unlock()
		if known {
			return nil
		}
		_, _, err := subs.applyEpochChange(ctx, host, &ackFrame{subscription: name}, theirs)
		return err
	})
}
