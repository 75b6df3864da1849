package topic

import (
	"context"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/dedup"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/version"
	"github.com/geminga-mq/geminga/internal/wire"
	"github.com/geminga-mq/geminga/replicator"
	"github.com/geminga-mq/geminga/storage"
)

const (
	// maxProducerNames bounds what deduplication remembers of one topic, and so the size of its snapshots.
	maxProducerNames = 100_000
	// sequenceIDsTimeout allows for the log giving up on a batch that it cannot read.
	sequenceIDsTimeout = 25 * time.Second

	javaClient, cppClient = "Pulsar-Java-v", "Pulsar-CPP-v"
)

// servingRegions finds the other regions in which a topic's producers may run.
type servingRegions struct {
	registry  *Registry
	namespace names.Namespace
}

// list returns the others that serve the namespace. It counts retired ones, whose clients may still be on their way.
func (r servingRegions) list() []string {
	namespace, _ := r.registry.catalog.Namespaces.Get(r.namespace)
	return slices.DeleteFunc(r.registry.catalog.Regions.Names(), func(region string) bool {
		return region == r.registry.node.Region() || !namespace.ServedIn(region)
	})
}

// givesEpochs reports whether every broker that a producer may have been attached to is known to have told it an epoch.
func (r servingRegions) givesEpochs() bool {
	return r.canSetFlags() && !slices.ContainsFunc(r.list(), func(region string) bool { return r.registry.links.Version(region) < version.V2 })
}

func (r servingRegions) canSetFlags() bool { return r.registry.node.RegionVersion() >= version.V2 }

// deduplicator is a producer's part in deduplication. It starts when it is first needed, since the policy may come later.
type deduplicator struct {
	session atomic.Pointer[dedup.Session]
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

// reserveSourceName counts against maxProducerNames the name that identifyCopy has given an entry.
func (p *Producer) reserveSourceName(name string) error {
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

// detachName is called once the producer's last send is complete.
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
	if !t.rules.Load().deduplicate || p.dedup.session.Load() != nil {
		return nil
	}
	if err := p.attachName(); err != nil || IsReplicator(p.Name) {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, sequenceIDsTimeout)
	defer cancel()
	var filter *dedup.Session
	err := t.log.AwaitProducer(ctx, p.Name)
	if err == nil {
		at := dedup.ProducerInfo{
			Name: p.Name, GoClient: p.Client.IsGo(), Renumbers: strings.HasPrefix(p.Client.Version, cppClient),
			JavaClient: strings.HasPrefix(p.Client.Version, javaClient), Reconnected: p.reconnected(), KeptCounting: p.FormerEpoch != nil,
			MultiRegion: len(t.otherRegions.list()) > 0, CanSetFlags: t.otherRegions.canSetFlags,
		}
		t.log.TrackProducerRuns(at.MultiRegion)
		filter, err = dedup.Attach(ctx, t.log, at)
	}
	if err != nil {
		return refuse(Unavailable, "reading the sequence ids of producer %q of %s: %v", p.Name, t.name, err)
	}
	p.dedup.session.CompareAndSwap(nil, filter)
	return nil
}

// reconnected reports whether the client may number its messages from something other than the id that it is told now.
func (p *Producer) reconnected() bool {
	if p.FormerEpoch != nil || p.dedup.sent.Load() {
		return true
	}
	// The Go client names an epoch whenever it has been attached before, and those of Java and C++ if they were told one.
	// A count of attempts includes those that failed.
	echoes := strings.HasPrefix(p.Client.Version, javaClient) || strings.HasPrefix(p.Client.Version, cppClient)
	return p.Attempt > 0 && !p.Client.IsGo() && (!echoes || !p.topic.otherRegions.givesEpochs())
}

// LastSequence returns the highest stored sequence id of the name's latest run, or -1.
func (p *Producer) LastSequence() int64 {
	if !p.topic.rules.Load().deduplicate {
		return -1
	}
	last := p.topic.log.LastSequenceID(p.Name)
	if p.startDeduplicating(context.Background()) == nil {
		// The region's own id may be that of a run long past.
		if filter := p.dedup.session.Load(); filter != nil && (filter.LastID() > last || !p.dedup.sent.Load()) {
			last = filter.LastID()
		}
	}
	return last
}

// Finish says that the client has asked to close the producer, before Close. A client also asks
// that when it gives up waiting to be attached, and then comes back with its messages.
func (p *Producer) Finish() { p.dedup.finished.Store(p.dedup.sent.Load()) }

// deduplicate prepares an entry for the log's duplicate check. It returns the session through which to append it, if any.
func (p *Producer) deduplicate(e *storage.Entry, verdict *dedup.Verdict, ticket SendTicket, metadata *wire.Metadata, pendingReceipt *replicator.PendingReceipt) (session *dedup.Session, err error) {
	if !p.dedup.sent.Load() {
		p.dedup.sent.Store(true)
	}
	if err := p.startDeduplicating(context.Background()); err != nil {
		return nil, p.dropOnError(err)
	}
	if IsReplicator(p.Name) {
		identifyCopy(e, p.Name)
		return nil, p.dropOnError(p.reserveSourceName(e.Producer))
	}
	session = p.dedup.session.Load()
	if session != nil {
		*verdict, err = session.Apply(e, metadata, int64(ticket.Sequence), int64(ticket.HighestSequence), p.usableOrigins(pendingReceipt))
	}
	return session, p.dropOnError(err)
}

// usableOrigins says whose copies may stand for a send's messages.
func (p *Producer) usableOrigins(pendingReceipt *replicator.PendingReceipt) func(storage.Origin) bool {
	return func(origin storage.Origin) bool {
		return pendingReceipt == nil || p.topic.mayConfirm(origin, pendingReceipt.ReplicateTo)
	}
}

// dropOnError closes a producer whose message could not be deduplicated, and returns what its send is refused with.
func (p *Producer) dropOnError(err error) error {
	if err == nil {
		return nil
	}
	p.topic.logger.Warn("closing a producer whose message could not be deduplicated", "producer", p.Name, "error", err)
	// No later message may overtake this one. The client registers again, and is told if it is refused.
	p.Evict()
	return ErrDropped
}

func (p *Producer) reportUnsplittable(verdict dedup.Verdict, ticket SendTicket) {
	if verdict.Outcome == dedup.Unsplittable {
		p.topic.unsplittableBatches.Add(1)
		p.topic.logger.Warn("a batch that cannot be taken apart is stored whole, though some of its messages may be stored already",
			"producer", p.Name, "sequence", ticket.Sequence)
	}
}

// mayConfirm reports whether enough peers for a receipt are given an origin's entries with some replication list.
func (t *Topic) mayConfirm(origin storage.Origin, replicateTo []string) bool {
	r, given := t.rules.Load(), 0
	for _, peer := range r.peers {
		if (replicateTo == nil || slices.Contains(replicateTo, peer)) && (peer == origin.Region || t.log.ShouldReplicate(peer, origin)) {
			given++
		}
	}
	return given >= t.remoteAcks(r)
}
