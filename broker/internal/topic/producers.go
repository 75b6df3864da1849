package topic

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/dedup"
	"github.com/geminga-mq/geminga/broker/internal/dispatch"
	"github.com/geminga-mq/geminga/broker/internal/rules"
	"github.com/geminga-mq/geminga/broker/internal/throttle"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/wire"
	"github.com/geminga-mq/geminga/storage"
)

// Producers are the producers of one topic. At most one of each name is attached, and none beside an exclusive one.
type Producers struct {
	*resources
	backlog   *backlog
	in        dispatch.Meter
	writes    writeMeter
	rate      throttle.Throttle
	throttles throttle.Chain // rate and the tenant's bandwidth
	receipts  receipts

	unsplittableBatches atomic.Int64

	mu       sync.Mutex
	attached map[string]*Producer // nil while there is none
	access   exclusiveAccess
}

// Add attaches a producer. Its name must not be in use by a live client.
func (s *Producers) Add(ctx context.Context, o ProducerOptions) (*Producer, error) {
	if len(o.Name) > maxProducerName {
		return nil, errcode.Invalid.Errorf("the producer name is %d bytes long, and the limit is %d", len(o.Name), maxProducerName)
	}
	if o.Name == "" {
		o.Name = dedup.GenerateName(s.env.Region)
	}
	if err := s.log.Writable(); err != nil {
		return nil, errcode.Unavailable.Errorf("topic %s takes no messages for now: %v", s.name, err)
	}
	if err := s.awaitPeers(ctx); err != nil {
		return nil, errcode.Unavailable.Errorf("topic %s takes no messages yet: %v", s.name, err)
	}
	p := &Producer{ProducerOptions: o, set: s, appender: s.log.NewAppender()}
	p.appendCallback = p.onAppended
	for {
		other, displaced, err := s.register(p)
		for _, loser := range displaced {
			loser.drainDetached(loser.Sink.Evicted)
		}
		if err == nil {
			break
		}
		if other == nil {
			return nil, err
		}
		// A client that lost its connection may be back before we noticed.
		alive := other.Sink.Alive(ctx)
		if ctx.Err() != nil {
			return nil, errcode.Unavailable.Errorf("producer %q is still attached to %s", other.Name, s.name)
		}
		if alive && s.has(other) {
			return nil, err
		}
	}
	if p.Access != Shared && !p.Waiting() {
		if err := p.activateExclusive(ctx); err != nil {
			return nil, err
		}
	}
	if !p.Waiting() {
		if err := p.startDeduplicating(ctx); err != nil {
			p.Close(func() {})
			return nil, err
		}
	}
	return p, nil
}

// awaitPeers returns once a new message can overtake none that another region has for this one.
func (s *Producers) awaitPeers(ctx context.Context) error {
	if f := s.rules.Load().Failover; f.Automatic && f.Refusal(s.name) == nil {
		if err := s.replica.AwaitCatchUp(ctx, f.Lease); err != nil {
			return err
		}
	}
	return s.replica.AwaitOrigin(ctx)
}

// register adds p. A refusal that is because of another producer counts only if that one's client is still alive.
func (s *Producers) register(p *Producer) (other *Producer, displaced []*Producer, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.admit(p); err != nil {
		return nil, nil, err
	}
	if other, err := s.checkAccess(p); err != nil {
		return other, nil, err
	}
	if p.Access != Shared {
		return nil, s.registerExclusive(p), nil
	}
	if holder := s.attached[p.Name]; holder != nil {
		return holder, nil, errcode.Busy.Errorf("producer %q is already attached to %s, from %s", p.Name, s.name, holder.Client.Address)
	}
	if limit := s.rules.Load().MaxProducers; rules.LimitReached(len(s.attached), limit) {
		return nil, nil, errcode.Busy.Errorf("topic %s has reached its max producers limit of %d (policy maxProducersPerTopic)", s.name, limit)
	}
	s.attach(p)
	return nil, nil, nil
}

// attach takes p on. s.mu is held.
func (s *Producers) attach(p *Producer) {
	if s.attached == nil {
		s.attached = map[string]*Producer{}
	}
	s.attached[p.Name] = p
}

