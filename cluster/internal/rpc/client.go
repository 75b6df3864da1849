package rpc

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"strings"
	"sync"
	"time"

	"github.com/geminga-mq/geminga/internal/errcode"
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

type Client struct {
	dial  func(ctx context.Context, node string) (net.Conn, error)
	tasks *tasks.Group
	limit int

	mu          sync.Mutex
	connections map[string]*connection
}

// connection is one connection to a node, from its dial until it breaks. Client.mu guards it.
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

func (c *Client) Send(node, method string, request [][]byte, done Done) {
	if err := c.enqueue(node, method, request, done); err != nil {
		done(nil, fmt.Errorf("node %s: %w", node, err))
	}
}

// Disconnect fails the calls under way to a node. The next call dials it again.
func (c *Client) Disconnect(node string, cause error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if cn := c.connections[node]; cn != nil {
		cn.disconnect(cause)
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
	cn := c.connections[node]
	if cn == nil {
		ctx, hangUp := context.WithCancelCause(c.tasks.Context())
		cn = &connection{out: newOutbox(), disconnect: hangUp, lastID: wantsCode, calls: map[uint64]call{}, lastAnswer: time.Now(), limit: c.limit}
		if !c.tasks.Go(func(context.Context) { c.fail(node, cn, c.run(ctx, node, cn)) }) {
			hangUp(nil)
			return errClosed
		}
		c.connections[node] = cn
	}
	return cn.put(method, request, size, done)
}

func (cn *connection) put(method string, request [][]byte, size int, done Done) error {
	// A small call, such as a ping, goes behind entries that have used up the limit. A large one always fits alone.
	if len(cn.calls) >= maxUnanswered || size >= smallRequest && cn.outstanding+size > max(cn.limit, 2*size) {
		return errors.New("it is too far behind")
	}
	cn.lastID++
	cn.outstanding += size
	cn.calls[cn.lastID] = call{done: done, weight: size, sent: time.Now()}
	cn.out.put(cn.lastID, method, request)
	return nil
}

// run serves a connection until it breaks, and returns why it did.
func (c *Client) run(ctx context.Context, node string, cn *connection) error {
	conn, err := c.dial(ctx, node)
	if err != nil {
		cn.disconnect(err)
		return context.Cause(ctx)
	}
	context.AfterFunc(ctx, func() { _ = conn.Close() })
	var writer sync.WaitGroup
	writer.Go(func() { cn.disconnect(cn.out.drain(ctx, conn)) })
	cn.disconnect(c.readReplies(node, cn, bufio.NewReaderSize(conn, readBufferSize)))
	writer.Wait()
	return context.Cause(ctx)
}

func (c *Client) readReplies(node string, cn *connection, reader *bufio.Reader) error {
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
		answered, ok := cn.calls[h.id]
		delete(cn.calls, h.id)
		cn.outstanding -= answered.weight
		cn.answered = true
		c.mu.Unlock()
		switch {
		case !ok:
			return fmt.Errorf("it answered call %d, which was not made", h.id)
		case answered.done == nil:
		case h.label != "":
			_, code, _ := strings.Cut(h.label, " ")
			answered.done(nil, errcode.Code(code).Errorf("node %s: %s", node, body))
		default:
			answered.done(body, nil)
		}
	}
}

func (c *Client) fail(node string, cn *connection, cause error) {
	c.mu.Lock()
	if c.connections[node] == cn {
		delete(c.connections, node)
	}
	c.mu.Unlock()
	err := fmt.Errorf("node %s: %w", node, cause)
	for _, unanswered := range cn.calls {
		if unanswered.done != nil {
			unanswered.done(nil, err)
		}
	}
}

func (c *Client) expire() {
	overdue := map[string][]Done{}
	c.mu.Lock()
	for node, cn := range c.connections {
		overdue[node] = cn.expire(time.Now())
	}
	c.mu.Unlock()
	for node, calls := range overdue {
		for _, done := range calls {
			done(nil, fmt.Errorf("node %s: %w", node, errTimeout))
		}
	}
}

// expire removes the calls that are overdue, and closes a connection that is of no more use.
func (cn *connection) expire(now time.Time) (overdue []Done) {
	if cn.answered {
		cn.answered, cn.lastAnswer = false, now
	}
	abandoned, longest := 0, time.Duration(0)
	for id, waiting := range cn.calls {
		age := now.Sub(waiting.sent)
		if waiting.done != nil && age > callTimeout {
			overdue, waiting.done = append(overdue, waiting.done), nil
			cn.calls[id] = waiting
		}
		longest = max(longest, age)
		if waiting.done == nil {
			abandoned += max(waiting.weight, smallRequest)
		}
	}
	switch silence := min(now.Sub(cn.lastAnswer), longest); {
	case silence > callTimeout || abandoned > cn.limit/4:
		cn.disconnect(errTimeout)
	case silence > callTimeout/2:
		_ = cn.put(probeMethod, nil, 0, func([]byte, error) {}) // a connection with no room for it is soon closed
	}
	return overdue
}
