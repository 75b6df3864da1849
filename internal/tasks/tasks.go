// Package tasks gives goroutines an owner that can stop them and wait for them, and retries work that fails.
package tasks

import (
	"context"
	"net"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
)

// Group owns goroutines. Unlike a sync.WaitGroup, it may be asked for a new
// one while it is being stopped, which is what callbacks from other goroutines do.
//
// The zero Group is ready, and has a context only while it has tasks. That suits an owner of which a node has very many,
// nearly all idle. Its tasks must leave nothing behind that waits for their context to end.
type Group struct {
	mu      sync.Mutex
	ctx     context.Context
	cancel  context.CancelFunc
	users   int32 // the tasks that run, unless kept
	kept    bool  // ctx has been handed out or ended, and so must stay
	running sync.WaitGroup
	stops   []func()
}

// NewGroup returns a group with one context, which lasts until Stop.
func NewGroup() *Group {
	g := new(Group)
	g.Context()
	return g
}

// Context ends when the group is stopped.
func (g *Group) Context() context.Context {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.kept = true
	return g.context()
}

// context makes the context if there is none. mu is held.
func (g *Group) context() context.Context {
	if g.ctx == nil {
		g.ctx, g.cancel = context.WithCancel(context.Background())
	}
	return g.ctx
}

// Go runs task in a goroutine, unless the group has been stopped.
func (g *Group) Go(task func(context.Context)) (started bool) {
	g.mu.Lock()
	defer g.mu.Unlock()
	ctx := g.context()
	if ctx.Err() != nil {
		return false
	}
	if g.kept {
		g.running.Go(func() { task(ctx) })
		return true
	}
	g.users++
	g.running.Go(func() {
		defer g.release()
		task(ctx)
	})
	return true
}

func (g *Group) release() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.users--
	if g.users == 0 && !g.kept {
		g.ctx, g.cancel = nil, nil
	}
}

// Every runs task again and again, with a pause before each run.
func (g *Group) Every(pause time.Duration, task func(context.Context)) {
	g.Go(func(ctx context.Context) {
		for Sleep(ctx, pause) {
			task(ctx)
		}
	})
}

// NowAndEvery is Every without the first pause.
func (g *Group) NowAndEvery(pause time.Duration, task func(context.Context)) {
	g.Go(func(ctx context.Context) {
		for more := true; more; more = Sleep(ctx, pause) {
			task(ctx)
		}
	})
}

// OnSignal runs task whenever a channel has been signalled, one run at a time.
func (g *Group) OnSignal(c <-chan struct{}, task func(context.Context)) {
	g.Go(func(ctx context.Context) {
		for Await(ctx, c) {
			task(ctx)
		}
	})
}

// Accept takes over a listener, and gives each connection to a task of its own, which is to close it.
func (g *Group) Accept(listener net.Listener, serve func(context.Context, net.Conn)) {
	context.AfterFunc(g.Context(), func() { _ = listener.Close() })
	g.Go(func(context.Context) {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			if !g.Go(func(ctx context.Context) { serve(ctx, conn) }) {
				_ = conn.Close()
			}
		}
	})
}

// OnStop gives the group what ends its owner's handlers and watches. It must not be called during or after Stop.
func (g *Group) OnStop(stops ...func()) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.stops = append(g.stops, stops...)
}

// Stop calls what OnStop was given, in order, and then ends the tasks' context and waits for them. A task must not call it.
func (g *Group) Stop() {
	g.mu.Lock()
	stops := g.stops
	g.stops = nil
	g.mu.Unlock()
	for _, stop := range stops {
		stop()
	}
	g.Context()
	g.mu.Lock()
	g.cancel()
	g.mu.Unlock()
	g.running.Wait()
}

// Sleep pauses, and reports false if ctx ended first.
func Sleep(ctx context.Context, pause time.Duration) bool {
	select {
	case <-time.After(pause):
		return true
	case <-ctx.Done():
		return false
	}
}

// Each calls task for every item, at most limit at a time, and waits for them all.
func Each[T any](items []T, limit int, task func(T)) {
	var running sync.WaitGroup
	slots := make(chan struct{}, limit)
	for _, item := range items {
		slots <- struct{}{}
		running.Go(func() {
			defer func() { <-slots }()
			task(item)
		})
	}
	running.Wait()
}

// Gather is Each for a question. It returns each key's answer, or else its failure.
func Gather[K comparable, T any](keys []K, limit int, ask func(K) (T, error)) (answers map[K]T, failures map[K]error) {
	answers, failures = map[K]T{}, map[K]error{}
	var mu sync.Mutex
	Each(keys, limit, func(key K) {
		answer, err := ask(key)
		mu.Lock()
		defer mu.Unlock()
		if err != nil {
			failures[key] = err
		} else {
			answers[key] = answer
		}
	})
	return answers, failures
}

// fanOut is how many topics, nodes or regions one request works on at a time.
const fanOut = 16

// All does some work for every item, a few at a time, even after one has failed. It returns the first error.
func All[T any](items []T, work func(T) error) error {
	_, err := Map(items, func(item T) (struct{}, error) { return struct{}{}, work(item) })
	return err
}

// Map is All for work that has results, which keep the items' order.
func Map[T, R any](items []T, work func(T) (R, error)) ([]R, error) {
	results := make([]R, len(items))
	var running errgroup.Group
	running.SetLimit(fanOut)
	for i, item := range items {
		running.Go(func() (err error) {
			results[i], err = work(item)
			return err
		})
	}
	return results, running.Wait()
}
