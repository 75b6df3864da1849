// Package load sends messages through any broker's client, and counts and times them.
package load

import (
	"bytes"
	"context"
	"encoding/binary"
	"fmt"
	"sync/atomic"
	"time"
)

// StampSize is how much of a payload carries the time at which it was due.
const StampSize = 8

const pollInterval = time.Millisecond

// A Sender is a client's producer. One goroutine calls it, unless it waits for each receipt.
type Sender interface {
	// Send blocks while the client's window is full. Unless it fails, done is called once, with the broker's answer.
	Send(ctx context.Context, payload []byte, done func(error)) error
	// Flush sends whatever waits for a batch to fill.
	Flush(ctx context.Context) error
	Close()
}

// Plan says what to publish.
type Plan struct {
	Size int
	// Sending ends after Count messages or, if that is 0, after Duration.
	Count    int64
	Duration time.Duration
	// Rate is in messages a second; 0 is as fast as the client takes them. At a fixed rate each message has a time at
	// which it is due, and its latency counts from then. So a stall is charged to every message that it held up.
	Rate float64
	// Lead, unless 0, is how many messages sending may be ahead of receiving.
	Lead int64
	// TimeReceipts fills the meter's ToReceipt. Stamp lets a receiver fill its ToDelivery, for a copy of each payload.
	TimeReceipts, Stamp bool
}

// Meter counts one stream of messages. Its senders and receivers share a process, and so a clock.
type Meter struct {
	Sent, Receipted, Received atomic.Int64
	ToReceipt, ToDelivery     Histogram

	epoch    time.Time
	patience time.Duration
	failure  atomic.Pointer[error]
}

// NewMeter returns a meter whose waits fail once nothing has moved for as long as patience.
func NewMeter(patience time.Duration) *Meter { return &Meter{epoch: time.Now(), patience: patience} }

// Reset forgets a warm-up, of which nothing may still be on its way.
func (m *Meter) Reset() {
	m.Sent.Store(0)
	m.Receipted.Store(0)
	m.Received.Store(0)
	m.ToReceipt.reset()
	m.ToDelivery.reset()
}

// Fail ends whatever is publishing or waiting. The first error is kept.
func (m *Meter) Fail(err error) { m.failure.CompareAndSwap(nil, &err) }

func (m *Meter) err(ctx context.Context) error {
	if err := m.failure.Load(); err != nil {
		return *err
	}
	return ctx.Err()
}

func (m *Meter) now() time.Duration { return time.Since(m.epoch) }

// Publish carries out a plan, and returns once every message has a receipt.
func (m *Meter) Publish(ctx context.Context, sender Sender, plan Plan) error {
	if plan.Count == 0 && plan.Rate > 0 {
		plan.Count = max(int64(plan.Rate*plan.Duration.Seconds()), 1) // however late the last ones are
	}
	source, start, counted := newPayloads(plan.Size), m.now(), m.receipt
	for i := int64(0); plan.Count == 0 || i < plan.Count; i++ {
		if plan.Lead > 0 && m.Sent.Load()-m.Received.Load() >= plan.Lead {
			if err := m.await(ctx, "arrived", &m.Received, m.Sent.Load()-plan.Lead*3/4); err != nil {
				return err
			}
		}
		due := m.now()
		if plan.Rate > 0 {
			now := due
			due = start + time.Duration(float64(i)/plan.Rate*float64(time.Second))
			Sleep(ctx, due-now)
		} else if plan.Count == 0 && i > 0 && due-start >= plan.Duration {
			break
		}
		if err := m.err(ctx); err != nil {
			return err
		}
		payload, done := source.next(), counted
		if plan.Stamp {
			payload = bytes.Clone(payload)
			binary.BigEndian.PutUint64(payload, uint64(due))
		}
		if plan.TimeReceipts {
			done = m.timedReceipt(due)
		}
		m.Sent.Add(1)
		if err := sender.Send(ctx, payload, done); err != nil {
			return err
		}
	}
	if err := sender.Flush(ctx); err != nil {
		m.Fail(err) // a message's own failure says more
	}
	return m.await(ctx, "have a receipt", &m.Receipted, m.Sent.Load())
}

func (m *Meter) receipt(err error) {
	if err != nil {
		m.Fail(err)
		return
	}
	m.Receipted.Add(1)
}

func (m *Meter) timedReceipt(due time.Duration) func(error) {
	return func(err error) {
		if err == nil {
			m.ToReceipt.Record(m.now() - due)
		}
		m.receipt(err)
	}
}

// Receive counts a message that a consumer has got.
func (m *Meter) Receive([]byte) { m.Received.Add(1) }

// ReceiveStamped is Receive for a plan with Stamp.
func (m *Meter) ReceiveStamped(payload []byte) {
	if len(payload) < StampSize {
		m.Fail(fmt.Errorf("a message of %d bytes came, which was never sent", len(payload)))
		return
	}
	m.ToDelivery.Record(m.now() - time.Duration(binary.BigEndian.Uint64(payload)))
	m.Received.Add(1)
}

// AwaitReceived returns once as many messages have been received as have a receipt.
func (m *Meter) AwaitReceived(ctx context.Context) error {
	return m.await(ctx, "arrived", &m.Received, m.Receipted.Load())
}

func (m *Meter) await(ctx context.Context, what string, counter *atomic.Int64, want int64) error {
	for last, moved := int64(-1), m.now(); ; Sleep(ctx, pollInterval) {
		switch n, err := counter.Load(), m.err(ctx); {
		case err != nil:
			return err
		case n >= want:
			return nil
		case n != last:
			last, moved = n, m.now()
		case m.now()-moved > m.patience:
			return fmt.Errorf("only %d of %d messages %s, and none for %v", n, m.Sent.Load(), what, m.patience)
		}
	}
}

// Sleep waits for d, or until ctx ends.
func Sleep(ctx context.Context, d time.Duration) {
	if d <= 0 {
		return
	}
	select {
	case <-time.After(d):
	case <-ctx.Done():
	}
}
