package tasks

import (
	"context"
	"sync"
	"time"
)

// Signal wakes whoever receives from a channel that has room for one. It never blocks, and signals that have not been
// received count as one.
func Signal(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

// Await waits for a channel to be signalled or closed, and reports false if ctx ended first.
func Await(ctx context.Context, c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	case <-ctx.Done():
		return false
	}
}

// Send waits for a channel to take a value, and reports false if ctx ended first.
func Send[T any](ctx context.Context, c chan<- T, value T) bool {
	select {
	case c <- value:
		return true
	case <-ctx.Done():
		return false
	}
}

// AwaitAtMost is Await for a caller that goes on in any case, after a timeout at the latest.
func AwaitAtMost(ctx context.Context, c <-chan struct{}, timeout time.Duration) {
	select {
	case <-c:
	case <-time.After(timeout):
	case <-ctx.Done():
	}
}

// AwaitOutcome returns what a channel gives, or ctx's error if that ends first.
func AwaitOutcome(ctx context.Context, outcome <-chan error) error {
	select {
	case err := <-outcome:
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}

// AwaitCallback turns a call that answers by callback into one that blocks. It returns ctx's error if that ends first.
func AwaitCallback[T any](ctx context.Context, call func(done func(T, error))) (T, error) {
	type outcome struct {
		value T
		err   error
	}
	answered := make(chan outcome, 1)
	call(func(value T, err error) { answered <- outcome{value, err} })
	select {
	case o := <-answered:
		return o.value, o.err
	case <-ctx.Done():
		var none T
		return none, ctx.Err()
	}
}

// Broadcast wakes all who wait for some state to change. The zero value is ready.
type Broadcast struct {
	mu   sync.Mutex
	next chan struct{}
}

// Next returns a channel that the next Notify closes. To miss no change, call it before reading the state.
func (b *Broadcast) Next() <-chan struct{} {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.next == nil {
		b.next = make(chan struct{})
	}
	return b.next
}

// Notify is called once the state has changed.
func (b *Broadcast) Notify() {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.next != nil {
		close(b.next)
		b.next = nil
	}
}
