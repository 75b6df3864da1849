package e2e

import (
	"io"
	"net"
	"strings"
	"sync"
	"testing"
)

// front is an address of the test's own in front of a node, as a name in DNS or a load balancer would be.
type front struct {
	node

	mu     sync.Mutex
	target string
	open   []net.Conn
}

func openFront(t testing.TB, behind node) *front {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	check(t, err)
	f := &front{node: behind}
	f.point(behind)
	f.Pulsar = "pulsar://" + listener.Addr().String()
	var running sync.WaitGroup
	running.Go(func() {
		for near, err := listener.Accept(); err == nil; near, err = listener.Accept() {
			f.mu.Lock()
			far, err := net.Dial("tcp", f.target)
			if err == nil {
				f.open = append(f.open, near, far)
				running.Go(func() { _, _ = io.Copy(far, near); far.Close() })
				running.Go(func() { _, _ = io.Copy(near, far); near.Close() })
			} else {
				near.Close()
			}
			f.mu.Unlock()
		}
	})
	t.Cleanup(func() {
		listener.Close()
		f.point(node{})
		running.Wait()
	})
	return f
}

// point leads to another node from now on, and drops the connections to the last.
func (f *front) point(to node) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, conn := range f.open {
		conn.Close()
	}
	f.target, f.open = strings.TrimPrefix(to.Pulsar, "pulsar://"), nil
}

// redirect sends new connections to another URL, and keeps the open ones.
func (f *front) redirect(url string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	_, f.target, _ = strings.Cut(url, "://")
}
