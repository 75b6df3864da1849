package binary

import (
	"context"
	"errors"
	"fmt"
	"math"
	"sync"
	"sync/atomic"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/topic"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/internal/wire"
	"github.com/geminga-mq/geminga/internal/wire/pb"
	"github.com/geminga-mq/geminga/storage"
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
	if pb.OpenProducer_Access_name[int32(command.GetAccess())] == "" {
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
		Access: topic.Access(command.GetAccess()), FormerEpoch: command.TopicEpoch, Attempt: command.GetAttempt(),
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
		TopicEpoch: new(p.Epoch),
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

// SEND and its answers, which go out in the order of the sends.

// deliveryHeadroom is the part of a frame's overhead that a message may not use.
// It is for the MESSAGE command and replicated_from: a consumer would drop its
// connection on every attempt to deliver a frame above the limit.
const deliveryHeadroom = 2 << 10

// A consumer sets memory and permits aside by what a batch claims, before it reads it. The claims of a small one do no harm.
const (
	smallBatch            = 1000
	minBatchedMessageSize = 6 // the bytes of an empty message
	maxInflated           = 256 << 20
)

var (
	errChecksum = errcode.BadChecksum.Wrap(wire.ErrChecksum)
	// errMarker completes the send of a marker from Pulsar's replicator, which is not stored. It gets a duplicate's
	// receipt, since after an error the replicator would resend it and all that follows.
	errMarker = errors.New("markers are not stored")
)

func (ps *producerTable) send(frame wire.Frame) error {
	command, err := wire.ParseSend(frame.Body)
	if err != nil {
		return err
	}
	p, err := ps.forSend(command.Producer)
	if p == nil || p.dropping.Load() {
		return err
	}

	message, intact := frame.Message, true
	if wire.HasChecksum(message) {
		intact = wire.Verify(message) == nil
	} else {
		message = wire.AppendChecksummed(nil, message)
	}
	var metadata wire.Metadata
	if intact {
		metadata, err = wire.ScanMetadata(message)
	}
	if err != nil {
		return err
	}

	// Storing what was sent after a corrupt message would put it ahead of that
	// message's resend. Chunks share a sequence id, and are resent from the first.
	if p.corrupt && (command.Sequence > p.corruptSeq || metadata.Chunk > 0) {
		p.attached.Evict()
		return nil
	}
	ticket := topic.SendTicket{
		Sequence: command.Sequence, HighestSequence: command.HighestSequence, Size: len(message),
		PublishTime: metadata.PublishTime,
	}
	if err := p.waitForPublishRate(); err != nil {
		return err
	}
	if err := ps.intake.reservePublishBuffer(p.publishBudget, ticket.Size); err != nil {
		return err
	}
	p.corrupt, p.corruptSeq = !intact, command.Sequence
	p.pendingSends.Add(1)
	ps.intake.cork(p)
	if !p.publish(command, ticket, message, &metadata, intact) && p.stopsAtRefusal() {
		p.dropping.Store(true)
	}
	return nil
}

// publish reports false if the message is refused.
func (p *producer) publish(command wire.Send, ticket topic.SendTicket, message []byte, metadata *wire.Metadata, intact bool) bool {
	if !intact {
		p.attached.Refuse(ticket, errChecksum)
		return false
	}
	if metadata.Marker && p.isReplicator {
		p.warnedOfMarkers.Do(func() {
			p.conn.logger.Warn("a Pulsar cluster sends markers of replicated subscriptions, whose positions are not followed here",
				"producer", p.attached.Name, "topic", p.permission.subject)
		})
		p.attached.Refuse(ticket, errMarker)
		return true
	}
	if err := p.table.checkMessage(command, metadata, len(message)); err != nil {
		p.attached.Refuse(ticket, err)
		return false
	}
	return p.attached.Publish(ticket, message, metadata)
}

// forSend returns the producer of a SEND. It returns nothing for one that was
// closed lately, whose client may not know that yet.
func (ps *producerTable) forSend(id uint64) (*producer, error) {
	ps.mu.Lock()
	defer ps.mu.Unlock()
	switch p := ps.entries[id]; {
	case p != nil && p.attached != nil:
		return p, nil
	case ps.closed.has(id):
		return nil, nil
	}
	return nil, fmt.Errorf("%w: SEND for producer %d, which is not attached", wire.ErrMalformed, id)
}

func (ps *producerTable) checkMessage(command wire.Send, metadata *wire.Metadata, size int) error {
	switch limit := ps.server.options.MaxMessageSize; {
	case size > limit+wire.FrameOverhead-deliveryHeadroom:
		return errcode.NotAllowed.Errorf("the message is %d bytes long, and the limit is %d", size, limit)
	case command.Transactional:
		return errTransactions
	case metadata.Count > smallBatch && int64(metadata.Count)*minBatchedMessageSize > metadata.PlainSize:
		return errcode.NotAllowed.Errorf("the batch claims %d messages, which its %d bytes cannot hold", metadata.Count, metadata.PlainSize)
	case metadata.Count > 1 && metadata.PlainSize > maxInflated:
		return errcode.NotAllowed.Errorf("the batch claims to inflate to %d bytes, and the limit is %d", metadata.PlainSize, maxInflated)
	case len(metadata.ReplicateTo) > maxReplicateTo:
		return errcode.NotAllowed.Errorf("the message is addressed to %d regions, and the limit is %d", len(metadata.ReplicateTo), maxReplicateTo)
	case metadata.Marker:
		return notSupported("marker messages are")
	}
	return nil
}

func (p *producer) OnSendComplete(ticket topic.SendTicket, at storage.Position, err error) {
	suspended := p.suspended.Load()
	p.pendingSends.Add(-1)
	if errors.Is(err, errMarker) {
		at, err = storage.Position{Ledger: -1, Entry: -1}, nil
	}
	switch {
	case suspended:
	case err == nil:
		at = at.WithFailoverEpoch(p.failoverEpoch)
		receipt := wire.Receipt{
			Producer: p.id, Sequence: ticket.Sequence, HighestSequence: ticket.HighestSequence,
			Ledger: at.Ledger, Entry: at.Entry,
		}
		p.conn.out.reply(receipt.Append)
	case !errors.Is(err, topic.ErrDropped):
		p.sendError(ticket, err)
	}
	if !ticket.Released {
		p.Release(ticket)
	}
}

func (p *producer) Release(ticket topic.SendTicket) {
	p.table.intake.releasePublishBuffer(p.publishBudget, ticket.Size)
}

// waitForPublishRate keeps the socket unread while the producer is beyond its rate.
func (p *producer) waitForPublishRate() error {
	pause := p.attached.Pause()
	if pause == 0 {
		return nil
	}
	p.table.intake.uncork()
	c := p.conn
	c.paused.Store(true)
	defer c.paused.Store(false)
	for pinged := time.Now(); pause > 0; pause = p.attached.Pause() {
		if !tasks.Sleep(c.ctx, pause) {
			return c.ctx.Err()
		}
		// The client's own pings go unanswered meanwhile, and it would take us for
		// dead. Writing is also the only way left to find out that it has hung up.
		if time.Since(pinged) > c.keepAlive/2 {
			pinged = time.Now()
			c.ping()
		}
	}
	return nil
}

// How a client is told that a message is refused. Only the Java client fails that send on NOT_ALLOWED and goes on.
//
// The C++ client drops its connection on any SEND_ERROR but CHECKSUM_ERROR, and sends the message again without end.
// On that code it fails the one send.
//
// The Go client has no way to fail one send. On NOT_ALLOWED it stops listening for receipts, and on any other code it drops
// its connection. But if it is told, as it reconnects, that a quota is exceeded, it fails all that has no receipt and goes on.
// So its producer is suspended: what it sent after the refused message is not stored, and it is closed and then told that.
//
// Pulsar's replicator would go on after a failed send and come back to it later, when it would look like a duplicate. It is
// suspended too, but told to try again: the stream waits at that message.

// cppErrorWindow is the age up to which a C++ client is taken to be still waiting for a message's answer.
// It crashes on a CHECKSUM_ERROR for one that has timed out, if it has sent another since.
const cppErrorWindow = time.Second

func (p *producer) sendError(ticket topic.SendTicket, reason error) {
	failure := &pb.SendFailure{
		Producer: &p.id, Sequence: new(max(ticket.Sequence, ticket.HighestSequence)), Code: codeOf(reason),
		Reason: new(reason.Error()),
	}
	switch {
	case p.isReplicator:
		p.warnedOfRefusal.Do(func() {
			p.conn.logger.Warn("replication from a Pulsar cluster waits at a message that is refused", "topic", p.permission.subject, "reason", reason)
		})
		p.suspend(errcode.Unavailable.Wrap(reason))
	case p.conn.uses(cppLibrary) && time.Since(time.UnixMilli(ticket.PublishTime)) < cppErrorWindow:
		failure.Sequence, failure.Code = &ticket.Sequence, pb.Code_CHECKSUM_ERROR.Enum()
		p.conn.out.send(pb.Kind_SEND_ERROR, failure)
	case !p.conn.uses(cppLibrary) && !p.conn.uses(goLibrary):
		p.conn.out.send(pb.Kind_SEND_ERROR, failure)
	case failure.GetCode() == pb.Code_CHECKSUM_ERROR: // it is to be sent again
		p.suspend(errcode.Unavailable.Wrap(reason))
	default:
		p.suspend(errcode.QuotaRejectProducer.Wrap(reason))
	}
}

// stopsAtRefusal reports whether a refusal goes for all that the client has sent since.
func (p *producer) stopsAtRefusal() bool { return p.isReplicator || p.conn.uses(goLibrary) }

// suspend sends CLOSE_PRODUCER. The producer stays attached, so that it keeps its name and its access.
func (p *producer) suspend(reason error) {
	ps := p.table
	ps.mu.Lock()
	defer ps.mu.Unlock()
	p.dropping.Store(true)
	p.suspended.Store(true)
	p.suspendedFor = reason
	if ps.entries[p.id] == p {
		ps.conn.out.send(pb.Kind_CLOSE_PRODUCER, &pb.ClientRequest{Client: &p.id, Request: new(noRequestID)})
	}
}

// resume takes a PRODUCER for a producer that is attached, and returns why it is refused, if it is. producerTable.mu is held.
func (p *producer) resume() error {
	if !p.dropping.Load() {
		return nil
	}
	// Until its earlier sends are answered, the client would take those answers for the ones to its next sends.
	if !p.suspended.Load() || p.pendingSends.Load() > 0 {
		return errPending
	}
	if reason := p.suspendedFor; reason != nil {
		p.suspendedFor = nil
		return reason
	}
	p.suspended.Store(false)
	p.dropping.Store(false)
	return nil
}
