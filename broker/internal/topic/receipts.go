package topic

import (
	"context"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/geminga-mq/geminga/replicator"
	"github.com/geminga-mq/geminga/storage"
)

// Under the remoteAcks policy a message is stored as any other, and only its
// answer waits, in line, until enough peers have reported that they hold it.

const (
	// A topic sheds its producers beyond waitingPerTopic answers, or beyond
	// waitingWhenCrowded while the node has waitingPerNode.
	maxHeldPerTopic, maxHeldUnderPressure, maxHeldPerNode = 1 << 17, 1 << 8, 1 << 20
	// closedReceiptTimeout is how long a closed producer's answers may still take.
	closedReceiptTimeout = 2 * time.Second
)

// Releaser is a ProducerSink that can free what it holds for a message before the
// message is settled. Otherwise a topic that waits for its peers would use up the
// room that others need.
type Releaser interface {
	// Release must not block. The message's ticket will be settled with Released set.
	Release(SendTicket)
}

// receipts is a topic's part in holding answers back.
type receipts struct {
	count  atomic.Int64
	ofNode *atomic.Int64
	// shedAt is the log's count of its own entries when too many last waited. No producer is let in until the peers have reached it.
	shedAt atomic.Uint64

	mu        sync.Mutex // taken after a producer's
	producers map[*Producer]struct{}
}

// heldReceipts is a producer's part. Its lock guards it.
type heldReceipts struct {
	queue []heldReceipt
	// expiry ends the wait of a closed producer, and expired says that it has.
	expiry  *time.Timer
	expired bool
	// leaseOver says that the region's lease has ended since the producer attached.
	leaseOver bool
}

type heldReceipt struct {
	ticket SendTicket
	at     storage.Position
	err    error
	claim  *replicator.PendingReceipt // nil if it only waits its turn
}

// remoteAcks is how many peers a receipt needs. A non-persistent topic promises nothing with its receipts.
func (t *Topic) remoteAcks(r *rules) int {
	if !t.name.Persistent {
		return 0
	}
	return r.remoteAcks
}

// claim returns what a message's receipt will wait for, or why it could never be given.
func (t *Topic) claim(r *rules, e *storage.Entry) (*replicator.PendingReceipt, error) {
	needed := t.remoteAcks(r)
	if needed == 0 {
		return nil, nil
	}
	if e.Local {
		return nil, refuse(NotAllowed, "policy remoteAcks of topic %s is %d, and the message is not to leave its region", t.name, needed)
	}
	claim := &replicator.PendingReceipt{After: t.log.End().Sequence, ReplicateTo: e.ReplicateTo}
	if _, err := t.replica.PeerMarks().Confirm(*claim, needed); err != nil {
		return nil, refuse(NotAllowed, "policy remoteAcks of topic %s is %d, and %v", t.name, needed, err)
	}
	return claim, nil
}

// checkRemoteAckPeers returns why producers are kept away for want of peers, if they are.
func (t *Topic) checkRemoteAckPeers(r *rules) error {
	needed := t.remoteAcks(r)
	if needed > len(r.peers) {
		return refuse(NotAllowed, "policy remoteAcks of topic %s is %d, and the number of regions that it is copied to is %d", t.name, needed, len(r.peers))
	}
	if mark := t.receipts.shedAt.Load(); mark > 0 {
		if held, _ := t.replica.PeerMarks().Confirm(replicator.PendingReceipt{Through: mark, Duplicate: true}, needed); !held {
			return refuse(Unavailable, "topic %s has too many messages that wait for the %d regions of policy remoteAcks", t.name, needed)
		}
		t.receipts.shedAt.CompareAndSwap(mark, 0)
	}
	return nil
}

// shedIfReceiptsPileUp bounds the answers that wait. A client that times its sends out would add to them for ever.
func (t *Topic) shedIfReceiptsPileUp() {
	r := &t.receipts
	if count := r.count.Load(); count > maxHeldPerTopic || (count > maxHeldUnderPressure && r.ofNode.Load() > maxHeldPerNode) {
		r.shedAt.Store(t.log.End().Sequence)
		t.evictProducers()
	}
}

