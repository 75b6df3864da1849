package binary

import (
	"context"
	"io"
	"log/slog"
	"net"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/geminga-mq/geminga/internal/wire"
	"github.com/geminga-mq/geminga/internal/wire/pb"
)

const mib = 1 << 20

func newTestServer() *Server {
	return &Server{
		options: Options{Logger: slog.New(slog.DiscardHandler), KeepAlive: time.Minute, MaxMessageSize: 5 * mib},
		clients: map[*client]struct{}{}, deliveryCredit: newCreditPool(16 * mib),
		frameBudget: newFairBudget(4*mib, mib), publishBudget: newFairBudget(4*mib, mib),
	}
}

// connect returns a connection and its client's end. It must be called in a synctest bubble.
func connect(t *testing.T, s *Server) (*conn, net.Conn) {
	ours, theirs := net.Pipe()
	c := newClient(s, ours)
	s.clients[c] = struct{}{}
	t.Cleanup(c.conn.close)
	return c.conn, theirs
}

// feed delivers a message so many times, as a subscription would, and closes done if it gets that far.
func feed(c *conn, message []byte, times int) (done chan struct{}) {
	done = make(chan struct{})
	go c.writeLoop()
	go func() {
		for times > 0 {
			room := make(signal)
			if c.out.deliver(&wire.Delivery{}, message, room) {
				times--
				continue
			}
			select {
			case <-room:
			case <-c.ctx.Done():
				return
			}
		}
		close(done)
	}()
	return done
}

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

func TestStuckReadersShareOneBoundAndStarveNobody(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, large := newTestServer(), make([]byte, 2*mib)
		for range 30 {
			c, _ := connect(t, s)
			feed(c, large, 100)
		}
		healthy := func(message []byte) (*conn, chan struct{}) {
			c, client := connect(t, s)
			go func() { _, _ = io.Copy(io.Discard, client) }()
			return c, feed(c, message, 20)
		}
		synctest.Wait()
		_, smallDone := healthy(make([]byte, 100_000))
		reader, largeDone := healthy(large)
		synctest.Wait()
		if !isClosed(smallDone) {
			t.Error("small messages wait behind the stuck readers")
		}
		for ticks := 0; !isClosed(largeDone); ticks++ {
			queued := 0
			for c := range s.clients {
				queued += c.conn.out.queued
			}
			if queued > s.deliveryCredit.limit || ticks > 30 {
				t.Fatalf("after %d looks %d bytes are queued, and the healthy reader is not done", ticks, queued)
			}
			s.shedSlowClients(t.Context())
			time.Sleep(pressureCheckInterval)
			synctest.Wait()
		}
		if reader.ctx.Err() != nil {
			t.Error("the healthy reader was closed")
		}
		for c := range s.clients {
			c.conn.close()
		}
		synctest.Wait()
		if used, scarce := s.deliveryCredit.state(); used != 0 || scarce {
			t.Errorf("%d bytes of credit are still out", used)
		}
	})
}

func TestStuckReaderIsLeftAloneWhileThereIsRoom(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newTestServer()
		c, _ := connect(t, s)
		feed(c, make([]byte, 5*mib), 2)
		for range 2 * slowReaderTicks {
			time.Sleep(pressureCheckInterval)
			s.shedSlowClients(t.Context())
		}
		if c.ctx.Err() != nil {
			t.Error("it was closed")
		}
	})
}

func TestBlockedOutboxKeepsFewReadsInMemory(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c, _ := connect(t, newTestServer())
		c.out.send(pb.Kind_PING, nil)
		go c.writeLoop()
		time.Sleep(2 * blockedAfter)
		for range 100 {
			c.out.deliver(&wire.Delivery{}, make([]byte, 128<<10)[:1000], nil)
		}
		if b := c.out.next; b.size < 100_000 || len(b.splices) > 8 {
			t.Errorf("%d bytes are queued, and keep %d reads in memory", b.size, len(b.splices))
		}
	})
}

func TestStalledLargeFrameMakesWayForAnother(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newTestServer()
		stream := wire.AppendFrame(nil, pb.Kind_SEND, &pb.Send{}, make([]byte, 3*mib))
		upload := func(size int) (*conn, chan error) {
			c, theirs := connect(t, s)
			clients := s.connected()
			own := clients[slices.IndexFunc(clients, func(other *client) bool { return other.conn == c })]
			frames, read := wire.NewReader(c, 4*mib), make(chan error, 1)
			frames.Admit, c.connected = own.admitLargeFrame, true
			go func() { _, _ = theirs.Write(stream[:size]) }()
			go func() {
				_, err := frames.Next()
				own.intake.releaseLargeFrame(frames)
				read <- err
			}()
			synctest.Wait()
			return c, read
		}
		stalled, _ := upload(mib)
		_, read := upload(len(stream))
		if len(read) > 0 {
			t.Fatal("both frames were given memory")
		}
		for range slowSenderTicks + 1 {
			s.shedSlowClients(t.Context())
		}
		if err := <-read; err != nil || stalled.ctx.Err() == nil {
			t.Errorf("the whole frame got %v, and the stalled one %v", err, stalled.ctx.Err())
		}
	})
}

func TestFloodingTenantLeavesRoomForAnother(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const size, limit = 100*1000 - replyOverhead, 1000 * 1000
		b := newFairBudget(limit, limit/8)
		flood, quiet := b.usageOf("flood"), b.usageOf("quiet")
		ctx, cancel := context.WithCancel(t.Context())
		for range 100 {
			go func() { _ = b.acquire(ctx, flood, size) }()
		}
		holds := func(messages int64) {
			t.Helper()
			synctest.Wait()
			if flood.used != messages*(size+replyOverhead) {
				t.Fatalf("the flood holds %d bytes, want %d messages", flood.used, messages)
			}
		}
		holds(8)
		if err := b.acquire(ctx, quiet, size); err != nil { // a wait would be a deadlock
			t.Fatal(err)
		}
		for range 20 {
			b.release(flood, size)
		}
		holds(2)
		b.release(quiet, size)
		for range activeTicks {
			b.tick()
		}
		holds(8)
		cancel()
		holds(8)
		if len(b.waiting) > 0 {
			t.Error("requests that gave up are still in line")
		}
	})
}
