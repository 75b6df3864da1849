package proxy

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const (
	patience = 30 * time.Second
	// quiet is how long a test listens for something that must not come.
	quiet = 100 * time.Millisecond
)

type link struct {
	*Proxy
	Link
	t      *testing.T
	server *net.TCPListener
}

func newLink(t *testing.T, rtt time.Duration) link {
	server, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { server.Close() })
	front, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	gates := Link{new(Gate), new(Gate)}
	p := Start(front, server.Addr().String(), rtt, Fixed(gates))
	t.Cleanup(p.Close)
	return link{p, gates, t, server.(*net.TCPListener)}
}

func (l link) cut()  { l.Out.Shut(); l.Back.Shut() }
func (l link) heal() { l.Out.Open(); l.Back.Open() }

func (l link) keep(conn net.Conn, err error) net.Conn {
	l.t.Helper()
	if err != nil {
		l.t.Fatal(err)
	}
	l.t.Cleanup(func() { conn.Close() })
	_ = conn.SetDeadline(time.Now().Add(patience))
	return conn
}

func (l link) dial() net.Conn { return l.keep(net.Dial("tcp", l.Address())) }

func (l link) accept() net.Conn {
	_ = l.server.SetDeadline(time.Now().Add(patience))
	return l.keep(l.server.Accept())
}

func send(t *testing.T, conn net.Conn, text string) {
	t.Helper()
	if _, err := io.WriteString(conn, text); err != nil {
		t.Fatal(err)
	}
}

func expect(t *testing.T, conn net.Conn, want string) {
	t.Helper()
	got := make([]byte, len(want))
	if _, err := io.ReadFull(conn, got); err != nil || string(got) != want {
		t.Fatalf("got %q, %v, want %q", got, err, want)
	}
}

func expectSilence(t *testing.T, conn net.Conn) {
	t.Helper()
	_ = conn.SetReadDeadline(time.Now().Add(quiet))
	if n, err := conn.Read(make([]byte, 1)); !errors.Is(err, os.ErrDeadlineExceeded) {
		t.Fatalf("read %d bytes, %v, want silence", n, err)
	}
	_ = conn.SetReadDeadline(time.Now().Add(patience))
}

func expectEnd(t *testing.T, conn net.Conn) {
	t.Helper()
	if rest, err := io.ReadAll(conn); len(rest) != 0 || err != nil {
		t.Fatalf("got %q, %v, want the end", rest, err)
	}
}

func TestRoundTripTakesAtLeastTheDelay(t *testing.T) {
	const rtt = 60 * time.Millisecond
	l := newLink(t, rtt)
	client, server := l.dial(), l.accept()
	began := time.Now()
	send(t, client, "ping")
	expect(t, server, "ping")
	send(t, server, "pong")
	expect(t, client, "pong")
	if took := time.Since(began); took < rtt {
		t.Errorf("took %v", took)
	}
}

func TestDelayDoesNotHoldBackTheSender(t *testing.T) {
	l := newLink(t, time.Hour)
	client, server := l.dial(), l.accept()
	if _, err := client.Write(make([]byte, maxBytes/2)); err != nil {
		t.Fatal(err)
	}
	expectSilence(t, server)
}

func TestCutPassesNothingAndTellsNobody(t *testing.T) {
	l := newLink(t, 0)
	client, server := l.dial(), l.accept()
	l.cut()
	send(t, client, "anyone there?")
	send(t, server, "goodbye")
	expectSilence(t, server)
	server.(*net.TCPConn).CloseWrite() //nolint:errcheck // the end is expected below
	expectSilence(t, client)

	l.heal()
	expect(t, server, "anyone there?")
	expect(t, client, "goodbye")
	expectEnd(t, client)
}

func TestOneWayCut(t *testing.T) {
	l := newLink(t, 0)
	l.Back.Shut()
	client, server := l.dial(), l.accept()
	send(t, client, "ping")
	expect(t, server, "ping")
	send(t, server, "pong")
	expectSilence(t, client)

	l.Out.Shut()
	l.Back.Open()
	expect(t, client, "pong")
	send(t, client, "again")
	expectSilence(t, server)
}

func TestDialHangsDuringACut(t *testing.T) {
	l := newLink(t, 0)
	l.cut()
	client := l.dial()
	send(t, client, "hello")
	expectSilence(t, client)
	_ = l.server.SetDeadline(time.Now().Add(quiet))
	if _, err := l.server.Accept(); !errors.Is(err, os.ErrDeadlineExceeded) {
		t.Fatalf("the target was dialled: %v", err)
	}
	l.heal()
	expect(t, l.accept(), "hello")
}

func TestDeadTargetShowsOnlyWhenTheLinkIsWhole(t *testing.T) {
	l := newLink(t, 0)
	l.server.Close()
	l.cut()
	client := l.dial()
	expectSilence(t, client)
	l.heal()
	expectEnd(t, client)
}

func TestStreamIsIntactThroughCuts(t *testing.T) {
	l := newLink(t, 2*time.Millisecond)
	client, server := l.dial(), l.accept()
	sent := make([]byte, 32<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(sent)
	var sender sync.WaitGroup
	defer sender.Wait()
	sender.Go(func() {
		_, _ = client.Write(sent)
		client.Close()
	})

	// Each cut comes while the receiver is not reading, and so lands in the middle of a write.
	got := make([]byte, 2<<20)
	for rest := sent; len(rest) > 0; rest = rest[len(got):] {
		if _, err := io.ReadFull(server, got); err != nil || !bytes.Equal(got, rest[:len(got)]) {
			t.Fatalf("the stream differs %d bytes before its end: %v", len(rest), err)
		}
		l.cut()
		l.heal()
	}
	expectEnd(t, server)
}

func TestRedirectHangsUpAndSendsCallersElsewhere(t *testing.T) {
	l, other := newLink(t, 0), newLink(t, 0)
	before := l.dial()
	l.accept()
	l.Redirect(other.server.Addr().String())
	expectEnd(t, before)
	send(t, l.dial(), "hello")
	expect(t, other.accept(), "hello")
}

func TestBalanceTakesTargetsInTurnAndHangsUpOnNobody(t *testing.T) {
	l, other := newLink(t, 0), newLink(t, 0)
	before, served := l.dial(), l.accept()
	l.Balance(l.server.Addr().String(), other.server.Addr().String())
	l.dial()
	l.dial()
	l.accept()
	other.accept()
	send(t, before, "hello")
	expect(t, served, "hello")
}

func TestConnectionsShareABottleneck(t *testing.T) {
	const size = 100_000
	bandwidth, err := ParseBandwidth("8Mbit")
	if err != nil {
		t.Fatal(err)
	}
	l, text := newLink(t, 0), string(make([]byte, size))
	l.Out.Shut() // which orders the next line before the proxy's reads
	l.Out.Bottleneck = NewBottleneck(bandwidth)
	l.Out.Open()
	began := time.Now()
	send(t, l.dial(), text)
	send(t, l.dial(), text)
	expect(t, l.accept(), text)
	expect(t, l.accept(), text)
	if took := time.Since(began); took < 2*size*time.Microsecond {
		t.Errorf("took %v", took)
	}
	for _, bad := range []string{"", "10", "10MB", "10mbit", "0bit", "-1Mbit"} {
		if _, err := ParseBandwidth(bad); err == nil {
			t.Errorf("%q was accepted", bad)
		}
	}
}
