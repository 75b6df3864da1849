package proxy

import (
	"io"
	"net"
	"sync"
)

// Balancer stands in for a load balancer: one loopback port that gives each new connection to the next of its targets
// that takes it.
type Balancer struct {
	listener net.Listener
	dialer   net.Dialer
	running  sync.WaitGroup

	mu      sync.Mutex
	targets []string
	turn    int
	open    map[net.Conn]bool // nil once it is closed
	sources map[string]bool
}

// StartBalancer listens on a free port. It dials its targets from the given loopback address.
func StartBalancer(source net.IP, targets ...string) (*Balancer, error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	b := &Balancer{
		listener: listener, dialer: net.Dialer{LocalAddr: &net.TCPAddr{IP: source}}, targets: targets,
		open: map[net.Conn]bool{}, sources: map[string]bool{},
	}
	b.running.Go(func() {
		for near, err := listener.Accept(); err == nil; near, err = listener.Accept() {
			b.running.Go(func() { b.carry(near) })
		}
	})
	return b, nil
}

// Address is the host:port that clients dial.
func (b *Balancer) Address() string { return b.listener.Addr().String() }

// Lead gives new connections to other targets, and leaves the open ones alone.
func (b *Balancer) Lead(targets ...string) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.targets = targets
}

// Carried reports whether a target that sees a client at this host:port sees the balancer.
func (b *Balancer) Carried(address string) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.sources[address]
}

// Close closes the port and every connection.
func (b *Balancer) Close() {
	b.listener.Close()
	b.mu.Lock()
	for conn := range b.open {
		conn.Close()
	}
	b.open = nil
	b.mu.Unlock()
	b.running.Wait()
}

func (b *Balancer) carry(near net.Conn) {
	defer near.Close()
	far := b.dial()
	if far == nil {
		return
	}
	defer far.Close()
	b.mu.Lock()
	if b.open == nil {
		b.mu.Unlock()
		return
	}
	b.open[near], b.open[far], b.sources[far.LocalAddr().String()] = true, true, true
	b.mu.Unlock()
	b.running.Go(func() {
		_, _ = io.Copy(far, near) // either end may break off
		far.Close()
	})
	_, _ = io.Copy(near, far)
	b.mu.Lock()
	defer b.mu.Unlock()
	delete(b.open, near)
	delete(b.open, far)
}

func (b *Balancer) dial() net.Conn {
	b.mu.Lock()
	b.turn++
	targets, turn := b.targets, b.turn
	b.mu.Unlock()
	for i := range targets {
		if far, err := b.dialer.Dial("tcp", targets[(turn+i)%len(targets)]); err == nil {
			return far
		}
	}
	return nil
}
