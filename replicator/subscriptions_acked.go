package replicator

import "github.com/geminga-mq/geminga/storage"

func (sub *replicatedSubscription) Acked() storage.SequenceSet {
	sub.takeAcks()
	return sub.progress.State().Done()
}
