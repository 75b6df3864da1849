package replicator

import (
	"slices"

	"github.com/geminga-mq/geminga/replicator/internal/progress"
	"github.com/geminga-mq/geminga/storage"
)

// Barrier is what a move waits for a peer to hold: every entry and ack that a topic had at one moment, and all that its
// own region has added since. Later ones from other regions are left out. Their clients are still running, so the
// peer would be seen to have them all only by chance, and those regions send them to it anyway.
type Barrier struct {
	topic *Topic
	marks storage.Marks
}

// NewBarrier returns a barrier after all that the topic has now.
func (t *Topic) NewBarrier() Barrier {
	t.subscriptions.each((*progress.Subscription).SetBarrier)
	marks := storage.Marks{}
	for origin := range t.log.Sequences.Marks() {
		marks[origin] = t.log.Sequences.PendingMark(origin)
	}
	return Barrier{t, marks}
}

// ReachedBy reports whether a peer durably holds all that is before the barrier. It does no I/O.
func (b Barrier) ReachedBy(region string) bool {
	self := b.topic.log.Origin().Region
	behind := func(ost *originStream) bool {
		return ost.behind() && (ost.origin.Region == self || ost.acked.sequence < b.marks[ost.origin])
	}
	replicated, _ := b.topic.subscriptions.all()
	return b.topic.peerHolds(region, behind) &&
		!slices.ContainsFunc(replicated, func(sub *replicatedSubscription) bool { return !sub.peerStatus(region).ReachedBarrier })
}
