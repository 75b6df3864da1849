package replicator

import (
	"github.com/geminga-mq/geminga/replicator/internal/progress"
	"github.com/geminga-mq/geminga/storage"
)

// ackAllowance is what a subscription's acks may take, however short memory is.
const ackAllowance = 1 << 10

// fitAcks returns nil if there is memory for an update's acks. Otherwise it cuts them down to those that leave no ack
// hole, which can only free memory, and returns why. The sender keeps the rest, and sends them again.
func (subs *Subscriptions) fitAcks(subscription string, theirs *progress.State) error {
	admit := subs.topic.hooks.AdmitAcks
	if admit == nil || admit(theirs.Acks.Footprint()) == nil {
		return nil
	}
	// Most of a whole state is here already, and acks may fill more holes than they make.
	held, passed := theirs.Start, storage.Marks{}
	if sub := subs.lookup(subscription); sub != nil {
		sub.Lock()
		sub.takeAcks()
		if sub.cursor != nil && sub.progress.State().Epoch == theirs.Epoch {
			held, passed = sub.progress.State().Done(), sub.cursor.ConsumedThrough()
		}
		sub.Unlock()
	}
	merged := held.With(theirs.Acks)
	growth := merged.Footprint() - held.Footprint()
	if growth <= 0 || merged.Footprint() <= ackAllowance {
		return nil
	}
	err := admit(growth)
	if err != nil {
		merged.AddAll(storage.SequencesThrough(passed))
		theirs.Acks = theirs.Acks.Common(storage.SequencesThrough(merged.Floors()))
	}
	return err
}
