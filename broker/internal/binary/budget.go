package binary

import (
	"context"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/internal/wire"
	"github.com/geminga-mq/geminga/internal/wire/pb"
)

// bookkeeping is what a pending reply costs beyond the bytes of its message.
const bookkeeping = 256

// budget bounds bytes in flight. Waiters are served in order, so large messages
// do not starve, and one that exceeds the whole budget gets all of it.
type budget struct {
	limit int64
	free  *semaphore.Weighted
}

func newBudget(limit int64) budget { return budget{limit, semaphore.NewWeighted(limit)} }

func costWithin(limit int64, size int) int64 { return min(int64(size)+bookkeeping, limit) }

func (b budget) take(ctx context.Context, size int) error {
	return b.free.Acquire(ctx, costWithin(b.limit, size))
}

func (b budget) giveBack(size int) { b.free.Release(costWithin(b.limit, size)) }

// arrival is the room that a large frame has while it is read and handled.
type arrival struct {
	account *account
	size    int
}

// admit makes room for a large frame, of which only the beginning has been read.
func (c *conn) admit(head wire.Frame, size int) error {
	from := &c.server.commands
	if command, err := wire.ParseSend(head.Body); head.Kind == pb.Kind_SEND && err == nil {
		if p, _ := c.sender(command.Producer); p != nil { // send deals with one that is not there
			if err := p.pace(); err != nil {
				return err
			}
			from = p.arriving
		}
	}
	c.paused.Store(true)
	defer c.paused.Store(false)
	if err := c.server.arriving.take(c.ctx, from, size); err != nil {
		return err
	}
	c.arrival = arrival{from, size}
	c.uploading.Store(true)
	return nil
}

// endArrival gives back the room of the last frame, if that was large.
func (c *conn) endArrival(frames *wire.Reader) {
	if a := c.arrival; a.account != nil {
		frames.Release()
		c.arrival = arrival{}
		c.server.arriving.giveBack(a.account, a.size)
	}
}

// reserve makes room for a message of this size. Until there is some the socket
// is not read, which is how a producer is slowed down.
func (c *conn) reserve(a *account, size int) error {
	c.paused.Store(true)
	defer c.paused.Store(false)
	if err := c.inFlight.take(c.ctx, size); err != nil {
		return err
	}
	err := c.server.publishing.take(c.ctx, a, size)
	if err != nil {
		c.inFlight.giveBack(size)
	}
	return err
}

// pace keeps the socket unread while the producer is beyond its rate.
func (p *producer) pace() error {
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

func (c *conn) release(a *account, size int) {
	c.server.publishing.giveBack(a, size)
	c.inFlight.giveBack(size)
}
