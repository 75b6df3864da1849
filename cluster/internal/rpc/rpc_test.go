package rpc

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"strings"
	"sync"
	"testing"

	"go.uber.org/goleak"

	"github.com/geminga-mq/geminga/internal/errcode"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const testLimit = 16 << 20

func connect(t *testing.T) (*Server, *Client) {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	server := Serve(listener, testLimit)
	client := NewClient(func(ctx context.Context, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "tcp", listener.Addr().String())
	}, 2*testLimit)
	t.Cleanup(server.Close)
	t.Cleanup(client.Close)
	return server, client
}

func start(c *Client, method string, request ...[]byte) <-chan error {
	outcome := make(chan error, 1)
	c.Send("peer", method, request, func(_ []byte, err error) { outcome <- err })
	return outcome
}

func TestPipelinedCallsArriveWholeAndInOrder(t *testing.T) {
	server, client := connect(t)
	var arrived [][]byte
	server.Handle("echo", func(request []byte, reply Reply) {
		kept := bytes.Clone(request)
		arrived = append(arrived, kept)
		reply(nil, kept[:len(kept)/3], kept[len(kept)/3:])
	})

	random := rand.NewChaCha8([32]byte{})
	var sent [][]byte
	var calls sync.WaitGroup
	for range 1000 {
		request := make([]byte, random.Uint64()%(1<<(random.Uint64()%17)))
		_, _ = random.Read(request)
		sent = append(sent, request)
		calls.Add(1)
		client.Send("peer", "echo", [][]byte{request[:len(request)/2], request[len(request)/2:]}, func(reply []byte, err error) {
			defer calls.Done()
			if err != nil || !bytes.Equal(reply, request) {
				t.Errorf("%d bytes came back as %d: %v", len(request), len(reply), err)
			}
		})
	}
	calls.Wait()
	server.Close()
	for i := range sent {
		if !bytes.Equal(arrived[i], sent[i]) {
			t.Fatalf("request %d arrived out of order", i)
		}
	}
}

func TestEveryCallGetsAnOutcome(t *testing.T) {
	server, client := connect(t)
	server.Handle("refuse", func(_ []byte, reply Reply) { reply(errors.New("not today")) })
	server.Handle("ignore", func([]byte, Reply) {})
	want := func(outcome <-chan error, text string) {
		t.Helper()
		if err := <-outcome; err == nil || !strings.Contains(err.Error(), text) {
			t.Errorf("got %v, want %q", err, text)
		}
	}
	want(start(client, "unknown"), "not serving unknown")

	waiting := start(client, "ignore")
	client.Disconnect("peer", errors.New("it is down"))
	want(waiting, "it is down")
	want(start(client, "refuse"), "node peer: not today")

	// A node that does not answer is queued only so much.
	block := make([]byte, 1<<20)
	waiting = start(client, "ignore")
	for range 2 * testLimit / len(block) {
		start(client, "ignore", block)
	}
	want(start(client, "ignore", block), "too far behind")
	server.Close()
	want(waiting, "node peer")
}

func TestUnansweredRequestsHaveOneBound(t *testing.T) {
	server, client := connect(t)
	block := make([]byte, 1<<20)
	fitting := testLimit / len(block)
	replies := make(chan Reply, fitting+1)
	server.Handle("hold", func(_ []byte, reply Reply) { replies <- reply })
	for range fitting + 1 {
		start(client, "hold", block)
	}
	first := <-replies
	for range fitting - 1 {
		<-replies
	}
	if server.room.TryAcquire(1) || len(replies) > 0 {
		t.Fatal("the server has room beyond its limit")
	}
	first(nil)
	<-replies
}

func TestAnErrorKeepsItsCodeForCallersThatAsk(t *testing.T) {
	server, client := connect(t)
	server.Handle("find", func(_ []byte, reply Reply) { reply(errcode.NotFound.Errorf("gone")) })
	if err := <-start(client, "find"); errcode.Of(err) != errcode.NotFound || err.Error() != "node peer: gone" {
		t.Errorf("got %v, with code %q", err, errcode.Of(err))
	}

	older, err := client.dial(t.Context(), "peer")
	if err != nil {
		t.Fatal(err)
	}
	defer older.Close()
	request := newOutbox()
	request.put(1, "find", nil)
	if _, err := older.Write(request.small); err != nil {
		t.Fatal(err)
	}
	if h, err := readHeader(bufio.NewReader(older)); err != nil || h.label != errorLabel {
		t.Errorf("a node of version 1 gets the label %q, %v", h.label, err)
	}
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

func TestSmallCallsShareTLSRecords(t *testing.T) {
	ours, theirs := net.Pipe()
	defer ours.Close()
	const calls = 100
	conn, out := &countingConn{Conn: ours}, newOutbox()
	body := func(id uint64) []byte { return bytes.Repeat([]byte{byte(id)}, copyBelow) }
	for id := range uint64(calls) {
		out.put(id, "add", [][]byte{body(id)})
	}
	ctx, stop := context.WithCancel(t.Context())
	var writer sync.WaitGroup
	writer.Go(func() { _ = out.drain(ctx, conn) })
	reader := bufio.NewReader(theirs)
	for id := range uint64(calls) {
		h, err := readHeader(reader)
		got := make([]byte, h.size)
		if _, readErr := io.ReadFull(reader, got); err != nil || readErr != nil || h.id != id || !bytes.Equal(got, body(id)) {
			t.Fatalf("call %d differs: %v, %v", id, err, readErr)
		}
	}
	stop()
	go func() { _, _ = io.Copy(io.Discard, theirs) }()
	writer.Wait()
	if most := calls*copyBelow/(16<<10) + 2; conn.writes > most {
		t.Errorf("%d calls went in %d writes, want at most %d", calls, conn.writes, most)
	}
}
