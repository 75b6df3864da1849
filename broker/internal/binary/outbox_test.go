package binary

import (
	"bytes"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"net"
	"os"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/geminga-mq/geminga/internal/wire"
	"github.com/geminga-mq/geminga/internal/wire/pb"
)

type signal chan struct{}

func (s signal) drained() { close(s) }

func TestOutboxTurnsConsumersAwayUntilItDrains(t *testing.T) {
	ours, theirs := net.Pipe()
	defer ours.Close()
	out, room := newOutbox(ours, time.Minute, newCreditPool(1<<30)), make(signal)
	message := func(i int) []byte { return bytes.Repeat([]byte{byte(i)}, []int{10, copyBelow, 100_000}[i%3]) }
	taken := 0
	for ; out.deliver(&wire.Delivery{}, message(taken), room); taken++ {
		out.send(pb.Kind_PING, nil)
	}
	if out.queued > maxQueued+200_000 {
		t.Fatalf("%d bytes are queued", out.queued)
	}

	done := make(chan error)
	go func() { done <- out.run() }()
	frames := wire.NewReader(theirs, 1<<20)
	for i := range taken {
		if frame, err := frames.Next(); err != nil || !bytes.Equal(frame.Message, message(i)) {
			t.Fatalf("message %d differs: %v", i, err)
		}
		if frame, err := frames.Next(); err != nil || frame.Kind != pb.Kind_PING {
			t.Fatalf("after message %d: %v, %v", i, frame.Kind, err)
		}
	}
	<-room
	out.finish()
	if err := <-done; err != nil || out.queued != 0 || out.replies != 0 {
		t.Errorf("ended with %v, %d bytes and %d of replies", err, out.queued, out.replies)
	}
}

func TestOutboxBearsWithASlowClientButNotAStuckOne(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ours, theirs := net.Pipe()
		out, done := newOutbox(ours, time.Minute, newCreditPool(1<<30)), make(chan error, 1)
		out.deliver(&wire.Delivery{}, make([]byte, 1000), nil)
		go func() { done <- out.run() }()
		for range 10 {
			select {
			case err := <-done:
				t.Fatalf("a client that was reading was dropped: %v", err)
			case <-time.After(40 * time.Second):
			}
			if _, err := theirs.Read(make([]byte, 1)); err != nil {
				t.Fatal(err)
			}
		}
		if err := <-done; !errors.Is(err, os.ErrDeadlineExceeded) {
			t.Errorf("got %v", err)
		}
	})
}

func TestRelayedClientMayPauseUnderTLS(t *testing.T) {
	public, key, _ := ed25519.GenerateKey(nil)
	certificate, err := x509.CreateCertificate(rand.Reader, &x509.Certificate{}, &x509.Certificate{}, public, key)
	if err != nil {
		t.Fatal(err)
	}
	synctest.Test(t, func(t *testing.T) {
		ours, theirs := net.Pipe()
		defer ours.Close()
		server := tls.Server(ours, &tls.Config{Certificates: []tls.Certificate{{Certificate: [][]byte{certificate}, PrivateKey: key}}})
		client := tls.Client(theirs, &tls.Config{InsecureSkipVerify: true})
		out, message := newOutbox(&relayedConn{Conn: server}, time.Minute, newCreditPool(1<<30)), make([]byte, 100_000)
		defer out.finish()
		out.deliver(&wire.Delivery{}, message, nil)
		go func() { _ = out.run() }()
		if err := client.Handshake(); err != nil {
			t.Fatal(err)
		}
		time.Sleep(30 * time.Second)
		if frame, err := wire.NewReader(client, 1<<20).Next(); err != nil || !bytes.Equal(frame.Message, message) {
			t.Errorf("got %d bytes, %v", len(frame.Message), err)
		}
	})
}

func TestReadingPausesWhileABudgetIsFull(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const size = 1000 - replyOverhead
		node := newFairBudget(3000, 3000)
		tenant := node.usageOf("tenant")
		newClient := func() *intake {
			return &intake{conn: &conn{ctx: t.Context()}, publishBudget: node, inFlight: semaphore.NewWeighted(2000), inFlightLimit: 2000}
		}
		reserve := func(c *intake, size int, wantPaused bool) {
			t.Helper()
			go func() {
				if err := c.reservePublishBuffer(tenant, size); err != nil {
					t.Error(err)
				}
			}()
			synctest.Wait()
			if c.conn.paused.Load() != wantPaused {
				t.Fatalf("paused is %t", !wantPaused)
			}
		}
		a, b := newClient(), newClient()
		reserve(a, size, false)
		reserve(a, size, false)
		reserve(a, size, true) // its own share is used up
		reserve(b, size, false)
		reserve(b, size, true) // and now the node's
		a.releasePublishBuffer(tenant, size)
		a.releasePublishBuffer(tenant, size)
		synctest.Wait()
		a.releasePublishBuffer(tenant, size)
		b.releasePublishBuffer(tenant, size)
		b.releasePublishBuffer(tenant, size)
		reserve(a, 1<<20, false) // larger than either budget
	})
}

// countingConn counts writes, each of which TLS would make a record and a system call.
type countingConn struct {
	net.Conn
	writes int
}

func (c *countingConn) Write(b []byte) (int, error) {
	c.writes++
	return c.Conn.Write(b)
}

func TestSmallMessagesShareTLSRecords(t *testing.T) {
	ours, theirs := net.Pipe()
	defer ours.Close()
	socket := &countingConn{Conn: ours}
	out := newOutbox(&relayedConn{Conn: socket}, time.Minute, newCreditPool(1<<30))
	const messages = 100
	message := func(i int) []byte { return bytes.Repeat([]byte{byte(i)}, 1000) }
	for i := range messages {
		out.deliver(&wire.Delivery{}, message(i), nil)
	}
	size := out.queued
	out.finish()
	done := make(chan error)
	go func() { done <- out.run() }()
	frames := wire.NewReader(theirs, 1<<20)
	for i := range messages {
		if frame, err := frames.Next(); err != nil || !bytes.Equal(frame.Message, message(i)) {
			t.Fatalf("message %d differs: %v", i, err)
		}
	}
	if err := <-done; err != nil || socket.writes > size/(16<<10)+1 || out.sent.Load() != int64(size) {
		t.Errorf("%d of %d bytes went in %d writes: %v", out.sent.Load(), size, socket.writes, err)
	}
}
