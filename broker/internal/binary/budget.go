package binary

import (
	"context"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/internal/wire"
	"github.com/geminga-mq/geminga/internal/wire/pb"
)

// replyOverhead is what a pending reply costs beyond the bytes of its message.
const replyOverhead = 256

// budget bounds bytes in flight. Waiters are served in order, so large messages
// do not starve, and one that exceeds the whole budget gets all of it.
type budget struct {
	limit int64
	free  *semaphore.Weighted
}

func newBudget(limit int64) budget { return budget{limit, semaphore.NewWeighted(limit)} }

func costWithin(limit int64, size int) int64 { return min(int64(size)+replyOverhead, limit) }

func (b budget) acquire(ctx context.Context, size int) error {
	return b.free.Acquire(ctx, costWithin(b.limit, size))
}

func (b budget) release(size int) { b.free.Release(costWithin(b.limit, size)) }

// frameReservation is the memory reserved for a large frame while it is read and handled.
type frameReservation struct {
	account *tenantUsage
	size    int
}

// reserveLargeFrame waits for memory for a large frame, of which only the header has been read.
func (c *conn) reserveLargeFrame(head wire.Frame, size int) error {
	from := &c.server.commandUsage
	if command, err := wire.ParseSend(head.Body); head.Kind == pb.Kind_SEND && err == nil {
		if p, _ := c.producerForSend(command.Producer); p != nil { // send deals with one that is not there
			if err := p.waitForPublishRate(); err != nil {
				return err
			}
			from = p.frameBudget
		}
	}
	c.paused.Store(true)
	defer c.paused.Store(false)
	if err := c.server.frameBudget.acquire(c.ctx, from, size); err != nil {
		return err
	}
	c.largeFrame = frameReservation{from, size}
	c.readingLargeFrame.Store(true)
	return nil
}

// releaseLargeFrame releases the memory of the last frame, if that was large.
func (c *conn) releaseLargeFrame(frames *wire.Reader) {
	if a := c.largeFrame; a.account != nil {
		frames.Release()
		c.largeFrame = frameReservation{}
		c.server.frameBudget.release(a.account, a.size)
	}
}

// reservePublishBuffer makes room for a message of this size. Until there is some the socket
// is not read, which is how a producer is slowed down.
func (c *conn) reservePublishBuffer(a *tenantUsage, size int) error {
	c.paused.Store(true)
	defer c.paused.Store(false)
	if err := c.inFlight.acquire(c.ctx, size); err != nil {
		return err
	}
	err := c.server.publishBudget.acquire(c.ctx, a, size)
	if err != nil {
		c.inFlight.release(size)
	}
	return err
}

// waitForPublishRate keeps the socket unread while the producer is beyond its rate.
func (p *producer) waitForPublishRate() error {
	pause := p.attached.Pause()
	if pause == 0 {
		return nil
	}
	c := p.conn
	c.paused.Store(true)
	defer c.paused.Store(false)
	for pinged := time.Now(); pause > 0; pause = p.attached.Pause() {
		if !tasks.Sleep(c.ctx, pause) {
			return c.ctx.Err()
		}
		// The client's own pings go unanswered meanwhile, and it would take us for
		// dead. Writing is also the only way left to find out that it has hung up.
		if time.Since(pinged) > c.server.options.KeepAlive/2 {
			pinged = time.Now()
			c.out.send(pb.Kind_PING, nil)
		}
	}
	return nil
}

func (c *conn) releasePublishBuffer(a *tenantUsage, size int) {
	c.server.publishBudget.release(a, size)
	c.inFlight.release(size)
}
