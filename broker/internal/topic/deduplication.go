package topic

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/dedup"
	"github.com/geminga-mq/geminga/internal/wire"
	"github.com/geminga-mq/geminga/storage"
)

const (
	// maxProducerNames bounds what deduplication remembers of one topic, and so the size of its snapshots.
	maxProducerNames = 100_000
	// sequenceIDsTimeout allows for the log giving up on a batch that it cannot read.
	sequenceIDsTimeout = 25 * time.Second
)

// deduplicator is a producer's part in deduplication. It starts when it is first needed, since the policy may come later.
type deduplicator struct {
	filter atomic.Pointer[dedup.Filter]
	// sent says that the client has published, and finished that it has then closed the producer.
	sent, finished atomic.Bool
	// source is the name under which a replicator's last copy was stored.
	source string

	mu                 sync.Mutex
	attached, detached bool
}

// attachName has the log remember the producer's name.
func (p *Producer) attachName() error {
	d, t := &p.dedup, p.topic
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.attached || d.detached {
		return nil
	}
	if err := t.log.AttachProducer(p.Name, maxProducerNames, time.Now()); err != nil {
		return refuse(NotAllowed, "deduplication remembers %d producer names of topic %s, which is its limit. "+
			"Use a name that it knows, or wait until one has been silent for 6 hours", maxProducerNames, t.name)
	}
	d.attached = true
	return nil
}

// roomForSource holds to the limit the names that a replicator's copies go by.
func (p *Producer) roomForSource(name string) error {
	if name == "" || name == p.dedup.source {
		return nil
	}
	if err := p.topic.log.AttachProducer(name, maxProducerNames, time.Now()); err != nil {
		return err
	}
	p.topic.log.DetachProducer(name, false)
	p.dedup.source = name
	return nil
}

// detachName follows the last of the producer's outcomes.
func (p *Producer) detachName() {
	d := &p.dedup
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.attached && !d.detached {
		p.topic.log.DetachProducer(p.Name, d.finished.Load())
	}
	d.detached = true
}

// startDeduplicating does nothing if the policy is off, or if it has been done.
func (p *Producer) startDeduplicating(ctx context.Context) error {
	t := p.topic
	if !t.rules.Load().deduplicate || p.dedup.filter.Load() != nil {
		return nil
	}
	if err := p.attachName(); err != nil || IsReplicator(p.Name) {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, sequenceIDsTimeout)
	defer cancel()
	var filter *dedup.Filter
	err := t.log.AwaitProducer(ctx, p.Name)
	if err == nil {
		// The Go client names an epoch whenever it has been attached before.
		filter, err = dedup.New(ctx, t.log, p.Name, p.Client.IsGo(), p.FormerEpoch != nil)
	}
	if err != nil {
		return refuse(Unavailable, "reading the sequence ids of producer %q of %s: %v", p.Name, t.name, err)
	}
	p.dedup.filter.CompareAndSwap(nil, filter)
	return nil
}

// LastSequence returns the highest sequence id that deduplication has seen stored, or -1.
func (p *Producer) LastSequence() int64 {
	if !p.topic.rules.Load().deduplicate {
		return -1
	}
	last := p.topic.log.LastProduced(p.Name)
	if p.startDeduplicating(context.Background()) == nil {
		if filter := p.dedup.filter.Load(); filter != nil {
			last = max(last, filter.LastID())
		}
	}
	return last
}

// Finish says that the client has asked to close the producer, before Close. A client also asks
// that when it gives up waiting to be attached, and then comes back with its messages.
func (p *Producer) Finish() { p.dedup.finished.Store(p.dedup.sent.Load()) }

// deduplicate readies an entry for the log's check, and reports whether it took messages out of it.
func (p *Producer) deduplicate(e *storage.Entry, ticket Ticket, metadata *wire.Metadata) (thinned bool, err error) {
	if !p.dedup.sent.Load() {
		p.dedup.sent.Store(true)
	}
	err = p.startDeduplicating(context.Background())
	outcome := dedup.Whole
	if err == nil && IsReplicator(p.Name) {
		identifyCopy(e, p.Name)
		err = p.roomForSource(e.Producer)
	} else if filter := p.dedup.filter.Load(); err == nil && filter != nil {
		outcome, err = filter.Apply(e, metadata, int64(ticket.Sequence), int64(ticket.HighestSequence))
	}
	if err != nil {
		p.topic.logger.Warn("closing a producer whose message could not be deduplicated", "producer", p.Name, "error", err)
		// No later message may overtake this one. The client registers again, and is told if it is refused.
		p.Evict()
		return false, ErrDropped
	}
	if outcome == dedup.Inseparable {
		p.topic.inseparableBatches.Add(1)
		p.topic.logger.Warn("a batch that cannot be taken apart is stored whole, though some of its messages may be stored already",
			"producer", p.Name, "sequence", ticket.Sequence)
	}
	return outcome == dedup.Thinned, nil
}
