package websocket

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/geminga-mq/geminga/internal/batch"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/memory"
	"github.com/geminga-mq/geminga/internal/tasks"
)

const (
	// socketBuffer is what one socket may hold of the messages on their way through it, and then one more.
	socketBuffer = 8 << 20
	// About what a socket and each of its broker connections take in bytes, with their goroutines and the owner's end.
	socketCost, brokerConnCost = 128 << 10, 32 << 10
	// messageCost is a message's overhead. The copies that are made of a message below largeMessage are covered by
	// socketCost.
	messageCost, largeMessage = 256, 16 << 10

	// While its tenant may hold no more, a socket that holds stuckBytes and has passed nothing on for stuckAfter is closed.
	stuckBytes         = 64 << 10
	stuckAfter         = 10 * time.Second
	stuckCheckInterval = time.Second
	// A socket that holds no message looks whether others have made room, less and less often.
	firstPoll, lastPoll = time.Millisecond, 250 * time.Millisecond
)

var errStuck = errors.New("the socket has passed nothing on for too long, and others need its memory (memoryBudget)")

// costOf returns what a message takes on its way through a socket: as it came, opened, and as JSON.
func costOf(size, opened int64) int64 {
	opened = max(size, opened)
	if opened < largeMessage {
		return messageCost + size
	}
	return messageCost + size + 2*opened
}

// costOfEntry is costOf for what an owner has sent.
func costOfEntry(stored []byte) int64 {
	h, _ := batch.ReadHeader(stored) // one that cannot be read is not opened either
	return costOf(int64(len(stored)), int64(min(h.PlainSize, batch.MaxSize)))
}

// buffer is what one socket holds of its tenant's memory.
type buffer struct {
	// released wakes a partitionConsumer or the reader that waits for the socket's own messages to move on.
	released chan struct{}

	mu     sync.Mutex
	closed bool
	// conns is for the socket and its broker connections, which last as a client does.
	conns memory.Charge
	// charge is for the rest: the chunks and ids that it remembers, and the messages.
	charge               memory.Charge
	stateBytes, messages int64
	lastProgress         time.Time // when a message last left, or came into the empty buffer
}

func newBuffer(shares memory.Shares, tenant string) *buffer {
	return &buffer{
		released: make(chan struct{}, 1), lastProgress: time.Now(),
		conns:  memory.Charge{Account: shares.Topics.Account(tenant)},
		charge: memory.Charge{Account: shares.WebSockets.Account(tenant)},
	}
}

func (b *buffer) change(edit func()) {
	b.mu.Lock()
	defer b.mu.Unlock()
	edit()
	if !b.closed {
		b.charge.Set(b.stateBytes + b.messages)
	}
}

func (b *buffer) close() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.closed = true
	for _, charge := range []*memory.Charge{&b.conns, &b.charge} {
		charge.Set(0)
		charge.Account.Close()
	}
}

// acquire waits until the socket may hold another message. While its tenant is nearly full, that is one at a time.
// One that is not wanted yet is read ahead only while the tenant has plenty of room.
func (b *buffer) acquire(ctx context.Context, cost int64, wanted func() bool) error {
	account := b.charge.Account
	for pauses := (tasks.Backoff{Min: firstPoll, Max: lastPoll}); ; {
		var granted bool
		var poll <-chan time.Time
		early := account.HalfFull() && !wanted()
		b.change(func() {
			switch {
			case early:
			case b.messages > 0:
				granted = b.messages < socketBuffer && !account.NearlyFull()
			case account.Full():
				poll = time.After(pauses.Next())
			default:
				granted, b.lastProgress = true, time.Now()
			}
			if granted {
				b.messages += cost
			}
		})
		if granted {
			tasks.Signal(b.released) // another partitionConsumer may wait too
			return nil
		}
		select {
		case <-b.released:
		case <-poll:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// adjust changes the cost of a message that is held, once its size is known.
func (b *buffer) adjust(by int64) {
	b.change(func() { b.messages += by })
	if by < 0 {
		tasks.Signal(b.released)
	}
}

func (b *buffer) release(cost int64) {
	b.change(func() { b.messages, b.lastProgress = b.messages-cost, time.Now() })
	tasks.Signal(b.released)
}

// addConns charges for so many more, and with the first for the socket. Only a new socket is refused.
func (b *buffer) addConns(count int) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	first := b.conns.Bytes() == 0
	b.conns.Set(max(b.conns.Bytes(), socketCost) + int64(count)*brokerConnCost)
	if first && b.conns.Account.Full() {
		return refusal(errcode.Unavailable, "the node takes no further WebSocket for now: "+b.conns.Account.Refusal().Error())
	}
	return nil
}

// setStateBytes is called after any change to a consumer's window. It wakes acquire, since a message may now be wanted.
func (b *buffer) setStateBytes(bytes int64) {
	b.change(func() { b.stateBytes = bytes })
	tasks.Signal(b.released)
}

func (b *buffer) stuck(now time.Time) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.stateBytes+b.messages >= stuckBytes && now.Sub(b.lastProgress) >= stuckAfter && b.charge.Account.Full()
}
