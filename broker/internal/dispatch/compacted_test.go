package dispatch

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"testing"
	"testing/synctest"

	"github.com/geminga-mq/geminga/internal/wire"
	"github.com/geminga-mq/geminga/storage"
)

// resentLog has one entry, which shares messages with another.
type resentLog struct {
	slowLog
	entry storage.Entry
}

func (l *resentLog) AckRange(int64, int64)     {}
func (l *resentLog) SetReadCompacted(bool)     {}
func (l *resentLog) SharesMessages(int64) bool { return true }

func (l *resentLog) Read(context.Context, int64, int, int) ([]storage.Entry, error) {
	return []storage.Entry{l.entry}, nil
}

// collector is a sink with room for so many deliveries.
type collector struct {
	Sink
	room  int
	data  string
	masks [][]uint64
}

func (c *collector) Evicted() {}

func (c *collector) Deliver(d Delivery) bool {
	if len(c.masks) == c.room {
		return false
	}
	c.data, c.masks = c.data+string(d.Data), append(c.masks, d.Remaining)
	return true
}

func joinResent(t *testing.T, log *resentLog, sink Sink) *Consumer {
	s := New(Options{Log: log, Cursor: log, Partition: -1, Out: &Meter{}, Logger: slog.New(slog.DiscardHandler)})
	t.Cleanup(func() { s.Close(nil) })
	c, err := s.Join(ConsumerOptions{Mode: Exclusive, Sink: sink})
	if err != nil {
		t.Fatal(err)
	}
	return c
}

func TestABatchThatAResendsAckCoversInPartCanStillBeAcked(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		log, sink := &resentLog{slowLog{kept: []uint64{0b110}}, storage.Entry{Count: 3}}, &collector{room: 2}
		c, ack := joinResent(t, log, sink), []wire.ID{{Remaining: []uint64{0b100}}}
		c.Flow(10)
		synctest.Wait()
		if err := c.Ack(ack); err != nil {
			t.Fatal(err)
		}
		c.Redeliver(nil, 1)
		synctest.Wait()
		if len(sink.masks) != 2 || sink.masks[0] != nil || !slices.Equal(sink.masks[1], ack[0].Remaining) {
			t.Errorf("before and after a batch index ack, the consumer is sent the masks %b", sink.masks)
		}
		// An earlier connection may have had the batch renumbered.
		if err := joinResent(t, log, sink).Ack(ack); !errors.Is(err, ErrAckIgnored) {
			t.Errorf("the ack of a batch that was not sent ends with %v", err)
		}
	})
}

func TestEarlierChunksAreSentOnceThoughTheSinkFills(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		entry := storage.Entry{Count: 1, EarlierChunks: [][]byte{[]byte("a"), []byte("b")}, Data: []byte("c")}
		sink := &collector{}
		c := joinResent(t, &resentLog{entry: entry}, sink)
		c.Flow(10)
		for range 4 {
			synctest.Wait()
			sink.room++
			c.Drained()
		}
		synctest.Wait()
		if sink.data != "abc" {
			t.Errorf("the consumer is sent %q", sink.data)
		}
	})
}

func TestASeekIntoARenumberedBatchSkipsNoSurvivor(t *testing.T) {
	for name, test := range map[string]struct {
		batchSize  int32
		mask, want []uint64
		except     int64
	}{
		"by the producer's id":            {5, []uint64{0b11000}, []uint64{0b11000}, 7},
		"by an id that counts survivors":  {3, []uint64{0b110}, []uint64{0b11000}, -1},
		"by one that counts earlier ones": {4, []uint64{0b1100}, nil, 7},
		"by an id with no batch size":     {0, nil, nil, 7},
	} {
		log := &resentLog{entry: storage.Entry{Index: 7, Count: 5, Surviving: []uint64{0b11100}}}
		c := joinResent(t, log, &collector{})
		s := c.sub
		log.kept = c.NoteSeek(&log.entry, test.batchSize, test.mask)
		if !slices.Equal(s.toDeliver(&log.entry), test.want) {
			t.Errorf("%s: the mask is %b, want %b", name, s.toDeliver(&log.entry), test.want)
		}
		for consumer, want := range map[string]int64{c.Name: test.except, "another": -1} {
			s.Reset()
			if _, err := s.Join(ConsumerOptions{Name: consumer, Sink: &collector{}}); err != nil || s.renumberedLog.except != want {
				t.Errorf("%s: consumer %q has entry %d exempt, want %d (%v)", name, consumer, s.renumberedLog.except, want, err)
			}
		}
	}
}