// completeSend settles a message now, or puts it in line. p.mu is held.
func (p *Producer) completeSend(m pendingSend, at storage.Position, err error) {
	a := heldReceipt{ticket: m.ticket, at: at, err: err}
	if err == nil && m.claim != nil {
		// The log's count is at or soon after the message's, and for a duplicate the original's.
		t := p.topic
		a.claim, m.claim.Through, m.claim.Duplicate = m.claim, t.log.End().Sequence, at.Ledger < 0
	}
	if a.claim == nil && len(p.held.queue) == 0 && !p.held.expired && !p.leaseOver() {
		p.Sink.OnSendComplete(a.ticket, at, err)
		return
	}
	if sink, ok := p.Sink.(Releaser); ok {
		sink.Release(a.ticket)
		a.ticket.Released = true
	}
	p.held.queue = append(p.held.queue, a)
	p.topic.receipts.add(p, 1)
	if len(p.held.queue) == 1 {
		p.flushReceipts()
	}
}

// add counts a change in the length of a producer's line. p.mu is held.
func (r *receipts) add(p *Producer, change int) {
	r.count.Add(int64(change))
	r.ofNode.Add(int64(change))
	if length := len(p.held.queue); length == 0 || length == change {
		r.mu.Lock()
		defer r.mu.Unlock()
		if length == 0 {
			delete(r.producers, p)
		} else if r.producers == nil {
			r.producers = map[*Producer]struct{}{p: {}}
		} else {
			r.producers[p] = struct{}{}
		}
	}
}

// flushReceipts settles the messages at the head of the line that need wait no longer. p.mu is held.
func (p *Producer) flushReceipts() {
	t, line := p.topic, p.held.queue
	holders, needed := t.replica.PeerMarks(), t.remoteAcks(t.rules.Load())
	sent := 0
	for _, a := range line {
		dropped := p.held.expired || p.leaseOver()
		if a.claim != nil && !dropped {
			held, never := holders.Confirm(*a.claim, needed)
			if never != nil && !p.stopped {
				a.err = refuse(NotAllowed, "the message is stored in %s but has no receipt: policy remoteAcks of topic %s is %d, and %v", t.region, t.name, needed, never)
			} else if !held {
				break
			}
		}
		if dropped {
			a.err = ErrDropped
		}
		p.Sink.OnSendComplete(a.ticket, a.at, a.err)
		sent++
	}
	if sent == 0 {
		return
	}
	clear(line[:sent])
	p.held.queue = line[sent:]
	if sent == len(line) {
		p.held.queue = nil
	}
	t.receipts.add(p, -sent)
}

// awaitsPeers reports whether answers are in line, and limits their wait if the producer is closed. p.mu is held.
func (p *Producer) awaitsPeers() bool {
	a := &p.held
	switch {
	case len(a.queue) == 0 && a.expiry != nil:
		a.expiry.Stop()
		a.expiry = nil
	case len(a.queue) > 0 && a.expiry == nil && p.stopped:
		a.expiry = time.AfterFunc(closedReceiptTimeout, func() {
			p.mu.Lock()
			a.expired = true
			p.flushReceipts()
			p.unlockAndDrain()
		})
	}
	return len(a.queue) > 0
}

// sendReceipts follows a change in what peers hold, or in how many of them a receipt needs.
func (t *Topic) sendReceipts() {
	t.receipts.mu.Lock()
	producers := slices.Collect(maps.Keys(t.receipts.producers))
	t.receipts.mu.Unlock()
	for _, p := range producers {
		p.mu.Lock()
		p.flushReceipts()
		p.unlockAndDrain()
	}
}

// awaitReceipts lets evicted producers get their answers while the topic still hears its peers.
// They would otherwise send those messages twice.
func (t *Topic) awaitReceipts(ctx context.Context) {
	if t.remoteAcks(t.rules.Load()) > 0 {
		_ = t.awaitProducersDrained(ctx) // the answers that are left expire
	}
}
