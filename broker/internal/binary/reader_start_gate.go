package binary

import (
	"sync/atomic"

	"github.com/geminga-mq/geminga/broker/internal/dispatch"
	"github.com/geminga-mq/geminga/internal/wire"
	"github.com/geminga-mq/geminga/internal/wire/pb"
	"github.com/geminga-mq/geminga/storage"
)

// readerStartGate holds back a Go reader's second entry until its application has begun to read.
//
// When a reader that has returned no message reconnects, it asks to start from the head of its queue. It forgets both
// its original start and the entry that it had already taken from the queue, which is then skipped. If it has been sent
// only one entry, the queue is empty and it names its original start again.
//
// The gate opens at the reader's first ack, which shows that it has returned a message, or at GET_LAST_MESSAGE_ID,
// which shows that it is about to.
type readerStartGate struct {
	stage atomic.Int32
	// start is the id that the reader asked to start at. Unless the start is inclusive, it acks that entry unread.
	start storage.Position
}

const (
	reading = iota
	awaitingEntry
	awaitingAckOfStart
	awaitingAck
)

func (f *readerStartGate) await(start *pb.ID) {
	f.start = positionOf(start)
	f.stage.Store(awaitingEntry)
}

func (f *readerStartGate) holdsBack() bool { return f.stage.Load() > awaitingEntry }

// sending records that an entry is about to be sent. unsent undoes that.
func (f *readerStartGate) sending(d dispatch.Delivery, id storage.Position) {
	if f.stage.Load() != awaitingEntry {
		return
	}
	// The client acks neither a batch of which it is to skip a part, nor a chunk by itself.
	if m, err := wire.ScanMetadata(d.Data); err != nil || m.Partial() || len(d.Remaining) > 0 {
		return
	}
	if id == f.start {
		f.stage.CompareAndSwap(awaitingEntry, awaitingAckOfStart)
	} else {
		f.stage.CompareAndSwap(awaitingEntry, awaitingAck)
	}
}

func (f *readerStartGate) unsent() {
	if stage := f.stage.Load(); stage > awaitingEntry {
		f.stage.CompareAndSwap(stage, awaitingEntry)
	}
}

// noteAck lets a reader that has acked have one more entry, or all.
func (k *consumer) noteAck() {
	if f := &k.startGate; f.stage.CompareAndSwap(awaitingAckOfStart, awaitingEntry) || f.stage.CompareAndSwap(awaitingAck, reading) {
		k.attached.Drained()
	}
}

// noteReading opens the gate.
func (k *consumer) noteReading() {
	if k.startGate.stage.Swap(reading) > awaitingEntry {
		k.attached.Drained()
	}
}
