package websocket

import (
	"bufio"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"time"

	"google.golang.org/protobuf/proto"

	frontend "github.com/geminga-mq/geminga/broker/internal/binary"
	"github.com/geminga-mq/geminga/broker/internal/lookup"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/internal/version"
	"github.com/geminga-mq/geminga/internal/wire"
	"github.com/geminga-mq/geminga/internal/wire/pb"
)

const (
	// maxPartitions bounds a socket's broker connections.
	maxPartitions = 256
	// partitionPollInterval is how often a partitioned topic is looked at for new partitions.
	partitionPollInterval = 5 * time.Second

	// An upgrade waits out a takeover. A socket that is open waits longer.
	attachTimeout, reattachTimeout = 25 * time.Second, 2 * time.Minute
	minRetryDelay, maxRetryDelay   = 20 * time.Millisecond, time.Second
)

// attachment is a producer or a consumer on one partition.
type attachment interface {
	// open attaches it through a new broker connection.
	open(*brokerConn) error
	// serve returns once the broker connection has failed, or the session has ended.
	serve(*brokerConn) error
}

// partitionSet keeps an attachment on each partition of a topic, or on that topic if it has none.
type partitionSet[A attachment] struct {
	session *session
	topic   names.Topic
	// build is told whether the partition was added after the session began.
	build func(name names.Topic, late bool) A

	mu    sync.Mutex
	all   []A
	ready int // the first so many have been attached
}

// list leaves out the partitions that are being added.
func (p *partitionSet[A]) list() []A {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.all[:p.ready]
}

// begun includes them: one may be delivering while another is still waited for.
func (p *partitionSet[A]) begun() []A {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.all
}

// count asks this node's own binary frontend, which also creates the topic if policy says that it is to be partitioned.
func (p *partitionSet[A]) count() (int, error) {
	s := p.session
	var reply pb.PartitionsReply
	bc, err := s.connect(false, func(context.Context) (string, error) { return s.Node.Self().Name, nil }, func(bc *brokerConn) error {
		err := bc.call(pb.Kind_PARTITIONED_METADATA, &pb.Partitions{
			Topic: new(p.topic.String()), Request: soleID,
		}, pb.Kind_PARTITIONED_METADATA_RESPONSE, &reply)
		if err == nil && reply.GetFailed() {
			err = s.refused(reply.GetCode(), reply.GetReason())
		}
		return err
	})
	if err != nil {
		return 0, err
	}
	bc.close()
	return int(reply.GetCount()), nil
}

// attach returns once all are attached, and keeps them so.
func (p *partitionSet[A]) attach() error {
	count, err := p.count()
	if err != nil {
		return err
	}
	return p.attachCounted(count)
}

func (p *partitionSet[A]) attachCounted(count int) error {
	if count == 0 {
		return p.add([]names.Topic{p.topic}, false)
	}
	if err := p.grow(count, false); err != nil {
		return err
	}
	s := p.session
	s.spawn(func() error {
		for tasks.Sleep(s.ctx, partitionPollInterval) {
			// If the topic has gone, its partitions say so.
			if count, err := s.Directory.Partitions(s.ctx, p.topic); err == nil {
				if err := p.grow(count, true); err != nil {
					return err
				}
			}
		}
		return nil
	})
	return nil
}

func (p *partitionSet[A]) grow(count int, late bool) error {
	if count > maxPartitions {
		return badInput(0, "a socket takes at most %d partitions, and %s has %d: connect to them one by one", maxPartitions, p.topic, count)
	}
	var added []names.Topic
	for i := len(p.list()); i < count; i++ {
		added = append(added, p.topic.WithPartition(i))
	}
	return p.add(added, late)
}

