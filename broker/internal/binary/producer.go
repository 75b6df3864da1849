package binary

import (
	"context"
	"math"
	"sync"
	"sync/atomic"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/topic"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/wire/pb"
)

// PRODUCER and CLOSE_PRODUCER.

// noRequestID is the request id of a command that the broker starts.
const noRequestID = uint64(math.MaxUint64)

// producerTable handles the commands of one client's producers. An id is in it from PRODUCER until the producer is
// closed or evicted.
type producerTable struct {
	clientContext
	idTable[producer]
	closed recentIDs
}

func (ps *producerTable) detachAll() {
	for _, p := range ps.freeAll() {
		if p.attached != nil {
			p.attached.Close(func() {})
		}
	}
}

func (ps *producerTable) recheckPermissions() {
	for _, p := range ps.where(func(p *producer) bool { return p.attached != nil }) {
		if err := ps.session.checkPermission(p.permission); err != nil {
			ps.conn.logger.Info("closing a producer", "reason", err)
			p.attached.Evict()
		}
	}
}

// producer is a topic's producer as one connection knows it.
type producer struct {
	table         *producerTable
	conn          *conn
	id            uint64
	permission    requiredPermission
	failoverEpoch int             // encoded in the message ids of its receipts
	attached      *topic.Producer // nil while it is being opened; written under producerTable.mu
	cancelWait    func()          // ends its wait for the topic; under producerTable.mu

	// Set before attached.
	schemaVersion              []byte
	frameBudget, publishBudget *tenantUsage // its tenant's part of the server's budgets
	isReplicator               bool         // it is a Pulsar cluster's replicator

	pendingSends                     atomic.Int64 // messages
	dropping                         atomic.Bool  // its sends are discarded, from a refusal until it has opened again
	suspended                        atomic.Bool
	suspendedFor                     error // the answer to its next PRODUCER, and nil once that is given; under producerTable.mu
	warnedOfMarkers, warnedOfRefusal sync.Once

	// The read loop's own.
	corked     bool
	corrupt    bool // a message failed its checksum, and has not come again
	corruptSeq uint64
}

func (ps *producerTable) openProducer(command *pb.OpenProducer) {
	request := command.GetRequest()
	err := checkProperties("producer", command.GetProperties())
	if _, known := accessModes[command.GetAccess()]; !known {
		err = notSupported("the producer access mode " + command.GetAccess().String() + " is")
	}
	if err != nil {
		ps.conn.fail(request, err)
		return
	}
	p := &producer{
		table: ps, conn: ps.conn, id: command.GetProducer(), permission: mayProduce(command.GetTopic()),
		isReplicator: topic.IsReplicator(command.GetName()),
	}
	existing, err := ps.add(p)
	switch {
	case err != nil:
		ps.conn.fail(request, err)
	case existing != nil:
		existing.corrupt = false
		ps.conn.out.send(pb.Kind_PRODUCER_SUCCESS, producerSuccess(request, existing.attached, existing.schemaVersion))
	default:
		ps.requests.run(p.permission, func(err error) {
			ps.remove(p)
			ps.conn.fail(request, err)
		}, func(ctx context.Context) error { return p.open(ctx, command) })
	}
}

// add claims p's id, or returns the attached producer that has it.
func (ps *producerTable) add(p *producer) (*producer, error) {
	ps.mu.Lock()
	defer ps.mu.Unlock()
	switch existing := ps.entries[p.id]; {
	case existing != nil && existing.attached != nil:
		return existing, existing.resume()
	case existing != nil:
		return nil, errPending
	}
	return nil, ps.put(p.id, p)
}

