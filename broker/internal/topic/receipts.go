package topic

import (
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/rules"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/words"
	"github.com/geminga-mq/geminga/replicator"
	"github.com/geminga-mq/geminga/storage"
)

// Under the policy remoteAcks a message is stored like any other. Only its receipt is held back, in order, until enough
// peers have confirmed that they hold it.

const (
	// A topic closes its producers once it holds maxHeldPerTopic receipts, or maxHeldUnderPressure while the whole node
	// holds maxHeldPerNode.
	maxHeldPerTopic, maxHeldUnderPressure, maxHeldPerNode = 1 << 17, 1 << 8, 1 << 20
	// closedReceiptTimeout is how long a closed producer's receipts may still wait for peers.
	closedReceiptTimeout = 2 * time.Second
)

// receipts counts the receipts that a topic holds back, and knows which producers have them.
type receipts struct {
	count atomic.Int64
	// shedAt is the sequence number of the log's last own entry when too many receipts last waited. No producer is
	// admitted until the peers have reached it.
	shedAt atomic.Uint64

	mu        sync.Mutex
	producers map[*Producer]struct{}
}

// heldReceipts are one producer's receipts that wait for peers. Producer.mu guards them.
type heldReceipts struct {
	queue []pendingSend
	// expiry ends the wait of a closed producer, and expired says that it has.
	expiry  *time.Timer
	expired bool
	// leaseOver says that the region's lease has ended since the producer attached.
	leaseOver bool
}

// pendingReceiptFor returns what a message's receipt must wait for, or why it could never be given.
func (s *Producers) pendingReceiptFor(r *rules.Rules, e *storage.Entry) (*replicator.PendingReceipt, error) {
	needed := r.RemoteAcks
	if needed == 0 {
		return nil, nil
	}
	if e.Local {
		return nil, errcode.NotAllowed.Errorf("policy remoteAcks of topic %s is %d, and the message is not to leave its region", s.name, needed)
	}
	pendingReceipt := &replicator.PendingReceipt{After: s.log.Replication.End().Sequence, ReplicateTo: e.ReplicateTo}
	if _, err := s.replica.PeerMarks().Confirm(*pendingReceipt, needed); err != nil {
		return nil, errcode.NotAllowed.Errorf("policy remoteAcks of topic %s is %d, and %v", s.name, needed, err)
	}
	return pendingReceipt, nil
}

// checkRemoteAckPeers returns why producers are kept away for want of peers, if they are.
func (s *Producers) checkRemoteAckPeers(r *rules.Rules) error {
	needed := r.RemoteAcks
	if needed > len(r.Peers) {
		return errcode.NotAllowed.Errorf("policy remoteAcks of topic %s is %d, and the number of regions that it is copied to is %d", s.name, needed, len(r.Peers))
	}
	if mark := s.receipts.shedAt.Load(); mark > 0 {
		if held, _ := s.replica.PeerMarks().Confirm(replicator.PendingReceipt{Through: mark, Duplicate: true}, needed); !held {
			return errcode.Unavailable.Errorf("topic %s has too many messages that wait for the %s of policy remoteAcks", s.name, words.Plural(needed, "region", "regions"))
		}
		s.receipts.shedAt.CompareAndSwap(mark, 0)
	}
	return nil
}

// shedIfReceiptsPileUp closes the producers if too many receipts are held. A client whose sends time out would add to
// them for ever.
func (s *Producers) shedIfReceiptsPileUp() {
	r := &s.receipts
	if count := r.count.Load(); count > maxHeldPerTopic || (count > maxHeldUnderPressure && s.env.waitingReceipts.Load() > maxHeldPerNode) {
		r.shedAt.Store(s.log.Replication.End().Sequence)
		s.EvictAll()
	}
}

// completeSend tells the sink of a send's result, or holds that back. p.mu is held.
func (p *Producer) completeSend(m pendingSend) {
	if m.err != nil {
		m.pendingReceipt = nil
	} else if r := m.pendingReceipt; r != nil {
		// The log's last sequence number is at or soon after that of the message, or of a duplicate's original.
		r.Through, r.Duplicate = p.set.log.Replication.End().Sequence, m.at.Ledger < 0
	}
	if m.pendingReceipt == nil && len(p.held.queue) == 0 && !p.held.expired && !p.leaseOver() {
		p.Sink.OnSendComplete(m.ticket, m.at, m.err)
		return
	}
	p.Sink.Release(m.ticket)
	m.ticket.Released = true
	p.held.queue = append(p.held.queue, m)
	p.set.receipts.add(p, 1)
	if len(p.held.queue) == 1 {
		p.flushReceipts()
	}
}

// add counts a change in the number of a producer's held receipts. p.mu is held.
func (r *receipts) add(p *Producer, change int) {
	r.count.Add(int64(change))
	p.set.env.waitingReceipts.Add(int64(change))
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

// flushReceipts completes the sends at the head of the queue that need wait no longer. p.mu is held.
func (p *Producer) flushReceipts() {
	s, line := p.set, p.held.queue
	peerMarks, needed := s.replica.PeerMarks(), s.rules.Load().RemoteAcks
	sent := 0
	for _, a := range line {
		dropped := p.held.expired || p.leaseOver()
		if a.pendingReceipt != nil && !dropped {
			held, never := peerMarks.Confirm(*a.pendingReceipt, needed)
			if never != nil && !p.stopped {
				a.err = errcode.NotAllowed.Errorf("the message is stored in %s but has no receipt: policy remoteAcks of topic %s is %d, and %v", s.env.Region, s.name, needed, never)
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
	s.receipts.add(p, -sent)
}

// awaitsPeers reports whether any receipts are held, and limits their wait if the producer is closed. p.mu is held.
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

// sendReceipts is called after a change in what peers hold, or in how many of them a receipt needs.
func (s *Producers) sendReceipts() {
	s.receipts.mu.Lock()
	producers := slices.Collect(maps.Keys(s.receipts.producers))
	s.receipts.mu.Unlock()
	for _, p := range producers {
		p.mu.Lock()
		p.flushReceipts()
		p.unlockAndDrain()
	}
}

// leaseOver reports whether the producer is to get no more receipts, and have nothing more stored.
// That lasts, so that what its client sends again follows on from its last receipt. p.mu is held.
func (p *Producer) leaseOver() bool {
	if p.set.rules.Load().Failover.Lease.Over() {
		p.held.leaseOver = true
	}
	return p.held.leaseOver
}
