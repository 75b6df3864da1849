package topic

import (
	"slices"

	"github.com/geminga-mq/geminga/internal/wire"
	"github.com/geminga-mq/geminga/storage"
)

// A non-persistent topic is a topic like any other, on a log that holds its entries for a few seconds and
// only in memory. Its subscriptions go with their consumers, and take a message as acked once it is sent.

// makeNonPersistent takes out the rules that are about stored messages. Peers get what the forwarder can send them.
func (r *rules) makeNonPersistent() {
	r.forwardTo, r.peers = r.peers, nil
	r.deduplicate, r.ttl, r.ttlFromDue, r.maxDelay = false, 0, false, 0
	r.sizeQuota.limit, r.ageQuota.limit = 0, 0
}

// forward sends a producer's entry to the peers that it is for, and makes it one that the log need not number.
func (t *Topic) forward(r *rules, e *storage.Entry) {
	for _, region := range r.forwardTo {
		if !e.Local && (e.ReplicateTo == nil || slices.Contains(e.ReplicateTo, region)) {
			t.forwarder.send(region, t.name, e.Data)
		}
	}
	e.Local, e.ReplicateTo = true, nil
}

// takeForwarded delivers a message from another region.
func (t *Topic) takeForwarded(message []byte) {
	metadata, err := wire.ScanMetadata(message)
	if err == nil && t.rules.Load().served {
		t.log.NewAppender().Append(storage.Entry{Local: true, Count: metadata.Count, Data: message}, func(storage.Position, error) {})
	}
}
