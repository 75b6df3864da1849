package websocket

import (
	"context"
	"math"
	"sync"
	"time"

	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/internal/wire/pb"
)

// maxTracked bounds the messages that a socket remembers. Beyond it, delivery waits.
const maxTracked = 100_000

// flowWindow decides when a client may be sent another message, and when one is to be sent again.
//
// In push mode a client has at most size messages that it has not answered. In
// pull mode it asks for messages, and may ack them through any socket.
type flowWindow struct {
	size                  int
	pull                  bool
	ackTimeout, nackDelay time.Duration
	wake                  chan struct{}

	mu      sync.Mutex
	permits int64
	// unacked has when each was sent. In pull mode it is kept only for the sake of ackTimeout.
	unacked map[messageID]time.Time
	// nacks has when each entry was nacked.
	nacks map[entryID]time.Time
	// chunks has the earlier chunks of messages, which go by the id of their last.
	chunks map[entryID][]*pb.ID
}

func newFlowWindow(size int) *flowWindow {
	return &flowWindow{
		size: size, wake: make(chan struct{}, 1),
		unacked: map[messageID]time.Time{}, nacks: map[entryID]time.Time{}, chunks: map[entryID][]*pb.ID{},
	}
}

func (w *flowWindow) permit(count int64) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.permits += min(count, math.MaxInt32)
	tasks.Signal(w.wake)
}

// await returns true once there is room for a message. One that the client has already takes no more.
func (w *flowWindow) await(ctx context.Context, id messageID) bool {
	for !w.hasRoom(id) {
		if !tasks.Await(ctx, w.wake) {
			return false
		}
	}
	return ctx.Err() == nil
}

// wantsMore reports whether there is room for a message that the client does not have.
func (w *flowWindow) wantsMore() bool { return w.hasRoom(messageID{}) }

func (w *flowWindow) hasRoom(id messageID) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	if len(w.unacked)+len(w.nacks) >= maxTracked {
		return false
	}
	if w.pull {
		return w.permits > 0
	}
	_, again := w.unacked[id]
	return again || len(w.unacked) < w.size
}

func (w *flowWindow) sent(id messageID, earlierChunks []*pb.ID, now time.Time) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.pull {
		w.permits--
	}
	if !w.pull || w.ackTimeout > 0 {
		w.unacked[id] = now
	}
	if earlierChunks != nil && len(w.chunks) < maxPending {
		w.chunks[id.entryID] = earlierChunks
	}
}

// acked returns the other entries that are to be acked with a message.
func (w *flowWindow) acked(id messageID) []*pb.ID {
	w.mu.Lock()
	defer w.mu.Unlock()
	delete(w.unacked, id)
	tasks.Signal(w.wake)
	return w.takeChunks(id.entryID)
}

func (w *flowWindow) takeChunks(id entryID) []*pb.ID {
	earlier := w.chunks[id]
	delete(w.chunks, id)
	return earlier
}

func (w *flowWindow) nacked(id messageID, now time.Time) {
	w.mu.Lock()
	defer w.mu.Unlock()
	delete(w.unacked, id)
	// Only ids that were never sent could take it that far beyond the bound.
	if _, waiting := w.nacks[id.entryID]; !waiting && len(w.nacks) < 2*maxTracked {
		w.nacks[id.entryID] = now
	}
	tasks.Signal(w.wake)
}

// overdue forgets the entries that are to be sent again by now, and returns them by partition.
func (w *flowWindow) overdue(now time.Time) map[int32][]*pb.ID {
	w.mu.Lock()
	defer w.mu.Unlock()
	due := map[entryID]bool{}
	for id, since := range w.nacks {
		if now.Sub(since) >= w.nackDelay {
			due[id] = true
			delete(w.nacks, id)
		}
	}
	if w.ackTimeout > 0 {
		for id, since := range w.unacked {
			if now.Sub(since) >= w.ackTimeout {
				due[id.entryID] = true
				delete(w.unacked, id)
			}
		}
	}
	byPartition := map[int32][]*pb.ID{}
	for id := range due {
		byPartition[id.partition] = append(append(byPartition[id.partition], w.takeChunks(id)...), id.onWire())
		tasks.Signal(w.wake)
	}
	return byPartition
}

// footprint returns about how many bytes of memory the window takes.
func (w *flowWindow) footprint() int64 {
	const idCost = 96
	w.mu.Lock()
	defer w.mu.Unlock()
	return idCost * int64(len(w.unacked)+len(w.nacks)+len(w.chunks))
}
