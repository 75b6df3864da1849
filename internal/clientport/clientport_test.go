package clientport

import (
	"errors"
	"io"
	"net"
	"testing"
	"time"
)

func start(t *testing.T, listeners ...string) (m *Mux, addresses []string) {
	m = NewMux()
	t.Cleanup(m.Close)
	for _, name := range listeners {
		port, err := net.Listen("tcp", "127.0.0.1:0")
		if err != nil {
			t.Fatal(err)
		}
		m.Add(port, name, nil)
		addresses = append(addresses, port.Addr().String())
	}
	return m, addresses
}

func dial(t *testing.T, address, opening string) *net.TCPConn {
	conn, err := net.Dial("tcp", address)
	if err == nil {
		t.Cleanup(func() { conn.Close() })
		_, err = io.WriteString(conn, opening)
	}
	if err != nil {
		t.Fatal(err)
	}
	return conn.(*net.TCPConn)
}

func TestConnectionsComeWholeToTheirProtocolWithTheirListener(t *testing.T) {
	listeners := []string{"", "outside"}
	m, addresses := start(t, listeners...)
	for i, address := range addresses {
		for opening, queue := range map[string]net.Listener{"\x00\x00\x00\x09frame": m.Pulsar(), "GET / HTTP/1.1\r\n": m.HTTP()} {
			if err := dial(t, address, opening).CloseWrite(); err != nil {
				t.Fatal(err)
			}
			conn, err := queue.Accept()
			if err != nil {
				t.Fatal(err)
			}
			got, err := io.ReadAll(conn)
			conn.Close()
			if listener := ListenerOf(conn.LocalAddr()); err != nil || string(got) != opening || listener != listeners[i] {
				t.Errorf("got %q by listener %q, want %q by %q: %v", got, listener, opening, listeners[i], err)
			}
		}
	}
}

func TestSilentConnectionsMakeRoomForAClient(t *testing.T) {
	m, addresses := start(t, "")
	oldest := dial(t, addresses[0], "")
	var newest net.Conn
	for range maxOpening - 1 {
		newest = dial(t, addresses[0], "")
	}
	dial(t, addresses[0], "\x00")
	conn, err := m.Pulsar().Accept()
	if err != nil {
		t.Fatal(err)
	}
	conn.Close()
	if _, err := oldest.Read(make([]byte, 1)); !errors.Is(err, io.EOF) {
		t.Errorf("the oldest connection is not closed: %v", err)
	}
	// The newest still has its turn.
	if _, err := io.WriteString(newest, "G"); err != nil {
		t.Fatal(err)
	}
	defer time.AfterFunc(time.Minute, func() { m.HTTP().Close() }).Stop()
	if conn, err = m.HTTP().Accept(); err != nil {
		t.Fatal(err)
	}
	conn.Close()
}
