package tasks

import (
	"bytes"
	"context"
	"errors"
	"io"
	"log/slog"
	"net"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

func TestBroadcastWakesOnlyThoseWhoAskedBefore(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		var b Broadcast
		b.Notify()
		first, second := b.Next(), b.Next()
		b.Notify()
		if !Await(ctx, first) || !Await(ctx, second) {
			t.Error("a waiter missed the change")
		}
		if Await(ctx, b.Next()) {
			t.Error("a later waiter was woken by it")
		}
	})
}

func TestUntilWarnsNowAndThenAndEndsWithItsContext(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), 14*time.Second)
		defer cancel()
		var log bytes.Buffer
		err := Until(ctx, time.Second, slog.New(slog.NewTextHandler(&log, nil)), "waiting", func() (bool, error) { return false, io.EOF })
		if !errors.Is(err, context.DeadlineExceeded) || strings.Count(log.String(), "msg=waiting error=EOF") != 2 {
			t.Errorf("it returned %v, and logged:\n%s", err, &log)
		}
	})
}

func TestAcceptServesUntilTheGroupStops(t *testing.T) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	g, served := NewGroup(), make(chan struct{})
	g.Accept(listener, func(ctx context.Context, conn net.Conn) {
		defer conn.Close()
		close(served)
		<-ctx.Done()
	})
	conn, err := net.Dial("tcp", listener.Addr().String())
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	<-served
	g.Stop()
	if _, err := listener.Accept(); !errors.Is(err, net.ErrClosed) {
		t.Errorf("the listener is still open: %v", err)
	}
}
