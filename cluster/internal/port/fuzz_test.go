package port

import (
	"bytes"
	"io"
	"net"
	"testing"
)

type scripted struct {
	net.Conn
	in  io.Reader
	out bytes.Buffer
}

func (s *scripted) Read(b []byte) (int, error)  { return s.in.Read(b) }
func (s *scripted) Write(b []byte) (int, error) { return s.out.Write(b) }

// A service gets exactly what follows a greeting for this node, or all of a stream that has none.
func FuzzGreeting(f *testing.F) {
	f.Add([]byte(magic + version + " calls west two one\nbody"))
	f.Add([]byte(magic + version + " calls east two *\n"))
	f.Add([]byte("GET /raft HTTP/1.1\r\n"))
	calls, plain := &Listener{}, &Listener{}
	p := &Port{region: "west", node: "one", services: map[string]*Listener{"calls": calls, Plain: plain}}
	f.Fuzz(func(t *testing.T, stream []byte) {
		socket := &scripted{in: bytes.NewReader(stream)}
		s, conn := p.handshake(socket)
		if s == nil {
			return
		}
		want := stream
		if bytes.HasPrefix(stream, []byte(magic)) {
			var line []byte
			line, want, _ = bytes.Cut(stream, []byte("\n"))
			if !bytes.Contains(line, []byte("west")) || socket.out.String() != "OK\n" {
				t.Fatalf("%q was let in with %q", line, &socket.out)
			}
		} else if s != plain {
			t.Fatal("a stream with no greeting reached a service")
		}
		if got, _ := io.ReadAll(conn); !bytes.Equal(got, want) {
			t.Fatalf("the service got %q, want %q", got, want)
		}
	})
}
