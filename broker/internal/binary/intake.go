package binary

import (
	"sync/atomic"

	"golang.org/x/sync/semaphore"

	"github.com/geminga-mq/geminga/internal/wire"
)

const (
	// One connection may fill this fraction of the node's publish buffer.
	connShare = 4
	// replyOverhead is what a pending reply costs beyond the bytes of its message.
	replyOverhead = 256
)

// costWithin gives a message that exceeds a whole budget all of it.
func costWithin(limit int64, size int) int64 { return min(int64(size)+replyOverhead, limit) }

// intake reserves memory for what one connection sends. Until there is some, the socket is not read, which is how a
// producer is slowed down. Only the read loop reserves.
type intake struct {
	conn                       *conn
	frameBudget, publishBudget *fairBudget // the node's

	// inFlight is the connection's share of publishBudget.
	inFlight      *semaphore.Weighted
	inFlightLimit int64

	// The large frame that is being read or handled, if the account is set.
	frameAccount *tenantUsage
	frameSize    int
	readingFrame atomic.Bool // the rest of it has yet to come

	// corked are the producers whose latest messages have yet to go to the bookies. They do before any wait, since
	// the memory that is waited for may be theirs.
	corked []*producer

	// How much had been received so many ticks ago. Only sendsSlowly uses these.
	receivedBefore int64
	ticksSince     int
}

func newIntake(c *conn, frameBudget, publishBudget *fairBudget) *intake {
	limit := max(1, publishBudget.limit/connShare)
	return &intake{conn: c, frameBudget: frameBudget, publishBudget: publishBudget, inFlight: semaphore.NewWeighted(limit), inFlightLimit: limit}
}

func (in *intake) reserveLargeFrame(a *tenantUsage, size int) error {
	in.conn.paused.Store(true)
	defer in.conn.paused.Store(false)
	if err := in.frameBudget.acquire(in.conn.ctx, a, size); err != nil {
		return err
	}
	in.frameAccount, in.frameSize = a, size
	in.readingFrame.Store(true)
	return nil
}

// frameRead notes that a frame of any size has come whole.
func (in *intake) frameRead() {
	if in.frameAccount != nil {
		in.readingFrame.Store(false)
	}
}

// releaseLargeFrame releases the memory of the last frame, if that was large.
func (in *intake) releaseLargeFrame(frames *wire.Reader) {
	if in.frameAccount != nil {
		frames.Release()
		in.frameBudget.release(in.frameAccount, in.frameSize)
		in.frameAccount = nil
	}
}

// sendsSlowly counts a tick, and reports whether a large frame is coming too slowly.
func (in *intake) sendsSlowly() bool {
	if received := in.conn.received.Load(); !in.readingFrame.Load() || received-in.receivedBefore >= slowSenderBytes {
		in.receivedBefore, in.ticksSince = received, 0
	}
	in.ticksSince++
	return in.ticksSince > slowSenderTicks
}

// reservePublishBuffer makes room for a message of this size.
func (in *intake) reservePublishBuffer(a *tenantUsage, size int) error {
	cost := costWithin(in.inFlightLimit, size)
	withinShare := in.inFlight.TryAcquire(cost)
	if withinShare && in.publishBudget.tryAcquire(a, size) {
		return nil
	}
	in.uncork()
	in.conn.paused.Store(true)
	defer in.conn.paused.Store(false)
	if !withinShare {
		if err := in.inFlight.Acquire(in.conn.ctx, cost); err != nil {
			return err
		}
	}
	err := in.publishBudget.acquire(in.conn.ctx, a, size)
	if err != nil {
		in.inFlight.Release(cost)
	}
	return err
}

func (in *intake) releasePublishBuffer(a *tenantUsage, size int) {
	in.publishBudget.release(a, size)
	in.inFlight.Release(costWithin(in.inFlightLimit, size))
}

func (in *intake) cork(p *producer) {
	if !p.corked {
		p.corked = true
		p.attached.Cork()
		in.corked = append(in.corked, p)
	}
}

func (in *intake) uncork() {
	for _, p := range in.corked {
		p.corked = false
		p.attached.Uncork()
	}
	clear(in.corked)
	in.corked = in.corked[:0]
}
