package topic

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/dedup"
	"github.com/geminga-mq/geminga/broker/internal/dispatch"
	"github.com/geminga-mq/geminga/internal/wire"
	"github.com/geminga-mq/geminga/replicator"
	"github.com/geminga-mq/geminga/storage"
)

const (
	// localOnly in a message's replication list is how clients disable replication.
	localOnly = "__local__"
	// maxProducerName bounds what deduplication stores with every entry.
	maxProducerName = 1024
)

// ErrDropped completes a send that gets no response. Its producer is being closed, and the client sends the message
// again when it is back.
var ErrDropped = errors.New("the producer was closed")

// SendTicket identifies a message to the sink of its producer.
type SendTicket struct {
	Sequence, HighestSequence uint64
	Size                      int
	PublishTime               int64 // in Unix milliseconds, on the client's clock
	Released                  bool
}

// ProducerSink sends to a producer's client. Only Alive may block or call back into this package.
type ProducerSink interface {
	// OnSendComplete is called once for every Publish and Refuse, in their order. A
	// duplicate, or a batch that held one, has the position -1:-1 and no error.
	OnSendComplete(SendTicket, storage.Position, error)
	// Release frees a message's memory ahead of OnSendComplete, whose ticket then has Released set. A topic that waits
	// for its peers would otherwise use up the publish buffer that others need.
	Release(SendTicket)
	// Evicted says that the broker has closed the producer, after completing all its sends.
	Evicted()
	// Alive finds out whether the client is still there. If it is not, the
	// producer has been closed by the time Alive returns.
	Alive(context.Context) bool
}

type ProducerOptions struct {
	Name   string // one is made up if it is empty
	ID     uint64
	Client dispatch.Client
	Sink   ProducerSink

	// Plaintext says that the client has declared that it does not encrypt. Not all clients say either way.
	Plaintext bool
	Access    Access
	// FormerEpoch is the Epoch that the client had when it was last attached, if it was.
	FormerEpoch *uint64
	// Attempt counts the times that the client has tried to attach this producer before.
	Attempt uint64
}

// Producer publishes to a topic. Publish and Refuse are for one goroutine.
type Producer struct {
	ProducerOptions
	Epoch          uint64 // of the topic, if it has that to itself
	set            *Producers
	appender       *storage.Appender
	appendCallback func(storage.Position, error) // bound once, so that a message needs no closure
	in             dispatch.Meter
	dedup          deduplicator
	wakeup         chan struct{} // wakes a producer that waits for the topic
	corkedAt       time.Duration // since processStart, or zero; the publishing goroutine's own

	mu      sync.Mutex
	pending []pendingSend // incomplete from head on; the caller bounds them
	head    int
	stopped bool
	failed  bool
	drained []func() // to call once nothing is pending
	held    heldReceipts
}

// pendingSend is a send that waits for the log, for peers, or only for those before it.
type pendingSend struct {
	ticket         SendTicket
	began          time.Duration // since processStart
	count          int32
	filtered       bool                       // deduplication has taken messages out of it
	pendingReceipt *replicator.PendingReceipt // if its receipt waits for other regions
	// Its result. One that has an error from the start is a refusal, and is not stored.
	at  storage.Position
	err error
}

// Publish stores a message, which it copies. It reports false if it has refused the message.
// It blocks only while deduplication reads an earlier batch that this one may overlap.
func (p *Producer) Publish(ticket SendTicket, message []byte, metadata *wire.Metadata) (taken bool) {
	rules := p.set.rules.Load()
	entry := storage.Entry{Count: metadata.Count, Due: metadata.DeliverAt, Data: message}
	entry.ReplicateTo, entry.Local = replicateTo(metadata.ReplicateTo, p.set.env.Region)
	pendingReceipt, err := p.set.pendingReceiptFor(rules, &entry)
	if err := cmp.Or(p.set.checkMessage(rules, metadata, len(message)), err); err != nil {
		p.Refuse(ticket, err)
		return false
	}
	var verdict dedup.Verdict
	if rules.Deduplicate {
		p.appender.Uncork() // deduplication may wait for what is kept back
		verdict, err = p.deduplicate(&entry, ticket, metadata, pendingReceipt)
	}
	if err != nil {
		p.set.logger.Warn("closing a producer whose message could not be deduplicated", "producer", p.Name, "error", err)
		// No later message may overtake this one. The client registers again, and is told if it is refused.
		p.Evict()
		p.Refuse(ticket, ErrDropped)
		return true
	}
	if pendingReceipt != nil {
		pendingReceipt.Copies = verdict.Copies
	}
	if !p.enqueue(pendingSend{ticket: ticket, began: p.arrival(), count: entry.Count, filtered: verdict.Outcome == dedup.Filtered, pendingReceipt: pendingReceipt}) {
		return true
	}
	p.set.throttles.Spend(int64(metadata.Count), int64(len(message)))
	if !p.set.name.Persistent {
		p.set.forward(rules, &entry)
	}
	p.appender.Append(entry, p.appendCallback)
	if verdict.Outcome == dedup.Unsplittable {
		p.set.unsplittableBatches.Add(1)
		p.set.logger.Warn("a batch that cannot be taken apart is stored whole, though some of its messages may be stored already",
			"producer", p.Name, "sequence", ticket.Sequence)
	}
	return true
}

