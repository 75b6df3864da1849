package admission

import (
	"log/slog"
	"math"
	"net"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

type socket struct {
	net.Conn
	from   string
	closed chan struct{}
}

func from(host string) *socket { return &socket{from: host, closed: make(chan struct{})} }

func (s *socket) RemoteAddr() net.Addr { return &net.TCPAddr{IP: net.ParseIP(s.from), Port: 1} }

func (s *socket) Close() error {
	close(s.closed)
	return nil
}

func (s *socket) isClosed() bool {
	select {
	case <-s.closed:
		return true
	default:
		return false
	}
}

var quiet = slog.New(slog.DiscardHandler)

func TestOneAddressLeavesRoomForOthers(t *testing.T) {
	d := NewConnLimiter("test", Limits{Total: 3, PerAddress: 1}, quiet)
	enter := func(host string, fromNode bool, want string) Ticket {
		t.Helper()
		ticket := d.Admit(from(host), fromNode)
		t.Cleanup(ticket.Release)
		if got := ticket.Refusal; (got == nil) != (want == "") || got != nil && !strings.Contains(got.Error(), want) {
			t.Fatalf("%s got %v, want %q", host, got, want)
		}
		return ticket
	}
	first := enter("127.0.0.1", false, "")
	enter("127.0.0.1", false, "broker.maxConnectionsPerAddress")
	enter("127.0.0.1", true, "")
	enter("127.0.0.2", false, "")
	enter("127.0.0.3", false, "limit of 3 test connections")
	first.Release()
	first.Release()
	enter("127.0.0.1", false, "")
	enter("127.0.0.3", false, "limit of 3 test connections")
}

func TestThoseTurnedAwayCannotPileUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := NewConnLimiter("test", Limits{Total: 1}, quiet)
		var sockets []*socket
		for range 1 + maxRefused + 1 {
			sockets = append(sockets, from("127.0.0.1"))
			d.Admit(sockets[len(sockets)-1], false)
		}
		if sockets[maxRefused].isClosed() || !sockets[maxRefused+1].isClosed() {
			t.Fatal("only the one beyond the room for refusals should be closed at once")
		}
		time.Sleep(refusalGrace)
		synctest.Wait()
		if sockets[0].isClosed() || !sockets[1].isClosed() {
			t.Fatal("only those that were turned away should be closed after their grace")
		}
	})
}

func TestConnectionsLeaveFilesForStorage(t *testing.T) {
	d := NewConnLimiter("test", Limits{Total: math.MaxInt, FileShare: 4}, quiet)
	if d.limits.Total == math.MaxInt || !strings.Contains(d.totalLimitSource, "open files") {
		t.Fatalf("the limit is %d (%s)", d.limits.Total, d.totalLimitSource)
	}
}
