package rpc

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net"
	"sync"

	"golang.org/x/sync/semaphore"

	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/memory"
	"github.com/geminga-mq/geminga/internal/tasks"
)

const (
	// A connection is not read while so many of its requests are unanswered.
	maxUnanswered = 1 << 16
	// A request below smallRequest does not wait for room, which the entries for a slow disk may have taken.
	smallRequest = 1 << 10
)

type Reply = func(err error, parts ...[]byte)

// Handler serves one method. It runs on the connection's goroutine, so it must
// not block. The request's memory is reused as soon as it replies.
type Handler = func(request []byte, reply Reply)

type Server struct {
	tasks    *tasks.Group
	handlers sync.Map // method name to Handler
	// room is for the bytes of all connections' unanswered requests.
	room  *semaphore.Weighted
	limit int64
}

// Serve takes over listener. It reads no further request while those that are unanswered take limit bytes.
func Serve(listener net.Listener, limit int64) *Server {
	s := &Server{tasks: tasks.NewGroup(), room: semaphore.NewWeighted(limit), limit: limit}
	s.tasks.Accept(listener, s.serve)
	return s
}

func (s *Server) Handle(method string, handler Handler) { s.handlers.Store(method, handler) }

// Close closes every connection. Later replies are dropped.
func (s *Server) Close() { s.tasks.Stop() }

func (s *Server) serve(ctx context.Context, conn net.Conn) {
	ctx, cancel := context.WithCancel(ctx)
	var writer sync.WaitGroup
	defer writer.Wait()
	defer cancel()
	context.AfterFunc(ctx, func() { _ = conn.Close() })

	out := newOutbox()
	writer.Go(func() {
		defer cancel()
		_ = out.drain(ctx, conn) // the caller learns of a failure from the closed connection
	})

	reader := bufio.NewReaderSize(conn, readBufferSize)
	unanswered := semaphore.NewWeighted(maxUnanswered)
	for {
		h, err := readHeader(reader)
		if err != nil || unanswered.Acquire(ctx, 1) != nil {
			return
		}
		var weight int64
		if h.size >= smallRequest {
			// A node that stops half way through a large one must leave room for the others.
			weight = min(memory.Weight(int64(h.size)), s.limit/2)
			if s.room.Acquire(ctx, weight) != nil {
				return
			}
		}
		request := getBuffer(h.size)
		if _, err := io.ReadFull(reader, *request); err != nil {
			s.room.Release(weight)
			return
		}
		reply := func(err error, parts ...[]byte) {
			if err != nil {
				label := errorLabel
				if h.id&wantsCode != 0 {
					label += " " + string(errcode.Of(err))
				}
				out.put(h.id, label, [][]byte{[]byte(err.Error())})
			} else {
				out.put(h.id, "", parts)
			}
			putBuffer(request)
			s.room.Release(weight)
			unanswered.Release(1)
		}
		if handler, ok := s.handlers.Load(h.label); ok {
			handler.(Handler)(*request, reply)
		} else {
			reply(fmt.Errorf("the node is not serving %s", h.label))
		}
	}
}