func (p *producer) open(ctx context.Context, command *pb.OpenProducer) error {
	ps := p.table
	if name := command.GetInitialSubscription(); name != "" {
		if err := ps.session.authorize(ctx, maySubscribe(command.GetTopic(), name)); err != nil {
			return err
		}
	}
	t, err := ps.openTopic(ctx, p.permission.topic, true)
	if err != nil {
		return err
	}
	tenant := t.Name().Namespace.Tenant
	p.frameBudget, p.publishBudget = ps.server.frameBudget.usageOf(tenant), ps.server.publishBudget.usageOf(tenant)
	p.schemaVersion, err = ps.admitProducerSchema(ctx, t, command.GetSchema())
	if err != nil {
		return err
	}
	if name := command.GetInitialSubscription(); name != "" {
		if err := t.Subscriptions().Ensure(ctx, name); err != nil {
			return err
		}
	}
	p.failoverEpoch, err = ps.server.options.Lookup.FailoverEpoch(ctx, t.Name().Namespace)
	if err != nil {
		return err
	}
	attached, err := t.Producers().Add(ctx, topic.ProducerOptions{
		Name: command.GetName(), ID: p.id, Client: ps.describe(command.GetProperties()), Sink: p,
		Access: accessModes[command.GetAccess()], FormerEpoch: command.TopicEpoch, Attempt: command.GetAttempt(),
		Plaintext: command.Encrypted != nil && !command.GetEncrypted(),
	})
	if err == nil && attached.Waiting() {
		err = p.awaitExclusiveAccess(command.GetRequest(), attached)
	}
	if err != nil {
		return busyAs(errcode.ProducerBusy, err)
	}
	reply := producerSuccess(command.GetRequest(), attached, p.schemaVersion)

	// Answering under the lock keeps a CLOSE_PRODUCER from overtaking the answer.
	ps.mu.Lock()
	// recheckPermissions skips a producer that is not attached yet, so the permission is checked again here.
	err = ps.session.checkPermission(p.permission)
	if ps.entries[p.id] != p {
		err = errClosed
	}
	if err == nil {
		p.attached = attached
		ps.conn.out.send(pb.Kind_PRODUCER_SUCCESS, reply)
	}
	ps.mu.Unlock()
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

func (ps *producerTable) closeProducer(command *pb.ClientRequest) {
	request := command.GetRequest()
	if p := ps.get(command.GetClient()); p != nil && ps.remove(p) {
		p.attached.Finish()
		p.attached.Close(func() { ps.conn.succeed(request) })
	} else {
		ps.conn.succeed(request)
	}
}

// remove frees p's id, and reports whether p was attached until now.
func (ps *producerTable) remove(p *producer) bool {
	ps.mu.Lock()
	defer ps.mu.Unlock()
	if !ps.free(p.id, p) {
		return false
	}
	if p.cancelWait != nil {
		p.cancelWait()
	}
	ps.closed.add(p.id, time.Now(), ps.server.options.KeepAlive)
	return p.attached != nil
}

// Evicted makes the client look the topic up again, and resend what has no receipt.
func (p *producer) Evicted() {
	if p.table.remove(p) && !p.suspended.Load() {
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

var accessModes = map[pb.OpenProducer_Access]topic.Access{
	pb.OpenProducer_SHARED:                 topic.Shared,
	pb.OpenProducer_EXCLUSIVE:              topic.Exclusive,
	pb.OpenProducer_WAIT_FOR_EXCLUSIVE:     topic.WaitForExclusive,
	pb.OpenProducer_EXCLUSIVE_WITH_FENCING: topic.ExclusiveWithFencing,
}

// awaitExclusiveAccess tells the client that it is in line, after which it has no deadline. The request
// still counts as under way, which bounds how many wait.
func (p *producer) awaitExclusiveAccess(request uint64, waiting *topic.Producer) error {
	ps := p.table
	ctx, cancel := context.WithCancel(ps.conn.ctx)
	defer cancel()
	ps.mu.Lock()
	p.cancelWait = cancel
	if ps.entries[p.id] != p {
		cancel()
	}
	ps.mu.Unlock()
	ps.conn.out.send(pb.Kind_PRODUCER_SUCCESS, &pb.ProducerOpened{
		Request: &request, Name: &waiting.Name, LastSequence: new(int64(-1)), SchemaVersion: []byte{}, Ready: new(false),
	})
	return waiting.Await(ctx)
}
