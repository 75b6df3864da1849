package rpc

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"time"

	"github.com/geminga-mq/geminga/internal/tasks"
)

// A call that is unanswered after callTimeout fails. The others on its connection go on, unless the node has
// answered nothing for as long, or such calls add up to a quarter of the limit, which both ends hold until it closes.
// Nothing more is queued for a node that lets too many calls or bytes pile up.
const (
	callTimeout = 10 * time.Second

	// Any answer to this shows that a node is there, even that it has no such method.
	probeMethod = "ping"
)

var (
	errClosed  = errors.New("this node is shutting down")
	errTimeout = fmt.Errorf("no answer within %s", callTimeout)
)

// Done receives a call's outcome. The reply is its to keep. It must not block.
type Done = func(reply []byte, err error)

// Client makes calls to other nodes, over one connection to each.
type Client struct {
	dial  func(ctx context.Context, node string) (net.Conn, error)
	tasks *tasks.Group
	limit int

	mu          sync.Mutex
	connections map[string]*connection
}

// connection is one life of the connection to a node. Client.mu guards it.
type connection struct {
	out         *outbox
	disconnect  context.CancelCauseFunc
	lastID      uint64
	calls       map[uint64]call
	outstanding int // bytes
	limit       int
	answered    bool // since the last look for calls that are overdue
	lastAnswer  time.Time
}

type call struct {
	done   Done // nil once the call has timed out
	weight int
	sent   time.Time
}

// NewClient returns a client that connects with dial when it first needs a node, and has at most limit bytes under way to each.
func NewClient(dial func(ctx context.Context, node string) (net.Conn, error), limit int64) *Client {
	c := &Client{dial: dial, limit: int(limit), tasks: tasks.NewGroup(), connections: map[string]*connection{}}
	c.tasks.Every(time.Second, func(context.Context) { c.expire() })
	return c
}

// Close fails the calls under way.
func (c *Client) Close() { c.tasks.Stop() }

// Send starts a call and never blocks. done runs once, perhaps before Send
// returns. The parts of the request must never change afterwards.
func (c *Client) Send(node, method string, request [][]byte, done Done) {
	if err := c.enqueue(node, method, request, done); err != nil {
		done(nil, fmt.Errorf("node %s: %w", node, err))
	}
}

// Disconnect fails the calls under way to a node. The next call dials it again.
func (c *Client) Disconnect(node string, cause error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if l := c.connections[node]; l != nil {
		l.disconnect(cause)
		delete(c.connections, node)
	}
}

func (c *Client) enqueue(node, method string, request [][]byte, done Done) error {
	size := totalSize(request)
	if size > maxBody {
		return fmt.Errorf("a request of %d bytes is over the limit of %d", size, maxBody)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	l := c.connections[node]
	if l == nil {
		ctx, hangUp := context.WithCancelCause(c.tasks.Context())
		l = &connection{out: newOutbox(), disconnect: hangUp, calls: map[uint64]call{}, lastAnswer: time.Now(), limit: c.limit}
		if !c.tasks.Go(func(context.Context) { c.fail(node, l, c.run(ctx, node, l)) }) {
			hangUp(nil)
			return errClosed
		}
		c.connections[node] = l
	}
	return l.put(method, request, size, done)
}

func (l *connection) put(method string, request [][]byte, size int, done Done) error {
	// A small call, such as a ping, goes behind entries that have used up the limit. A large one always fits alone.
	if len(l.calls) >= maxUnanswered || size >= smallRequest && l.outstanding+size > max(l.limit, 2*size) {
		return errors.New("it is too far behind")
	}
	l.lastID++
	l.outstanding += size
	l.calls[l.lastID] = call{done: done, weight: size, sent: time.Now()}
	l.out.put(l.lastID, method, request)
	return nil
}

// run keeps a line until it breaks, and returns why it did.
func (c *Client) run(ctx context.Context, node string, l *connection) error {
	conn, err := c.dial(ctx, node)
	if err != nil {
		l.disconnect(err)
		return context.Cause(ctx)
	}
	context.AfterFunc(ctx, func() { _ = conn.Close() })
	var writer sync.WaitGroup
	writer.Go(func() { l.disconnect(l.out.drain(ctx, conn)) })
	l.disconnect(c.readReplies(node, l, bufio.NewReaderSize(conn, readBufferSize)))
	writer.Wait()
	return context.Cause(ctx)
}

func (c *Client) readReplies(node string, l *connection, reader *bufio.Reader) error {
	for {
		h, err := readHeader(reader)
		if err != nil {
			return err
		}
		body := make([]byte, h.size)
		if _, err := io.ReadFull(reader, body); err != nil {
			return err
		}
		c.mu.Lock()
		answered, ok := l.calls[h.id]
		delete(l.calls, h.id)
		l.outstanding -= answered.weight
		l.answered = true
		c.mu.Unlock()
		switch {
		case !ok:
			return fmt.Errorf("it answered call %d, which was not made", h.id)
		case answered.done == nil:
		case h.label == errorLabel:
			answered.done(nil, fmt.Errorf("node %s: %s", node, body))
		default:
			answered.done(body, nil)
		}
	}
}

func (c *Client) fail(node string, l *connection, cause error) {
	c.mu.Lock()
	if c.connections[node] == l {
		delete(c.connections, node)
	}
	c.mu.Unlock()
	err := fmt.Errorf("node %s: %w", node, cause)
	for _, unanswered := range l.calls {
		if unanswered.done != nil {
			unanswered.done(nil, err)
		}
	}
}

func (c *Client) expire() {
	overdue := map[string][]Done{}
	c.mu.Lock()
	for node, l := range c.connections {
		overdue[node] = l.expire(time.Now())
	}
	c.mu.Unlock()
	for node, calls := range overdue {
		for _, done := range calls {
			done(nil, fmt.Errorf("node %s: %w", node, errTimeout))
		}
	}
}

// expire takes the calls that are overdue from a line, and hangs up one that is of no more use.
func (l *connection) expire(now time.Time) (overdue []Done) {
	if l.answered {
		l.answered, l.lastAnswer = false, now
	}
	abandoned, longest := 0, time.Duration(0)
	for id, waiting := range l.calls {
		age := now.Sub(waiting.sent)
		if waiting.done != nil && age > callTimeout {
			overdue, waiting.done = append(overdue, waiting.done), nil
			l.calls[id] = waiting
		}
		longest = max(longest, age)
		if waiting.done == nil {
			abandoned += max(waiting.weight, smallRequest)
		}
	}
	switch silence := min(now.Sub(l.lastAnswer), longest); {
	case silence > callTimeout || abandoned > l.limit/4:
		l.disconnect(errTimeout)
	case silence > callTimeout/2:
		_ = l.put(probeMethod, nil, 0, func([]byte, error) {}) // a line that has no room for it is soon hung up
	}
	return overdue
}
