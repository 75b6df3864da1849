package replicator

import "github.com/geminga-mq/geminga/replicator/internal/progress"

// A subscription's type and properties are its cursor's attributes. They accompany each full state, and a region that
// learns of later ones sends its own full state, so they get around a link that is cut.

// AttributesChanged has the peers told of a subscription's attributes, if it is replicated.
func (subs *Subscriptions) AttributesChanged(name string) {
	if sub := subs.lookup(name); sub.live() {
		sub.Lock()
		defer sub.Unlock()
		sub.progress.SendFullState()
		subs.wakeUp()
	}
}

// withAttributes returns a state as it is to be sent. sub is locked.
func (sub *replicatedSubscription) withAttributes(state *progress.State) *progress.State {
	if !state.Full || sub.cursor == nil {
		return state
	}
	accompanied := *state
	accompanied.Attributes = sub.cursor.Attributes()
	return &accompanied
}

// takeAttributes merges those that came with a state. They are saved with the cursor's next write. sub is locked.
func (sub *replicatedSubscription) takeAttributes(theirs *progress.State) {
	if theirs.Attributes != nil && sub.cursor != nil && sub.cursor.MergeAttributes(theirs.Attributes) {
		sub.progress.SendFullState()
	}
}
