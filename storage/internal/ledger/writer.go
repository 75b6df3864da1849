package ledger

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/storage/internal/bookie"
	"github.com/geminga-mq/geminga/storage/internal/volume"
)

// A few batches in flight keep the bookies' next commit fed while this one syncs. Entries that arrive meanwhile gather
// into the next batch. Each batch costs calls and wake-ups whatever its size, so a small one waits sooner.
const (
	maxInflightBatches = 8
	maxBatchBytes      = 1 << 20
	maxInflightSmall   = 2
	smallBatchBytes    = 64 << 10
)

var errStopped = errors.New("the ledger's writer has stopped")

// Writer appends to an open ledger. Its user bounds the entries that are not yet confirmed.
type Writer struct {
	bookies  Bookies
	ledger   Ledger
	urgent   bool
	progress func()

	mu          sync.Mutex
	unsent      [][]byte
	unsentBytes int
	lastCount   int              // of the entries in the last batch
	inflight    []*inflightBatch // sent and not confirmed, oldest first
	sent        Point
	confirmed   Point
	// live are the members that have failed no add. Repair fills in the others after the close. It is replaced, never changed.
	live []bookie.ID
	err  error
}

type inflightBatch struct {
	end  Point
	acks int
}

// NewWriter returns the writer of a ledger that has just been made. It calls
// progress, with no lock held, whenever Confirmed has something new to say. progress must not block.
func NewWriter(bookies Bookies, l Ledger, urgent bool, progress func()) *Writer {
	w := &Writer{bookies: bookies, ledger: l, urgent: urgent, progress: progress, live: l.Members}
	for _, member := range l.Members {
		if !bookies.Reachable(member) {
			w.drop(member, fmt.Errorf("node %s is out of reach", member.Node()))
		}
	}
	return w
}

// Announce sends each member a batch with no entries. A bookie reads a ledger's record and syncs its id before it
// takes the first batch, and so no entry has to wait for that.
func (w *Writer) Announce() {
	for _, member := range w.ledger.Members {
		w.bookies.Add(member, volume.Batch{Ledger: w.ledger.ID, Urgent: w.urgent}, func(error) {}) // the first entry tries again
	}
}

// Add queues an entry, which must never change afterwards. It calls nothing, so
// the caller may hold a lock of its own to keep entries in order.
func (w *Writer) Add(entry []byte) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.unsent == nil {
		w.unsent = make([][]byte, 0, w.lastCount)
	}
	w.unsent = append(w.unsent, entry)
	w.unsentBytes += len(entry)
}

// Flush sends what is queued, as far as the limit on batches in flight allows.
// The rest follows by itself. It may call progress.
func (w *Writer) Flush() {
	for {
		batch, sent, members := w.nextBatch()
		if sent == nil {
			return
		}
		for _, member := range members {
			w.bookies.Add(member, batch, func(err error) { w.onAddResponse(member, sent, err) })
		}
	}
}

func (w *Writer) nextBatch() (batch volume.Batch, sent *inflightBatch, members []bookie.ID) {
	w.mu.Lock()
	defer w.mu.Unlock()
	limit := maxInflightBatches
	if w.unsentBytes < smallBatchBytes {
		limit = maxInflightSmall
	}
	if w.err != nil || len(w.unsent) == 0 || len(w.inflight) >= limit {
		return batch, nil, nil
	}
	count, size := 0, 0
	for ; count < len(w.unsent) && size < maxBatchBytes; count++ {
		size += len(w.unsent[count])
	}
	batch = volume.Batch{
		Ledger: w.ledger.ID, First: w.sent.Entries, Entries: w.unsent[:count:count],
		Confirmed: w.confirmed, Urgent: w.urgent,
	}
	w.unsent, w.unsentBytes, w.lastCount = w.unsent[count:], w.unsentBytes-size, count
	if len(w.unsent) == 0 {
		w.unsent = nil // or an idle writer would pin the last entries in memory
	}
	w.sent = advancedBy(w.sent, batch.Entries)
	sent = &inflightBatch{end: w.sent}
	w.inflight = append(w.inflight, sent)
	return batch, sent, w.live
}

func (w *Writer) onAddResponse(member bookie.ID, sent *inflightBatch, err error) {
	w.mu.Lock()
	before := w.confirmed
	switch {
	case w.err != nil:
		w.mu.Unlock()
		return
	case err != nil:
		w.drop(member, err)
	default:
		sent.acks++
		for len(w.inflight) > 0 && w.inflight[0].acks >= w.ledger.AckQuorum {
			w.confirmed = w.inflight[0].end
			w.inflight = slices.Delete(w.inflight, 0, 1)
		}
	}
	news := w.confirmed != before || w.err != nil
	w.mu.Unlock()
	if news {
		w.Flush()
		w.progress()
	}
}

func (w *Writer) drop(member bookie.ID, cause error) {
	w.live = slices.DeleteFunc(slices.Clone(w.live), func(id bookie.ID) bool { return id == member })
	if len(w.live) < w.ledger.AckQuorum || errors.Is(cause, bookie.ErrFenced) {
		w.err = cause
	}
}

// Confirmed returns how much is safe, and why no more will be, if that is so.
func (w *Writer) Confirmed() (Point, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.confirmed, w.err
}

// Stop makes the writer confirm nothing more, and returns where the ledger may be closed.
func (w *Writer) Stop() Point {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.err = cmp.Or(w.err, errStopped)
	w.unsent = nil
	return w.confirmed
}

// Finish stops the writer, and returns the ledger's record, closed at what it has confirmed. The caller saves that.
func (w *Writer) Finish() Ledger { return w.ledger.ClosedAt(w.Stop()) }

// degraded reports whether a member is missing entries.
func (w *Writer) degraded() bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return len(w.live) < len(w.ledger.Members)
}

// BlockingWriter is a Writer for one goroutine that waits for its entries.
type BlockingWriter struct {
	*Writer
	progress chan struct{}
	added    Point
}

// WriteBlocking is Write for a BlockingWriter.
func (c *Client) WriteBlocking(l Ledger, urgent bool) *BlockingWriter {
	progress := make(chan struct{}, 1)
	return &BlockingWriter{progress: progress, Writer: c.Write(l, urgent, func() { tasks.Signal(progress) })}
}

func (w *BlockingWriter) Add(entry []byte) {
	w.Writer.Add(entry)
	w.added = advancedBy(w.added, [][]byte{entry})
}

// Await sends what is queued, and returns once at most so many bytes are not confirmed. With zero, every entry is.
func (w *BlockingWriter) Await(ctx context.Context, unconfirmed int64) error {
	w.Flush()
	for {
		confirmed, err := w.Confirmed()
		if confirmed == w.added {
			return nil
		}
		if err != nil || unconfirmed > 0 && w.added.Bytes-confirmed.Bytes <= unconfirmed {
			return err
		}
		if !tasks.Await(ctx, w.progress) {
			return ctx.Err()
		}
	}
}
