package topic

import (
	"context"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/dedup"
	"github.com/geminga-mq/geminga/internal/errcode"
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

// givesEpochs reports whether every broker that a producer may have been attached to is known to have told it an epoch.
func (e *Env) givesEpochs(namespace names.Namespace) bool {
	return e.canSetFlags() && !slices.ContainsFunc(e.OtherRegions(namespace), func(region string) bool { return e.LinkVersion(region) < version.V2 })
}

func (e *Env) canSetFlags() bool { return e.RegionVersion() >= version.V2 }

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
	d, s := &p.dedup, p.set
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.attached || d.detached {
		return nil
	}
	if err := s.log.Producers.Attach(p.Name, maxProducerNames, time.Now()); err != nil {
		return errcode.NotAllowed.Errorf("deduplication remembers %d producer names of topic %s, which is its limit. "+
			"Use a name that it knows, or wait until one has been silent for 6 hours", maxProducerNames, s.name)
	}
	d.attached = true
	return nil
}

// reserveSourceName counts against maxProducerNames the name that identifyCopy has given an entry.
func (p *Producer) reserveSourceName(name string) error {
	if name == "" || name == p.dedup.source {
		return nil
	}
	if err := p.set.log.Producers.Attach(name, maxProducerNames, time.Now()); err != nil {
		return err
	}
	p.set.log.Producers.Detach(name, false)
	p.dedup.source = name
	return nil
}

// detachName is called once the producer's last send is complete.
func (p *Producer) detachName() {
	d := &p.dedup
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.attached && !d.detached {
		p.set.log.Producers.Detach(p.Name, d.finished.Load())
	}
	d.detached = true
}

// startDeduplicating does nothing if the policy is off, or if it has been done.
func (p *Producer) startDeduplicating(ctx context.Context) error {
	s := p.set
	if !s.rules.Load().Deduplicate || p.dedup.session.Load() != nil {
		return nil
	}
	if err := p.attachName(); err != nil || IsReplicator(p.Name) {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, sequenceIDsTimeout)
	defer cancel()
	var filter *dedup.Session
	err := s.log.Producers.Await(ctx, p.Name)
	if err == nil {
		at := dedup.ProducerInfo{
			Name: p.Name, GoClient: p.Client.IsGo(), Renumbers: strings.HasPrefix(p.Client.Version, cppClient),
			JavaClient: strings.HasPrefix(p.Client.Version, javaClient), Reconnected: p.reconnected(), KeptCounting: p.FormerEpoch != nil,
			MultiRegion: len(s.env.OtherRegions(s.name.Namespace)) > 0, CanSetFlags: s.env.canSetFlags,
		}
		s.log.Duplicates.TrackProducerRuns(at.MultiRegion)
		filter, err = dedup.Attach(ctx, s.log, at)
	}
	if err != nil {
		return errcode.Unavailable.Errorf("reading the sequence ids of producer %q of %s: %v", p.Name, s.name, err)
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
	return p.Attempt > 0 && !p.Client.IsGo() && (!echoes || !p.set.env.givesEpochs(p.set.name.Namespace))
}

// LastSequence returns the highest stored sequence id of the name's latest run, or -1.
func (p *Producer) LastSequence() int64 {
	if !p.set.rules.Load().Deduplicate {
		return -1
	}
	last := p.set.log.Producers.LastSequenceID(p.Name)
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

// deduplicate prepares an entry for the log's duplicate check.
func (p *Producer) deduplicate(e *storage.Entry, ticket SendTicket, metadata *wire.Metadata, pendingReceipt *replicator.PendingReceipt) (verdict dedup.Verdict, err error) {
	if !p.dedup.sent.Load() {
		p.dedup.sent.Store(true)
	}
	if err := p.startDeduplicating(context.Background()); err != nil {
		return verdict, err
	}
	if IsReplicator(p.Name) {
		identifyCopy(e, p.Name)
		return verdict, p.reserveSourceName(e.Producer)
	}
	if session := p.dedup.session.Load(); session != nil {
		// This says whose copies may stand for the send's messages.
		usable := func(origin storage.Origin) bool {
			return pendingReceipt == nil || p.set.mayConfirm(origin, pendingReceipt.ReplicateTo)
		}
		verdict, err = session.Apply(e, metadata, int64(ticket.Sequence), int64(ticket.HighestSequence), usable)
	}
	return verdict, err
}

// mayConfirm reports whether enough peers for a receipt are given an origin's entries with some replication list.
func (s *Producers) mayConfirm(origin storage.Origin, replicateTo []string) bool {
	r, given := s.rules.Load(), 0
	for _, peer := range r.Peers {
		if (replicateTo == nil || slices.Contains(replicateTo, peer)) && (peer == origin.Region || s.log.Replication.ShouldReplicate(peer, origin)) {
			given++
		}
	}
	return given >= r.RemoteAcks
}

// IsReplicator reports whether a producer's name is that of a Pulsar cluster's replicator.
func IsReplicator(name string) bool { return strings.HasPrefix(name, "pulsar.repl.") }

// identifyCopy has a replicator's entry deduplicated by its position in the source cluster. Its sequence id is that of
// whichever producer wrote it there, and says nothing of its place in the stream. With no position it is always stored.
//
// Each source ledger counts as a producer of its own, whose sequence ids are the entry ids. So a position needs no
// packing into one number, and a replicator that is moved back to ledgers that it never sent is not taken to repeat itself.
func identifyCopy(entry *storage.Entry, replicator string) {
	if ledger, id, ok := wire.SourcePosition(entry.Data); ok {
		entry.Producer = replicator + "@" + strconv.FormatInt(ledger, 10)
		entry.ProducerFirst, entry.ProducerLast = id, id
	}
}
