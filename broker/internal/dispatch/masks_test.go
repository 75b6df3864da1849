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

const batchWords = 20

// slowLog has one large batch, and reads it only when it is handed the outcome.
type slowLog struct {
	forgetfulCursor
	reads chan error
	kept  []uint64
}

func (l *slowLog) Bounds() (int64, int64)                            { return 0, 1 }
func (l *slowLog) IndexOf(p storage.Position) (int64, storage.Match) { return p.Entry, storage.Exact }
func (l *slowLog) Durable() bool                                     { return true }
func (*slowLog) SetReadCompacted(bool)                               {}
func (*slowLog) SharesMessages(int64) bool                           { return false }
func (l *slowLog) Remaining(int64) []uint64                          { return l.kept }
func (l *slowLog) NextUnacked(from int64) int64                      { return from }
func (l *slowLog) Ack(...int64)                                      {}
func (l *slowLog) Sync(done func(error))                             { done(nil) }

func (l *slowLog) AckPart(_ int64, remaining []uint64) bool {
	l.kept = slices.Clone(remaining)
	return false
}

func (l *slowLog) Read(ctx context.Context, _ int64, _, _ int) ([]storage.Entry, error) {
	select {
	case err := <-l.reads:
		return []storage.Entry{{Count: 64 * batchWords}}, err
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func TestAnAckWithAWideMaskWaitsForNoRead(t *testing.T) {
	errRead := errors.New("no bookie answers")
	for name, c := range map[string]struct {
		delivered bool
		meanwhile func(*Subscription, *Consumer)
		read      error
		want      error
		words     int
	}{
		"of a batch that was sent":     {delivered: true, words: batchWords},
		"of one that must be read":     {words: batchWords},
		"of a consumer that then left": {meanwhile: func(_ *Subscription, c *Consumer) { c.Close() }, words: batchWords},
		"before a seek":                {meanwhile: func(s *Subscription, _ *Consumer) { s.Reset() }, want: ErrClosed},
		"of one that cannot be read":   {read: errRead, want: errRead},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				log := &slowLog{reads: make(chan error)}
				s := New(Options{Log: log, Cursor: log, Partition: -1, Out: &Meter{}, Logger: slog.New(slog.DiscardHandler)})
				defer s.Close(nil)
				consumer, err := s.Join(ConsumerOptions{Sink: &recorder{room: 1}})
				if err != nil {
					t.Fatal(err)
				}
				if c.delivered {
					consumer.Flow(1)
					log.reads <- nil
					synctest.Wait()
				}
				if err := consumer.Ack([]wire.ID{{Remaining: slices.Repeat([]uint64{5}, 10*batchWords)}}); err != nil {
					t.Fatal(err)
				}
				if c.meanwhile != nil {
					c.meanwhile(s, consumer)
				}
				synced := make(chan error, 1)
				consumer.Sync(func(err error) { synced <- err })
				if !c.delivered {
					synctest.Wait()
					if len(synced) > 0 {
						t.Fatal("the ack is called durable before it is applied")
					}
					log.reads <- c.read
				}
				if err := <-synced; !errors.Is(err, c.want) || len(log.kept) != c.words {
					t.Fatalf("got %v and a mask of %d words, want %v and %d", err, len(log.kept), c.want, c.words)
				}
			})
		})
	}
}
