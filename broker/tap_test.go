package broker_test

import (
	"bytes"
	"encoding/binary"
	"io"
	"net"
	"sync"
	"testing"
	"time"

	"github.com/geminga-mq/geminga/broker"
	"github.com/geminga-mq/geminga/internal/wire"
	"github.com/geminga-mq/geminga/internal/wire/pb"
)

// tap stands between stock clients and the broker, where a test can hold one of their commands back.
type tap struct {
	net.Listener
	t *testing.T

	mu     sync.Mutex
	wanted map[pb.Kind][]chan held
}

// held is a command that the broker has not seen. Later ones overtake it.
type held struct {
	frame  []byte
	client net.Conn
	broker io.Writer
}

func (h held) pass() { _, _ = h.broker.Write(h.frame) } // a closed connection loses it, as a network would

// cut ends the connection that the command came on.
func (h held) cut() { h.client.Close() }

func startTappedRegion(t *testing.T) (*region, *tap) {
	tap := &tap{t: t, wanted: map[pb.Kind][]chan held{}}
	return startRegion(t, func(o *broker.Options) { tap.Listener, o.Pulsar = o.Pulsar, tap }), tap
}

// hold takes the next command of a kind that no earlier call takes. The function waits for it.
func (p *tap) hold(kind pb.Kind) func() held {
	caught := make(chan held, 1)
	p.mu.Lock()
	defer p.mu.Unlock()
	p.wanted[kind] = append(p.wanted[kind], caught)
	return func() held {
		p.t.Helper()
		select {
		case h := <-caught:
			return h
		case <-time.After(patience):
			p.t.Fatalf("no %v came", kind)
			return held{}
		}
	}
}

func (p *tap) offer(h held) {
	kind := must(wire.NewReader(bytes.NewReader(h.frame), len(h.frame)).Next()).Kind
	p.mu.Lock()
	var caught chan held
	if waiting := p.wanted[kind]; len(waiting) > 0 {
		caught, p.wanted[kind] = waiting[0], waiting[1:]
	}
	p.mu.Unlock()
	if caught == nil {
		h.pass()
	} else {
		caught <- h
	}
}

type tapped struct {
	net.Conn
	from net.Addr
}

func (c tapped) RemoteAddr() net.Addr { return c.from }

func (p *tap) Accept() (net.Conn, error) {
	client, err := p.Listener.Accept()
	if err != nil {
		return nil, err
	}
	near, far := net.Pipe()
	go func() {
		defer client.Close()
		_, _ = io.Copy(client, near) // until either side hangs up
	}()
	go func() {
		defer near.Close()
		for {
			frame := make([]byte, 4)
			if _, err := io.ReadFull(client, frame); err != nil {
				return
			}
			frame = append(frame, make([]byte, binary.BigEndian.Uint32(frame))...)
			if _, err := io.ReadFull(client, frame[4:]); err != nil {
				return
			}
			p.offer(held{frame, client, near})
		}
	}()
	return tapped{far, client.RemoteAddr()}, nil
}
