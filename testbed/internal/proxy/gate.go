package proxy

import (
	"context"
	"sync"
)

// Gate is what a cut shuts: the way from one party to another, on however many connections. It starts open.
type Gate struct {
	// Bottleneck, unless nil, limits the bandwidth. Gates may share one. It is set before the gate is used.
	Bottleneck *Bottleneck

	mu      sync.RWMutex  // held for reading by whatever is passing
	reopens chan struct{} // nil while the gate is open
}

// Shut returns once nothing passes any more. Neither end is told, not even that the other has gone.
// A new connection is accepted, since only the kernel could prevent that, and then hears nothing.
func (g *Gate) Shut() {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.reopens == nil {
		g.reopens = make(chan struct{})
	}
}

// Open lets connections go on from the byte at which they were cut.
func (g *Gate) Open() {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.reopens != nil {
		close(g.reopens)
		g.reopens = nil
	}
}

// IsOpen reports whether bytes pass.
func (g *Gate) IsOpen() bool {
	g.mu.RLock()
	defer g.mu.RUnlock()
	return g.reopens == nil
}

// pass runs act once the gate is open, and keeps it open meanwhile, so act must be brief.
func (g *Gate) pass(ctx context.Context, act func() error) error {
	for {
		g.mu.RLock()
		reopens := g.reopens
		if reopens == nil {
			defer g.mu.RUnlock()
			return act()
		}
		g.mu.RUnlock()
		select {
		case <-reopens:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

func (g *Gate) wait(ctx context.Context) error { return g.pass(ctx, ctx.Err) }
