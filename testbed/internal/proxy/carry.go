package proxy

import (
	"bytes"
	"context"
	"errors"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// One direction of a connection holds at most this much in flight. At a round trip of 200 ms
	// that allows 640 MiB and 160,000 separate writes a second, so the delay does not limit throughput.
	maxBytes   = 64 << 20
	maxPackets = 1 << 14

	readSize = 128 << 10
	// writeTurn is how long a receiver that does not read can hold up a cut.
	writeTurn = 20 * time.Millisecond
)

// packet is one read on its way. With no data it is the end of the stream.
type packet struct {
	data []byte
	due  time.Time
	// lent, unless nil, holds data and goes back to buffers afterwards.
	lent *buffer
}

type buffer [readSize]byte

// buffers spare bulk data a copy, so that the link takes little CPU from what is being measured over it.
var buffers = sync.Pool{New: func() any { return new(buffer) }}

// flight holds what has been read and is not yet due.
type flight struct {
	packets chan packet
	bytes   atomic.Int64
	landed  chan struct{} // bytes has fallen
}

// lane is one direction of a connection.
type lane struct {
	gate  *Gate
	delay time.Duration
}

// carry moves bytes until they end or their receiver is gone.
func (l lane) carry(ctx context.Context, from, to *net.TCPConn) {
	ctx, cancel := context.WithCancel(ctx)
	f := &flight{packets: make(chan packet, maxPackets), landed: make(chan struct{}, 1)}
	var reader sync.WaitGroup
	reader.Go(func() { l.read(ctx, from, f) })
	l.deliver(ctx, f, to)
	cancel()
	_ = from.SetReadDeadline(time.Now())
	reader.Wait()
}

func (l lane) read(ctx context.Context, from net.Conn, f *flight) {
	room := new(buffer)
	// Not reading during a cut fills the sender's socket, as a dead link would.
	for l.gate.wait(ctx) == nil {
		if f.bytes.Load() >= maxBytes {
			select {
			case <-f.landed:
			case <-ctx.Done():
			}
			continue
		}
		n, _ := from.Read(room[:l.gate.Bottleneck.readSize()]) // TCP gives bytes or an error, never both
		f.bytes.Add(int64(n))
		passed := l.gate.Bottleneck.enqueue(time.Now(), n)
		next := packet{data: room[:n], due: passed.Add(l.delay)}
		if n < readSize/4 {
			next.data = bytes.Clone(next.data)
		} else {
			next.lent, room = room, buffers.Get().(*buffer)
		}
		select {
		case f.packets <- next:
		case <-ctx.Done():
		}
		if n == 0 {
			return
		}
		sleep(ctx, time.Until(passed)-routerBuffer)
	}
}

func (l lane) deliver(ctx context.Context, f *flight, to *net.TCPConn) {
	for {
		var next packet
		select {
		case next = <-f.packets:
		case <-ctx.Done():
			return
		}
		sleep(ctx, time.Until(next.due))
		if len(next.data) == 0 {
			_ = l.gate.pass(ctx, to.CloseWrite)
			return
		}
		if l.write(ctx, to, next.data) != nil {
			return
		}
		if next.lent != nil {
			buffers.Put(next.lent)
		}
		f.bytes.Add(-int64(len(next.data)))
		select {
		case f.landed <- struct{}{}:
		default:
		}
	}
}

func (l lane) write(ctx context.Context, to net.Conn, data []byte) error {
	for len(data) > 0 {
		err := l.gate.pass(ctx, func() error {
			_ = to.SetWriteDeadline(time.Now().Add(writeTurn))
			n, err := to.Write(data)
			data = data[n:]
			return err
		})
		if err != nil && !errors.Is(err, os.ErrDeadlineExceeded) {
			return err
		}
	}
	return nil
}
