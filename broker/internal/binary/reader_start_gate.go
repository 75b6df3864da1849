package binary

import (
	"sync/atomic"

	"github.com/geminga-mq/geminga/broker/internal/dispatch"
	"github.com/geminga-mq/geminga/internal/wire"
	"github.com/geminga-mq/geminga/internal/wire/pb"
	"github.com/geminga-mq/geminga/storage"
)

// readerStartGate holds a Go reader's second entry back until its application has begun to read.
//
// At a reconnect, a reader that has returned no message asks to go on from the head of its queue, and forgets both its
// start and the entry that it had taken out of the queue. With one entry, the queue is empty and it names its start again.
// Its first ack shows that it has returned a message, and a question for the last id that it is about to.
type readerStartGate struct {
	stage atomic.Int32
	// start is the id that it has named. It acks that entry unread, unless it is to return it.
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

// sending notes an entry that is about to be sent, and unsent that it was not after all.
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

// noteReading holds nothing back any more.
func (k *consumer) noteReading() {
	if k.startGate.stage.Swap(reading) > awaitingEntry {
		k.attached.Drained()
	}
}
