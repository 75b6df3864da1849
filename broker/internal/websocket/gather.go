package websocket

import (
	"bufio"
	"net"
	"net/http"
	"sync"
	"time"
)

const (
	maxGathered = 16 << 10
	// flushTimeout is how long closing waits for a peer to take what has been gathered.
	flushTimeout = time.Second
)

// gatheringConn writes in the background, so that the frames which come during one system call share the next. A write
// blocks only while maxGathered bytes wait, and fails if an earlier one has. Close ends its goroutine.
type gatheringConn struct {
	net.Conn

	mu       sync.Mutex
	progress sync.Cond
	gathered []byte
	writing  bool
	err      error
}

func gather(conn net.Conn) *gatheringConn {
	c := &gatheringConn{Conn: conn}
	c.progress.L = &c.mu
	return c
}

func (c *gatheringConn) Write(p []byte) (int, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for c.writing && len(c.gathered)+len(p) > maxGathered {
		c.progress.Wait()
	}
	switch {
	case c.err != nil:
	case len(p) > maxGathered:
		_, c.err = c.Conn.Write(p)
	default:
		c.gathered = append(c.gathered, p...)
		if !c.writing {
			c.writing = true
			go c.flush()
		}
	}
	if c.err != nil {
		return 0, c.err
	}
	return len(p), nil
}

func (c *gatheringConn) flush() {
	c.mu.Lock()
	defer c.mu.Unlock()
	for len(c.gathered) > 0 && c.err == nil {
		frames := c.gathered
		c.gathered = nil
		c.progress.Broadcast()
		c.mu.Unlock()
		_, err := c.Conn.Write(frames)
		if err != nil {
			_ = c.SetReadDeadline(time.Unix(1, 0)) // there may be no further write to report it
		}
		c.mu.Lock()
		c.err = err
	}
	c.writing = false
	c.progress.Broadcast()
}

func (c *gatheringConn) Close() error {
	_ = c.SetWriteDeadline(time.Now().Add(flushTimeout)) // if this fails, so do the writes
	c.mu.Lock()
	for c.writing {
		c.progress.Wait()
	}
	c.err = net.ErrClosed
	c.mu.Unlock()
	return c.Conn.Close()
}

// gatheringUpgrade gives whoever takes over its connection a gatheringConn.
type gatheringUpgrade struct{ http.ResponseWriter }

func (u gatheringUpgrade) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	conn, buffers, err := http.NewResponseController(u.ResponseWriter).Hijack()
	if err == nil {
		conn = gather(conn)
		buffers.Writer.Reset(conn)
	}
	return conn, buffers, err
}
