package replicator

import (
	"context"
	"errors"
	"sync/atomic"

	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/replicator/internal/progress"
)

// One region may add partitions to a topic while another, which has not heard of that, makes or ends a replicated
// subscription. So the state on the first partition says how many partitions it covers. Each region that knows of
// more gives them the subscription, or its end, and then raises that number.

// partitionGrowth is the part of a first partition's Subscriptions that looks after the added ones.
type partitionGrowth struct {
	// partitions is how many the topic has, or zero unless this is its first.
	partitions atomic.Int64
	extending  atomic.Bool
}

// SetPartitions tells the first partition of a topic how many there are.
func (a *Subscriptions) SetPartitions(count int) {
	if a.partitions.Swap(int64(count)) != int64(count) && a.Count() > 0 {
		a.wakeUp()
	}
}

// extendToNewPartitions starts giving added partitions the subscriptions that they lack, if they lack any.
func (a *Subscriptions) extendToNewPartitions(followers []*replicatedSubscription) {
	count := int(a.partitions.Load())
	if count == 0 {
		return
	}
	var behind []*replicatedSubscription
	for _, f := range followers {
		f.Lock()
		if covered := f.progress.State().Partitions; covered == 0 && f.progress.Live() {
			f.setPartitions(count) // version 1 does not keep the number
		} else if covered > 0 && covered < count {
			behind = append(behind, f)
		}
		f.Unlock()
	}
	if len(behind) == 0 || !a.extending.CompareAndSwap(false, true) {
		return
	}
	a.tasks.Go(func(ctx context.Context) {
		var err error
		for _, f := range behind {
			err = errors.Join(err, a.extend(ctx, f, count))
		}
		if err != nil && tasks.Sleep(ctx, endRetryDelay) {
			a.topic.service.logger.Warn("added partitions have yet to get a replicated subscription", "topic", a.topic.name, "error", err)
		}
		a.extending.Store(false)
		a.wakeUp()
	})
}

func (a *Subscriptions) extend(ctx context.Context, f *replicatedSubscription, count int) error {
	f.Lock()
	state := f.progress.State()
	epoch, covered, inherited := state.Epoch, state.Partitions, state.ForAddedPartition().Append(nil)
	f.Unlock()
	for partition := max(covered, 1); partition < count; partition++ {
		if err := a.currentHost().ExtendToPartition(ctx, partition, f.name, inherited); err != nil {
			return err
		}
	}
	f.Lock()
	defer f.Unlock()
	if state := f.progress.State(); state.Epoch == epoch && state.Partitions == covered {
		f.setPartitions(count)
	}
	return nil
}

// setPartitions has the number of partitions saved. f is locked.
func (f *replicatedSubscription) setPartitions(partitions int) {
	f.progress.SetPartitions(partitions)
	if f.progress.Ended() {
		f.tombstone = nil
	}
	f.syncWithCursor()
}

// Inherit takes what the first partition has given Host.Extend. It is durable when it returns.
func (a *Subscriptions) Inherit(ctx context.Context, name string, state []byte) error {
	theirs, err := progress.Decode(state)
	if err != nil {
		return err
	}
	defer a.wakeUp()
	return a.withSubscriptionLock(ctx, func(ctx context.Context, host Host) error {
		if f := a.lookup(name); f != nil {
			f.Lock()
			f.takeAcks()
			effect := f.progress.Effect(theirs)
			f.Unlock()
			if effect == progress.Advances {
				return nil
			}
		}
		_, _, err := a.applyEpochChange(ctx, host, &ackFrame{subscription: name}, theirs)
		return err
	})
}
