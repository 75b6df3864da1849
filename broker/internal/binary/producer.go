package binary

import (
	"context"
	"math"
	"sync"
	"sync/atomic"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/topic"
	"github.com/geminga-mq/geminga/internal/wire/pb"
)

// PRODUCER and CLOSE_PRODUCER.

// noRequestID is the request id of a command that the broker starts.
const noRequestID = uint64(math.MaxUint64)

// producer is a topic's producer as one connection knows it.
type producer struct {
	conn          *conn
	id            uint64
	permission    requiredPermission
	failoverEpoch int             // encoded in the message ids of its receipts
	attached      *topic.Producer // nil while it is being opened; written under conn.mu
	cancelWait    func()          // ends its wait for the topic; under conn.mu

	// Set before attached.
	schemaVersion              []byte
	frameBudget, publishBudget *tenantUsage // its tenant's part of the server's budgets
	isReplicator               bool         // it is a Pulsar cluster's replicator

	pendingSends                     atomic.Int64 // messages
	dropping                         atomic.Bool  // its sends are discarded, from a refusal until it has opened again
	suspension                       atomic.Pointer[suspension]
	warnedOfMarkers, warnedOfRefusal sync.Once

	// The read loop's own.
	corrupt    bool // a message failed its checksum, and has not come again
	corruptSeq uint64
}

func (c *conn) openProducer(command *pb.OpenProducer) {
	request := command.GetRequest()
	if _, known := accessModes[command.GetAccess()]; !known {
		c.fail(request, notSupported("the producer access mode "+command.GetAccess().String()+" is"))
		return
	}
	if err := checkProperties("producer", command.GetProperties()); err != nil {
		c.fail(request, err)
		return
	}
	p := &producer{
		conn: c, id: command.GetProducer(), permission: mayProduce(command.GetTopic()),
		isReplicator: topic.IsReplicator(command.GetName()),
	}
	existing, attached, err := c.addProducer(p)
	if err != nil {
		c.fail(request, err)
		return
	}
	if attached != nil {
		existing.corrupt = false
		c.out.send(pb.Kind_PRODUCER_SUCCESS, producerSuccess(request, attached, existing.schemaVersion))
		return
	}
	c.runAsync(p.permission, func(err error) {
		c.removeProducer(p)
		c.fail(request, err)
	}, func(ctx context.Context) error { return p.open(ctx, command) })
}

// addProducer claims p's id, or returns the attached producer that has it.
func (c *conn) addProducer(p *producer) (*producer, *topic.Producer, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch existing := c.producers[p.id]; {
	case existing != nil && existing.attached != nil:
		return existing, existing.attached, existing.resume()
	case existing != nil:
		return nil, nil, errPending
	case len(c.producers) >= maxAttached:
		return nil, nil, errTooMany
	}
	if err := c.server.acquireClientSlot(); err != nil {
		return nil, nil, err
	}
	c.producers[p.id] = p
	return nil, nil, nil
}

