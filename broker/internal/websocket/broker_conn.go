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

	door "github.com/geminga-mq/geminga/broker/internal/binary"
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

// soleID is the id of a link's one producer or consumer, and of its one request at a time.
var soleID = new(uint64(1))

var errDetached = errors.New("the topic's owner has closed it")

// brokerConn is a connection to a node's binary door. One goroutine reads it, and any may write.
type brokerConn struct {
	session *session
	socket  net.Conn
	in      *bufio.Reader
	limit   int // on a message, as the node has named it

	writing sync.Mutex
	watcher *tasks.Group
}

// dial signs in at a node as the session's caller. The link is cut if ctx ends before settle is called.
func (s *session) dial(ctx context.Context, node string) (l *brokerConn, settle func() bool, err error) {
	conn, err := s.Node.Dial(ctx, node, door.RelayService)
	if err != nil {
		return nil, nil, err
	}
	l = &brokerConn{session: s, socket: conn, in: bufio.NewReader(conn), watcher: tasks.NewGroup()}
	settle = context.AfterFunc(ctx, l.abort)
	// A node that is paused or cut off never closes the connection.
	l.watcher.Every(livenessPause, func(context.Context) {
		if !s.Node.Alive(node) {
			l.abort()
		}
	})
	var connected pb.Connected
	err = l.call(pb.Kind_CONNECT, &pb.Connect{
		ClientVersion: new("Geminga-WebSocket-" + version.String()), Protocol: new(int32(protocolVersion)),
		Method: &s.Credentials.Method, Secret: []byte(s.Credentials.Secret), OnBehalfOf: &s.Credentials.CertificateName,
	}, pb.Kind_CONNECTED, &connected)
	if err != nil {
		settle()
		l.close()
		return nil, nil, err
	}
	l.limit = int(connected.GetMaxMessageSize())
	// While the client is slow, the node's pings lie unread behind messages.
	l.watcher.Every(s.KeepAlive/2, func(context.Context) { l.send(pb.Kind_PONG, nil, nil) })
	return l, settle, nil
}

// abort fails every read and write. It does not block.
func (l *brokerConn) abort() { _ = l.socket.SetDeadline(time.Unix(1, 0)) }

func (l *brokerConn) close() {
	l.abort()
	l.watcher.Stop()
	l.socket.Close()
}

// send has no error to return: a failure shows when the link is read.
func (l *brokerConn) send(kind pb.Kind, command proto.Message, message []byte) {
	frame := wire.AppendFrame(nil, kind, command, message)
	l.writing.Lock()
	defer l.writing.Unlock()
	if _, err := l.socket.Write(frame); err != nil {
		l.abort()
	}
}

// peek waits for a frame, and returns its size.
func (l *brokerConn) peek() (int, error) {
	head, err := l.in.Peek(4)
	if err != nil {
		return 0, err
	}
	return 4 + int(binary.BigEndian.Uint32(head)), nil
}

// read returns the next frame, which is the caller's to keep.
func (l *brokerConn) read() (wire.Frame, error) {
	size, err := l.peek()
	if err != nil {
		return wire.Frame{}, err
	}
	whole := make([]byte, size)
	if _, err := io.ReadFull(l.in, whole); err != nil {
		return wire.Frame{}, err
	}
	frame, err := wire.ParseFrame(whole[4:])
	switch frame.Kind {
	case pb.Kind_PING:
		// The node asks when another client wants our place, which a session that has ended gives up.
		if l.session.ctx.Err() == nil {
			l.send(pb.Kind_PONG, nil, nil)
		}
	case pb.Kind_CLOSE_PRODUCER, pb.Kind_CLOSE_CONSUMER:
		err = errDetached
	case pb.Kind_ERROR:
		var failure pb.Failure
		if err = frame.Decode(&failure); err == nil {
			err = l.session.refused(failure.GetCode(), failure.GetReason())
		}
	}
	return frame, err
}

// call sends a command, and reads until its answer comes.
func (l *brokerConn) call(kind pb.Kind, command proto.Message, answerKind pb.Kind, answer proto.Message) error {
	l.send(kind, command, nil)
	for {
		frame, err := l.read()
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

// properties tell the topic's stats who is behind the link.
func (s *session) properties() []*pb.Property {
	return []*pb.Property{{Key: new("webSocketAddress"), Value: &s.address}}
}