func (p *partitionSet[A]) add(added []names.Topic, late bool) (err error) {
	if err := p.session.buffer.addConns(len(added)); err != nil {
		return err
	}
	opened := make(chan error, len(added))
	for _, name := range added {
		a := p.build(name, late)
		p.mu.Lock()
		p.all = append(p.all, a)
		p.mu.Unlock()
		p.session.spawn(func() error { return p.session.keepAttached(name, a, late, opened) })
	}
	for range added {
		if err := <-opened; err != nil {
			return err
		}
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.ready = len(p.all)
	return nil
}

// keepAttached serves an attachment wherever its topic goes, until the session ends. It reports how the first attempt went.
func (s *session) keepAttached(name names.Topic, a attachment, patient bool, opened chan<- error) error {
	owner := func(ctx context.Context) (string, error) {
		to, err := s.Lookup.Resolve(ctx, lookup.Request{Topic: name})
		if to.Redirect {
			return "", errElsewhere(to.Name)
		}
		return to.Name, s.refusedHere(err)
	}
	bc, err := s.connect(patient, owner, a.open)
	opened <- err
	if err != nil {
		return nil
	}
	for err == nil {
		_ = a.serve(bc) // attaching again tells whether the cause lasts
		bc.close()
		if !tasks.Sleep(s.ctx, minRetryDelay) {
			return nil
		}
		bc, err = s.connect(true, owner, a.open)
	}
	return err
}

// connect dials a node and opens something there, trying again while that may help.
func (s *session) connect(patient bool, locate func(context.Context) (string, error), open func(*brokerConn) error) (bc *brokerConn, err error) {
	limit := attachTimeout
	if patient {
		limit = reattachTimeout
	}
	ctx, cancel := context.WithTimeout(s.ctx, limit)
	defer cancel()
	temporary := func(err error) bool {
		p, told := errors.AsType[*clientError](err)
		return !told || p.retryable && patient
	}
	err = tasks.RetryIf(ctx, tasks.Backoff{Min: minRetryDelay, Max: maxRetryDelay}, temporary, func() error {
		bc, err = s.dial(ctx, locate, open)
		return err
	})
	if err != nil && temporary(err) {
		err = fmt.Errorf("cannot attach: %w", err)
	}
	return bc, err
}

const (
	protocolVersion = 21
	livenessPause   = 500 * time.Millisecond
	// closeGracePeriod is how long an owner has to confirm that a consumer is closed.
	closeGracePeriod = 2 * time.Second
)

// soleID is the id of a broker connection's one producer or consumer, and of its one request at a time.
var soleID = new(uint64(1))

var errDetached = errors.New("the topic's owner has closed it")

// brokerConn is a connection to a node's binary frontend. One goroutine reads it, and any may write: a
// socket does not interleave writes.
type brokerConn struct {
	session *session
	socket  net.Conn
	in      *bufio.Reader
	limit   int // on a message, as the node has named it
	watcher *tasks.Group
}

// dial connects to the node that locate names with the session's credentials, and has open attach something there.
// ctx bounds only that.
func (s *session) dial(ctx context.Context, locate func(context.Context) (string, error), open func(*brokerConn) error) (*brokerConn, error) {
	node, err := locate(ctx)
	if err != nil {
		return nil, err
	}
	conn, err := s.Node.Dial(ctx, node, frontend.RelayService)
	if err != nil {
		return nil, err
	}
	bc := &brokerConn{session: s, socket: gather(conn), in: bufio.NewReader(conn), watcher: tasks.NewGroup()}
	established := context.AfterFunc(ctx, bc.abort)
	// A node that is paused or cut off never closes the connection.
	bc.watcher.Every(livenessPause, func(context.Context) {
		if !s.Node.Alive(node) {
			bc.abort()
		}
	})
	var connected pb.Connected
	err = bc.call(pb.Kind_CONNECT, &pb.Connect{
		ClientVersion: new("Geminga-WebSocket-" + version.String()), Protocol: new(int32(protocolVersion)),
		Method: &s.Credentials.Method, Secret: []byte(s.Credentials.Secret), OnBehalfOf: &s.Credentials.CertificateName,
	}, pb.Kind_CONNECTED, &connected)
	if err == nil {
		bc.limit = int(connected.GetMaxMessageSize())
		// While the client is slow, the node's pings lie unread behind messages.
		bc.watcher.Every(s.KeepAlive/2, func(context.Context) { bc.send(pb.Kind_PONG, nil, nil) })
		err = open(bc)
	}
	if !established() && err == nil {
		err = ctx.Err()
	}
	if err != nil {
		bc.close()
		return nil, err
	}
	return bc, nil
}

// abort fails every read and write. It does not block.
func (bc *brokerConn) abort() { _ = bc.socket.SetDeadline(time.Unix(1, 0)) }

func (bc *brokerConn) close() {
	bc.abort()
	bc.watcher.Stop()
	bc.socket.Close()
}

// send has no error to return: a failure shows when the broker connection is read.
func (bc *brokerConn) send(kind pb.Kind, command proto.Message, message []byte) {
	if _, err := bc.socket.Write(wire.AppendFrame(nil, kind, command, message)); err != nil {
		bc.abort()
	}
}

// peek waits for a frame, and returns its size.
func (bc *brokerConn) peek() (int, error) {
	head, err := bc.in.Peek(4)
	if err != nil {
		return 0, err
	}
	return 4 + int(binary.BigEndian.Uint32(head)), nil
}

// read returns the next frame, which is the caller's to keep.
func (bc *brokerConn) read() (wire.Frame, error) {
	size, err := bc.peek()
	if err != nil {
		return wire.Frame{}, err
	}
	whole := make([]byte, size)
	if _, err := io.ReadFull(bc.in, whole); err != nil {
		return wire.Frame{}, err
	}
	frame, err := wire.ParseFrame(whole[4:])
	switch frame.Kind {
	case pb.Kind_PING:
		// The node asks when another client wants our place, which a session that has ended gives up.
		if bc.session.ctx.Err() == nil {
			bc.send(pb.Kind_PONG, nil, nil)
		}
	case pb.Kind_CLOSE_PRODUCER, pb.Kind_CLOSE_CONSUMER:
		err = errDetached
	case pb.Kind_ERROR:
		var failure pb.Failure
		if err = frame.Decode(&failure); err == nil {
			err = bc.session.refused(failure.GetCode(), failure.GetReason())
		}
	}
	return frame, err
}

// call sends a command, and reads until its answer comes.
func (bc *brokerConn) call(kind pb.Kind, command proto.Message, answerKind pb.Kind, answer proto.Message) error {
	bc.send(kind, command, nil)
	for {
		frame, err := bc.read()
		if err != nil {
			return err
		}
		if frame.Kind == answerKind {
			return frame.Decode(answer)
		}
		if frame.Kind == pb.Kind_MESSAGE {
			return fmt.Errorf("a message came before the answer to %v", kind)
		}
	}
}

// properties tell the topic's stats who is behind the broker connection.
func (s *session) properties() []*pb.Property {
	return []*pb.Property{{Key: new("webSocketAddress"), Value: &s.address}}
}