func (p *producer) open(ctx context.Context, command *pb.OpenProducer) error {
	c := p.conn
	if name := command.GetInitialSubscription(); name != "" {
		if err := c.authorize(ctx, maySubscribe(command.GetTopic(), name)); err != nil {
			return err
		}
	}
	t, err := c.openTopic(ctx, command.GetTopic(), true)
	if err != nil {
		return err
	}
	tenant := t.Name().Namespace.Tenant
	p.frameBudget, p.publishBudget = c.server.frameBudget.usageOf(tenant), c.server.publishBudget.usageOf(tenant)
	p.schemaVersion, err = c.admitProducerSchema(ctx, t, command.GetSchema())
	if err != nil {
		return err
	}
	if name := command.GetInitialSubscription(); name != "" {
		if err := t.EnsureSubscription(ctx, name); err != nil {
			return err
		}
	}
	p.failoverEpoch, err = c.server.options.Topics.FailoverEpoch(ctx, t.Name().Namespace)
	if err != nil {
		return err
	}
	attached, err := t.AddProducer(ctx, topic.ProducerOptions{
		Name: command.GetName(), ID: p.id, Client: c.client(command.GetProperties()), Sink: p,
		Access: accessModes[command.GetAccess()], FormerEpoch: command.TopicEpoch, Attempt: command.GetAttempt(),
		Plaintext: command.Encrypted != nil && !command.GetEncrypted(),
	})
	if err == nil && attached.Waiting() {
		err = p.awaitExclusiveAccess(command.GetRequest(), attached)
	}
	if err != nil {
		return busyAs(pb.Code_PRODUCER_BUSY, err)
	}
	reply := producerSuccess(command.GetRequest(), attached, p.schemaVersion)

	// Answering under the lock keeps a CLOSE_PRODUCER from overtaking the answer.
	c.mu.Lock()
	// recheckPermissions skips a producer that is not attached yet, so the permission is checked again here.
	if err = c.checkPermission(p.permission); c.producers[p.id] != p {
		err = errClosed
	}
	if err == nil {
		p.attached = attached
		c.out.send(pb.Kind_PRODUCER_SUCCESS, reply)
	}
	c.mu.Unlock()
	if err != nil {
		attached.Close(func() {})
	}
	return err
}

func producerSuccess(request uint64, p *topic.Producer, schemaVersion []byte) *pb.ProducerOpened {
	// Even a shared producer is told an epoch: by naming it later, its client shows that it has been attached before.
	return &pb.ProducerOpened{
		Request: &request, Name: &p.Name, LastSequence: new(p.LastSequence()), SchemaVersion: schemaVersion,
		TopicEpoch: new(p.Epoch()),
	}
}

func (c *conn) closeProducer(command *pb.ClientRequest) {
	request := command.GetRequest()
	c.mu.Lock()
	p := c.producers[command.GetClient()]
	c.mu.Unlock()
	if p != nil && c.removeProducer(p) {
		p.attached.Finish()
		p.attached.Close(func() { c.succeed(request) })
	} else {
		c.succeed(request)
	}
}

// removeProducer frees p's id, and reports whether p was attached until now.
func (c *conn) removeProducer(p *producer) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.producers[p.id] != p {
		return false
	}
	delete(c.producers, p.id)
	c.server.releaseClientSlots(1)
	if p.cancelWait != nil {
		p.cancelWait()
	}
	c.closedProducers.add(p.id, time.Now(), c.server.options.KeepAlive)
	return p.attached != nil
}

// Evicted makes the client look the topic up again, and resend what has no receipt.
func (p *producer) Evicted() {
	if p.conn.removeProducer(p) && p.suspension.Load() == nil {
		p.conn.out.send(pb.Kind_CLOSE_PRODUCER, &pb.ClientRequest{Client: &p.id, Request: new(noRequestID)})
	}
}

func (p *producer) Alive(ctx context.Context) bool { return p.conn.probeLiveness(ctx) }

// recentIDs remembers ids for some time, in two generations so that it needs no timer.
type recentIDs struct {
	older, newer map[uint64]time.Time
	since        time.Time
}

func (r *recentIDs) add(id uint64, now time.Time, keep time.Duration) {
	if now.Sub(r.since) > keep || len(r.newer) >= maxAttached {
		r.older, r.newer, r.since = r.newer, map[uint64]time.Time{}, now
	}
	r.newer[id] = now
}

func (r *recentIDs) has(id uint64) bool { return !r.newer[id].IsZero() || !r.older[id].IsZero() }

func (r *recentIDs) remove(id uint64) {
	delete(r.newer, id)
	delete(r.older, id)
}

// within reports whether an id was added less than so long ago.
func (r *recentIDs) within(id uint64, age time.Duration) bool {
	return time.Since(r.newer[id]) < age || time.Since(r.older[id]) < age
}
