package port

import (
	"crypto/tls"
	"io"
	"log/slog"
	"net"
	"strings"
	"testing"

	"github.com/geminga-mq/geminga/internal/certs/certstest"
)

func TestOnlyTheRegionsNodesGetIn(t *testing.T) {
	ca, other := certstest.NewCA(t), certstest.NewCA(t)
	p, address := open(t, "west", "one", ca.Identity("west"))
	foreign := other.Node("west")
	foreign.CA = ca.Node("west").CA
	trusting := func(config *tls.Config) func() (net.Conn, error) {
		config.VerifyConnection = nil
		return func() (net.Conn, error) { return tls.Dial("tcp", address, config) }
	}

	for _, service := range []string{"calls", Plain} {
		listener := p.Listen(service)
		go func() {
			for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
				_, _ = io.WriteString(conn, "served")
				_ = conn.Close()
			}
		}()
		defer listener.Close()
	}
	for who, dial := range map[string]func() (net.Conn, error){
		"a node":           trusting(ca.Identity("west").ClientConfig("west")),
		"no TLS":           func() (net.Conn, error) { return net.Dial("tcp", address) },
		"no certificate":   trusting(&tls.Config{InsecureSkipVerify: true}),
		"a client":         trusting(certstest.Open(t, ca.Client("west.region.geminga.internal")).Client()),
		"another region":   trusting(ca.Identity("east").ClientConfig("west")),
		"another spelling": trusting(ca.Identity("West").ClientConfig("west")),
		"another CA":       trusting(certstest.Open(t, foreign).Client()),
	} {
		for _, opening := range []string{"GEMINGA/1 calls west two one\n", "GET /raft HTTP/1.1\r\n"} {
			conn, err := dial()
			if err != nil {
				t.Fatal(err)
			}
			_, _ = io.WriteString(conn, opening)
			answer, _ := io.ReadAll(conn)
			_ = conn.Close()
			if served := strings.Contains(string(answer), "served"); served != (who == "a node") {
				t.Errorf("%s said %q and got %q", who, opening, answer)
			}
		}
	}
}

func TestAMismatchOfTrustIsExplainedToTheDialler(t *testing.T) {
	ca, other := certstest.NewCA(t), certstest.NewCA(t)
	west, westAddress := open(t, "west", "one", ca.Identity("west"))
	plain, plainAddress := open(t, "west", "two", nil)
	_, eastAddress := open(t, "east", "one", ca.Identity("east"))
	_, foreignAddress := open(t, "west", "one", other.Identity("west"))
	misissued, _ := open(t, "west", "three", ca.Identity("east"))
	for _, c := range []struct {
		from          *Port
		address, want string
	}{
		{west, plainAddress, "it does not use TLS"},
		{plain, westAddress, "requires TLS"},
		{west, eastAddress, `is for region "east", not "west"`},
		{west, foreignAddress, "is not trusted"},
		{misissued, westAddress, "it refused this node's certificate"},
	} {
		if _, err := c.from.Dial(t.Context(), c.address, AnyNode, "calls"); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("got %v, want %q", err, c.want)
		}
	}
}

func TestACallerThatHangsUpIsNoWarning(t *testing.T) {
	identity := certstest.NewCA(t).Identity("west")
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	for _, c := range []struct {
		says         string
		resets, warn bool
	}{
		{says: ""}, {says: "", resets: true}, {says: "\x16\x03\x01\x02\x00cut short"}, {says: "GET / HTTP/1.1\r\n", warn: true},
	} {
		caller, err := net.DialTCP("tcp", nil, listener.Addr().(*net.TCPAddr))
		if err != nil {
			t.Fatal(err)
		}
		socket, err := listener.Accept()
		if err != nil {
			t.Fatal(err)
		}
		if c.resets {
			_ = caller.SetLinger(0)
		}
		_, _ = io.WriteString(caller, c.says)
		_ = caller.Close()
		var log strings.Builder
		p := &Port{region: "west", identity: identity, logger: slog.New(slog.NewTextHandler(&log, nil))}
		if p.secureIncoming(socket) != nil || (log.Len() > 0) != c.warn {
			t.Errorf("after %+v the log has %q", c, log.String())
		}
		_ = socket.Close()
	}
}
