package gossip

import (
	"bufio"
	"context"
	"encoding/binary"
	"io"
	"net"
	"sync"
	"time"

	"github.com/hashicorp/memberlist"

	"github.com/geminga-mq/geminga/cluster/internal/port"
	"github.com/geminga-mq/geminga/internal/tasks"
)

const (
	packetService = "gossip-packets"
	streamService = "gossip-streams"

	packetQueue = 64
	// A connection this quiet is closed at both ends, so that one cut off
	// without a word does not stay for ever. The sender gives up first.
	senderIdle   = 30 * time.Second
	receiverIdle = 2 * senderIdle
)

// transport runs memberlist over the node's port instead of ports of its own.
// Packets travel as a u16 size and the bytes, after a first one that holds the
// sender's address. Like UDP, it drops what it cannot send.
type transport struct {
	port    *port.Port
	self    *net.TCPAddr
	packets chan *memberlist.Packet
	streams chan net.Conn
	tasks   *tasks.Group

	mu      sync.Mutex
	senders map[string]*sender // by address
}

type sender struct {
	queue chan []byte
	stop  context.CancelFunc
}

func newTransport(p *port.Port, self *net.TCPAddr) *transport {
	t := &transport{
		port: p, self: self, tasks: tasks.NewGroup(), senders: map[string]*sender{},
		packets: make(chan *memberlist.Packet), streams: make(chan net.Conn),
	}
	t.tasks.Accept(p.Listen(packetService), t.receive)
	t.tasks.Accept(p.Listen(streamService), func(ctx context.Context, conn net.Conn) {
		if !tasks.Send(ctx, t.streams, conn) {
			_ = conn.Close()
		}
	})
	return t
}

func (t *transport) receive(ctx context.Context, conn net.Conn) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	context.AfterFunc(ctx, func() { _ = conn.Close() })
	reader := bufio.NewReader(conn)
	var from *net.TCPAddr
	for {
		_ = conn.SetReadDeadline(time.Now().Add(receiverIdle))
		var size uint16
		if binary.Read(reader, binary.BigEndian, &size) != nil {
			return
		}
		packet := make([]byte, size)
		_, err := io.ReadFull(reader, packet)
		if err != nil {
			return
		}
		if from == nil {
			if from, err = net.ResolveTCPAddr("tcp", string(packet)); err != nil {
				return
			}
		} else if !tasks.Send(ctx, t.packets, &memberlist.Packet{Buf: packet, From: from, Timestamp: time.Now()}) {
			return
		}
	}
}

func (t *transport) WriteTo(packet []byte, address string) (time.Time, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	s := t.senders[address]
	if s == nil {
		ctx, stop := context.WithCancel(t.tasks.Context())
		s = &sender{queue: make(chan []byte, packetQueue), stop: stop}
		t.senders[address] = s
		t.tasks.Go(func(context.Context) {
			t.send(ctx, address, s.queue)
			t.disconnect(address, s)
		})
	}
	select {
	case s.queue <- frame(packet):
	default:
	}
	return time.Now(), nil
}

func frame(packet []byte) []byte {
	return append(binary.BigEndian.AppendUint16(nil, uint16(len(packet))), packet...)
}

func (t *transport) send(ctx context.Context, address string, queue <-chan []byte) {
	conn, err := t.port.Dial(ctx, address, port.AnyNode, packetService)
	if err != nil {
		return
	}
	context.AfterFunc(ctx, func() { _ = conn.Close() })
	for next := frame([]byte(t.self.String())); ; {
		_ = conn.SetWriteDeadline(time.Now().Add(time.Second))
		if _, err := conn.Write(next); err != nil {
			return
		}
		select {
		case next = <-queue:
		case <-time.After(senderIdle):
			return
		case <-ctx.Done():
			return
		}
	}
}

// disconnect ends the connection to an address: the one given, or else the current one.
// After a cut, a new connection gets through long before TCP would retry the old.
func (t *transport) disconnect(address string, s *sender) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if current := t.senders[address]; current != nil && (s == nil || s == current) {
		current.stop()
		delete(t.senders, address)
	}
}

func (t *transport) DialTimeout(address string, timeout time.Duration) (net.Conn, error) {
	ctx, cancel := context.WithTimeout(t.tasks.Context(), timeout)
	defer cancel()
	return t.port.Dial(ctx, address, port.AnyNode, streamService)
}

func (t *transport) FinalAdvertiseAddr(string, int) (net.IP, int, error) {
	return t.self.IP, t.self.Port, nil
}

func (t *transport) PacketCh() <-chan *memberlist.Packet { return t.packets }

func (t *transport) StreamCh() <-chan net.Conn { return t.streams }

func (t *transport) Shutdown() error {
	t.tasks.Stop()
	return nil
}