// Cork has the messages that are published until Uncork go to the bookies together. The goroutine that publishes calls
// both, and must not block between them.
func (p *Producer) Cork() {
	p.corkedAt = time.Since(processStart)
	p.appender.Cork()
}

func (p *Producer) Uncork() {
	p.corkedAt = 0
	p.appender.Uncork()
}

// arrival returns when the message being published came, since processStart. Those of one cork share a reading of the clock.
func (p *Producer) arrival() time.Duration {
	if p.corkedAt != 0 {
		return p.corkedAt
	}
	return time.Since(processStart)
}

// Refuse completes a send with the given error, after those before it.
func (p *Producer) Refuse(ticket SendTicket, reason error) {
	p.enqueue(pendingSend{ticket: ticket, err: reason})
}

// replicateTo turns a message's replication list into the regions that may get it.
func replicateTo(list []string, home string) (regions []string, local bool) {
	if len(list) == 0 {
		return nil, false
	}
	if slices.Contains(list, localOnly) || !slices.ContainsFunc(list, func(region string) bool { return region != home }) {
		return nil, true
	}
	return list, false
}

// enqueue adds a send to the pending queue, and reports whether to store its message.
func (p *Producer) enqueue(m pendingSend) bool {
	p.set.shedIfReceiptsPileUp()
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.stopped || p.leaseOver() {
		m.err = ErrDropped
	}
	if m.err != nil && p.head == len(p.pending) {
		p.completeSend(m)
		return false
	}
	if len(p.pending) == cap(p.pending) && p.head > len(p.pending)/2 {
		p.pending, p.head = slices.Delete(p.pending, 0, p.head), 0
	}
	p.pending = append(p.pending, m)
	return m.err == nil
}

// onAppended takes the log's answer for the oldest pending message.
func (p *Producer) onAppended(at storage.Position, err error) {
	if err == nil {
		at = p.set.ids.IDOf(at)
	}
	duplicate := errors.Is(err, storage.ErrDuplicate)
	if duplicate {
		at, err = storage.Position{Ledger: -1, Entry: -1}, nil
	}
	if err != nil {
		// The client registers again and resends from this message on, in order.
		p.Evict()
	}

	p.mu.Lock()
	m := p.pending[p.head]
	if err != nil {
		if !p.failed {
			p.set.logger.Warn("closing a producer whose message could not be stored", "producer", p.Name, "error", err)
		}
		p.failed, err = true, ErrDropped
	} else if !duplicate {
		now := time.Now()
		p.in.Add(now, int64(m.count), int64(m.ticket.Size))
		p.set.in.Add(now, int64(m.count), int64(m.ticket.Size))
		if p.set.name.Persistent {
			p.set.writes.add(m.began, now.Sub(processStart), m.ticket.Size)
		}
	}
	if m.filtered {
		// A client gives each message its own batch index, which would now name another.
		at = storage.Position{Ledger: -1, Entry: -1}
	}
	m.at, m.err = at, err
	p.completeSend(m)
	for p.head++; p.head < len(p.pending) && p.pending[p.head].err != nil; p.head++ {
		m = p.pending[p.head]
		if p.failed {
			m.err = ErrDropped
		}
		p.completeSend(m)
	}
	p.unlockAndDrain()
}

// Evict closes the producer from the broker's side. Its client is told after
// the receipts under way, so that it does not send their messages twice.
func (p *Producer) Evict() {
	if p.set.unregister(p) {
		p.drainDetached(p.Sink.Evicted)
	}
}

// Close detaches the producer, and calls done once all its sends are complete.
func (p *Producer) Close(done func()) {
	if p.set.unregister(p) {
		p.drainDetached(done)
	} else {
		p.stop(done)
	}
}

func (p *Producer) stop(drained func()) {
	p.mu.Lock()
	p.stopped, p.drained = true, append(p.drained, p.detachName, drained)
	p.unlockAndDrain()
}

func (p *Producer) unlockAndDrain() {
	var drained []func()
	if waits := p.awaitsPeers(); p.head == len(p.pending) {
		p.pending, p.head = p.pending[:0], 0
		if !waits {
			drained, p.drained = p.drained, nil
		}
	}
	p.mu.Unlock()
	for _, done := range drained {
		done()
	}
}

// Pause returns zero if the publish rate and the tenant's bandwidth allow another
// message now, or else when to ask again. Until then the caller reads none.
func (p *Producer) Pause() time.Duration {
	pause := p.set.throttles.Pause()
	if pause > 0 && !p.set.has(p) {
		return 0 // its messages are dropped, which costs nothing
	}
	return pause
}