// admit returns why p is kept away whoever else is there, if it is. s.mu is held.
func (s *Producers) admit(p *Producer) error {
	if err := s.checkAdmitting(); err != nil {
		return err
	}
	if p.Plaintext && s.rules.Load().Encrypted {
		return s.errNotEncrypted()
	}
	if err := s.CheckAllowed(); err != nil {
		return err
	}
	// A name that deduplication knows costs no more memory.
	if err := s.footprint.CheckNewProducerName(); err != nil && s.rules.Load().Deduplicate && !s.log.Producers.Knows(p.Name) {
		return err
	}
	s.scanHandle.MarkActive()
	return s.footprint.ChargeClient(p.Client.Footprint(p.Name), len(s.attached) == 0)
}

// CheckAllowed returns why a policy keeps every producer away, if one does.
func (s *Producers) CheckAllowed() error {
	r := s.rules.Load()
	switch {
	case !r.Served:
		return rules.ErrNotServed(s.name.Namespace, s.env.Region)
	case r.System:
		return errcode.NotAllowed.Errorf("topic %s is written by the brokers, and clients may only read it", s.name)
	case s.Terminated():
		return errcode.Terminated.Errorf("topic %s has been terminated", s.name)
	case r.ReadOnly != "":
		return errcode.NotAllowed.Errorf("%s", r.ReadOnly)
	}
	return cmp.Or(s.tenant.CheckProducersAllowed(), s.footprint.CheckMessages(), s.checkRemoteAckPeers(r), s.backlog.checkQuota(r, true))
}

// checkMessage applies the policies on a producer's message. Copies from other regions have passed them there.
func (s *Producers) checkMessage(r *rules.Rules, metadata *wire.Metadata, size int) error {
	switch {
	// Clients cut chunks by the node's limit, and are not told of the topic's.
	case r.MaxMessageSize > 0 && size > r.MaxMessageSize && metadata.Chunks < 2:
		return errcode.Exceeded.Errorf("the message is %d bytes long, and policy maxMessageSize of topic %s allows %d", size, s.name, r.MaxMessageSize)
	case r.Encrypted && !metadata.Encrypted:
		return s.errNotEncrypted()
	}
	// Both times are by the producer's clock, so it does not matter if that is wrong.
	if limit := r.MaxDelay.Milliseconds(); r.MaxDelay != 0 && metadata.DeliverAt > 0 && metadata.DeliverAt-max(metadata.PublishTime, 0) > limit {
		return errcode.Exceeded.Errorf("Exceeds max allowed delivery delay of %d milliseconds", limit) // programs compare Pulsar's words
	}
	return nil
}

func (s *Producers) errNotEncrypted() error {
	return errcode.NotAllowed.Errorf("topic %s takes only encrypted messages (policy encryptionRequired)", s.name)
}

// forward sends a producer's entry to the peers that it is for, and makes it one that the log need not number.
func (s *Producers) forward(r *rules.Rules, e *storage.Entry) {
	for _, region := range r.ForwardTo {
		if !e.Local && (e.ReplicateTo == nil || slices.Contains(e.ReplicateTo, region)) {
			s.env.Forward(region, s.name, e.Data)
		}
	}
	e.Local, e.ReplicateTo = true, nil
}

func (s *Producers) has(p *Producer) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.attached[p.Name] == p
}

func (s *Producers) unregister(p *Producer) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.attached[p.Name] != p {
		return false
	}
	s.detach(p)
	return true
}

// All returns the attached producers, in no order.
func (s *Producers) All() []*Producer {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Collect(maps.Values(s.attached))
}

// Writing reports whether a producer is attached, or a closed one's messages may yet be stored.
func (s *Producers) Writing() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.attached)+s.access.draining > 0
}

func (s *Producers) EvictAll() {
	for _, p := range s.All() {
		p.Evict()
	}
}

// evictOverLimit closes the producers that came last, as far as there are more than the rules allow.
func (s *Producers) evictOverLimit(r *rules.Rules) {
	_, surplus := splitAtLimit(s.All(), r.MaxProducers, func(p *Producer) time.Time { return p.Client.Since })
	for _, p := range surplus {
		p.Evict()
	}
}

func splitAtLimit[T any](clients []T, limit int, since func(T) time.Time) (within, beyond []T) {
	if limit <= 0 || len(clients) <= limit {
		return clients, nil
	}
	slices.SortFunc(clients, func(a, b T) int { return since(a).Compare(since(b)) })
	return clients[:limit], clients[limit:]
}
