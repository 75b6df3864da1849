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
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/internal/version"
	"github.com/geminga-mq/geminga/internal/wire"
	"github.com/geminga-mq/geminga/internal/wire/pb"
)

const (
	protocolVersion = 21
	livenessPause   = 500 * time.Millisecond
	// closeGracePeriod is how long an owner has to confirm that a consumer is closed.
	closeGracePeriod = 2 * time.Second
)

// soleID is the id of a broker connection's one producer or consumer, and of its one request at a time.
var soleID = new(uint64(1))

var errDetached = errors.New("the topic's owner has closed it")

// brokerConn is a connection to a node's binary frontend. One goroutine reads it, and any may write.
type brokerConn struct {
	session *session
	socket  net.Conn
	in      *bufio.Reader
	limit   int // on a message, as the node has named it

	writing sync.Mutex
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
	bc := &brokerConn{session: s, socket: conn, in: bufio.NewReader(conn), watcher: tasks.NewGroup()}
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
	frame := wire.AppendFrame(nil, kind, command, message)
	bc.writing.Lock()
	defer bc.writing.Unlock()
	if _, err := bc.socket.Write(frame); err != nil {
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
