// Package proxy stands in for a network: a TCP relay that adds delay, limits bandwidth and can be cut, with no
// need for root.
package proxy

import (
	"context"
	"io"
	"net"
	"sync"
	"time"
)

// dialTimeout is how long a dial hangs on a cut link. It is about when Linux gives up on a SYN.
const dialTimeout = 2 * time.Minute

// Link is the gates that a connection passes: Out from the caller, and Back to it.
type Link struct{ Out, Back *Gate }

// A Router chooses the link of a new connection. It may read from the caller to do so, and
// returns what the target is to get in place of that.
type Router func(caller io.Reader) (link Link, opening []byte, err error)

// Fixed is the router for a port that only one party dials.
func Fixed(link Link) Router {
	return func(io.Reader) (Link, []byte, error) { return link, nil, nil }
}

// Proxy relays the connections that it accepts to one target, or to several in turn.
type Proxy struct {
	listener net.Listener
	delay    time.Duration // in each direction
	route    Router

	stop    context.CancelFunc
	running sync.WaitGroup

	mu         sync.Mutex
	targets    []string
	turn       int
	redirected context.Context // ends when the target changes
	redirect   context.CancelFunc
}

// Start takes over a TCP listener and relays to target, adding rtt to every round trip.
func Start(listener net.Listener, target string, rtt time.Duration, route Router) *Proxy {
	ctx, stop := context.WithCancel(context.Background())
	p := &Proxy{listener: listener, targets: []string{target}, delay: rtt / 2, route: route, stop: stop}
	p.redirected, p.redirect = context.WithCancel(context.Background())
	p.running.Go(func() { p.accept(ctx) })
	return p
}

// Address is the host:port to dial in place of the target.
func (p *Proxy) Address() string { return p.listener.Addr().String() }

// Redirect closes every connection, and relays new ones to another target.
func (p *Proxy) Redirect(target string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.redirect()
	p.targets = []string{target}
	p.redirected, p.redirect = context.WithCancel(context.Background())
}

// Balance relays new connections to each of the targets in turn, and leaves the open ones alone.
func (p *Proxy) Balance(first string, others ...string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.targets = append([]string{first}, others...)
}

// Close closes the port and every connection.
func (p *Proxy) Close() {
	p.stop()
	p.listener.Close()
	p.running.Wait()
}

func (p *Proxy) accept(ctx context.Context) {
	for ctx.Err() == nil {
		conn, err := p.listener.Accept()
		if err != nil {
			sleep(ctx, 10*time.Millisecond) // closed, or out of file descriptors for now
			continue
		}
		p.running.Go(func() { p.relay(ctx, conn.(*net.TCPConn)) })
	}
}

func (p *Proxy) relay(ctx context.Context, client *net.TCPConn) {
	ctx, hangUp := context.WithCancel(ctx)
	defer hangUp()
	p.mu.Lock()
	p.turn++
	target := p.targets[p.turn%len(p.targets)]
	defer context.AfterFunc(p.redirected, hangUp)()
	p.mu.Unlock()
	defer client.Close()
	defer context.AfterFunc(ctx, func() { client.Close() })()
	link, opening, err := p.route(client)
	if err != nil {
		return
	}
	out, back := lane{link.Out, p.delay}, lane{link.Back, p.delay}
	server, err := dial(ctx, target, link)
	if err != nil {
		return
	}
	defer server.Close()
	defer context.AfterFunc(ctx, func() { server.Close() })()

	var directions sync.WaitGroup
	directions.Go(func() {
		if out.write(ctx, server, opening) == nil {
			out.carry(ctx, client, server)
		}
	})
	directions.Go(func() { back.carry(ctx, server, client) })
	directions.Wait()
	// Closing would tell both ends something.
	_ = link.Out.wait(ctx)
	_ = link.Back.wait(ctx)
}

func dial(ctx context.Context, target string, link Link) (*net.TCPConn, error) {
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	if err := link.Out.wait(ctx); err != nil {
		return nil, err
	}
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", target)
	if err != nil {
		_ = link.Back.wait(ctx) // a refusal has to travel too
		return nil, err
	}
	return conn.(*net.TCPConn), nil
}

func sleep(ctx context.Context, d time.Duration) {
	if d <= 0 {
		return
	}
	select {
	case <-time.After(d):
	case <-ctx.Done():
	}
}
