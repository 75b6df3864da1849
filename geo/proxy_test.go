package geo

import (
	"io"
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"time"
)

// proxy is the network between two regions. A connection that has seen a cut passes nothing ever after,
// and neither end is told.
type proxy struct {
	address string
	cut     atomic.Bool
	// These are the pauses after each 16 KiB towards the target, and back.
	pace, paceBack atomic.Int64
	// delayBack is how long whatever the target sends is held.
	delayBack atomic.Int64
}

func startProxy(t testing.TB, target string) *proxy {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	p := &proxy{address: listener.Addr().String()}
	var running sync.WaitGroup
	running.Go(func() {
		for {
			near, err := listener.Accept()
			if err != nil {
				return
			}
			running.Go(func() { p.serve(near, target) })
		}
	})
	t.Cleanup(func() {
		listener.Close()
		running.Wait()
	})
	return p
}

// serve lasts until the dialler hangs up, so the dialler must be closed before the proxy.
func (p *proxy) serve(near net.Conn, target string) {
	defer near.Close()
	far, err := net.Dial("tcp", target)
	if err != nil {
		return
	}
	var dead atomic.Bool
	var back sync.WaitGroup
	defer back.Wait()
	defer far.Close()
	back.Go(func() { p.copy(near, delayedReader{far, &p.delayBack}, &dead, &p.paceBack) })
	p.copy(far, near, &dead, &p.pace)
}

func (p *proxy) copy(to io.Writer, from io.Reader, dead *atomic.Bool, pace *atomic.Int64) {
	buffer := make([]byte, 16<<10)
	for {
		n, err := from.Read(buffer)
		if err != nil {
			return
		}
		if p.cut.Load() {
			dead.Store(true)
		}
		if !dead.Load() {
			_, _ = to.Write(buffer[:n])
			time.Sleep(time.Duration(pace.Load()))
		}
	}
}

type delayedReader struct {
	io.Reader
	delay *atomic.Int64
}

func (r delayedReader) Read(p []byte) (int, error) {
	n, err := r.Reader.Read(p)
	time.Sleep(time.Duration(r.delay.Load()))
	return n, err
}
