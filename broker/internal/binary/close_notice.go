package binary

import (
	"errors"

	"github.com/geminga-mq/geminga/internal/wire/pb"
)

// On CLOSE_CONSUMER the Go client first sets its consumer reconnecting, and then stops passing messages to that id. If
// it is held up between the two, it does so to the consumer that has just subscribed again, which never hears another
// word. So a PING follows, and a SUBSCRIBE that overtakes the PONG is refused: the next try registers the id anew.

var errClosing = errors.New("the client has not finished closing this consumer: try again")

// closeNotices are the CLOSE_CONSUMER commands that a client is not known to be done with. They are guarded by conn.mu.
type closeNotices struct {
	order []uint64
	count map[uint64]int
}

func (n *closeNotices) add(id uint64) {
	if n.count == nil {
		n.count = map[uint64]int{}
	}
	n.order = append(n.order, id)
	n.count[id]++
}

func (n *closeNotices) confirmOldest() {
	if len(n.order) == 0 {
		return
	}
	id := n.order[0]
	n.order = n.order[1:]
	n.count[id]--
	if n.count[id] == 0 {
		delete(n.count, id)
	}
}

// sendClose has the client look the consumer's topic up and subscribe again. c.mu is held.
func (c *conn) sendClose(id uint64) {
	c.out.send(pb.Kind_CLOSE_CONSUMER, &pb.ClientRequest{Client: &id, Request: new(noRequestID)})
	if c.needsResubscribe && len(c.closeNotices.order) < maxAttached {
		c.closeNotices.add(id)
		c.out.send(pb.Kind_PING, nil)
	}
}

func (c *conn) checkNotClosing(id uint64) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closeNotices.count[id] > 0 {
		return errClosing
	}
	return nil
}
