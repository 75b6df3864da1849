package storage

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/geminga-mq/geminga/internal/sequence"
)

// byteFormat takes each byte of an entry for a sequence id, the first also for its publish time,
// and a name that starts with "made" for a generated one.
type byteFormat struct{}

func (byteFormat) SequenceIDs(_ context.Context, e *Entry) (*sequence.Set, error) {
	ids := &sequence.Set{}
	for _, id := range e.Data {
		ids.Add(sequence.Range{First: int64(id), Last: int64(id)})
	}
	return ids, nil
}

func (byteFormat) Digests(_ context.Context, e *Entry) (digests []Digest, _ error) {
	for _, id := range e.Data {
		digests = append(digests, Digest{ID: int64(id)})
	}
	return digests, nil
}

func (byteFormat) PublishTime(e *Entry) int64 { return int64(e.Data[0]) }

func (byteFormat) Generated(name string) bool { return strings.HasPrefix(name, "made") }

func showingFirst(name string, ids ...byte) Entry {
	return Entry{Producer: name, ProducerFirst: int64(ids[0]), ProducerLast: int64(ids[0]), Count: int32(len(ids)), Data: ids}
}

func TestTheIDsInsideBatchesOutliveACrashAndASnapshotWithoutThem(t *testing.T) {
	s := startService(t, Options{}, quickTiming)
	for name, end := range map[string]func(*Log){
		"crash": crash,
		"close": func(l *Log) { must(t, l.Close(t.Context())) },
		"version 1": func(l *Log) {
			l.housekeeping.Lock()
			l.mu.Lock()
			l.summary.producers.appendList(nil)
			section := l.summary.producers.encode()
			snapshot := encodeSnapshot(&l.summary, nil)
			l.snapshots.end = l.summary.end
			l.mu.Unlock()
			must(t, l.snapshots.stateLog.checkpointAndClose(t.Context(), snapshot[:len(snapshot)-len(appendSection(nil, sequenceIDsSection, section))]))
			l.housekeeping.Unlock()
			crash(l)
		},
	} {
		l := openLog(t, s)
		batches := []Entry{showingFirst(name, 0, 3, 9), message(0), showingFirst(name, 1, 2), message(0)}
		for i := range batches {
			batches[i].Time = time.Now().UnixMilli()
		}
		must(t, errors.Join(appendAll(l, batches...)...))
		end(l)
		l = openLog(t, s)
		l.Producers.SetFormat(byteFormat{})
		ids, err := l.Producers.StoredIDs(t.Context(), name)
		if err != nil || ids.Last != 1 || !ids.Replayed || !slices.Equal(ids.Ranges, sequence.Of(0, 1, 2, 3, 9).Ranges) {
			t.Errorf("after %s: %+v, %v", name, ids, err)
		}
		must(t, l.Delete(t.Context()))
	}
}

func TestAnAppendFailsIfItsProducerHasAppendedSinceItLooked(t *testing.T) {
	l := openLog(t, startService(t, Options{}, quickTiming))
	ids, err := l.Producers.StoredIDs(t.Context(), "p")
	must(t, err)
	first, second := showingFirst("p", 1), showingFirst("p", 2)
	first.ProducerRevision, second.ProducerRevision = ids.Revision, ids.Revision
	wantOutcomes(t, appendAll(l, first, second), nil, errStaleIDs)
}

func TestOnlyAGeneratedNameMakesRoomForAnother(t *testing.T) {
	const limit = 4
	l, now := openLog(t, startService(t, Options{}, quickTiming)), time.Now()
	l.Producers.SetFormat(byteFormat{})
	visit := func(name string, finished bool) error {
		if err := l.Producers.Attach(name, limit, now); err != nil {
			return err
		}
		e := showingFirst(name, 1)
		e.Time = now.UnixMilli()
		appendAll(l, e)
		l.Producers.Detach(name, finished)
		return nil
	}
	must(t, errors.Join(visit("a", true), visit("b", true), visit("made, and lost", false)))
	for i := range 3 * limit {
		must(t, visit(fmt.Sprint("made", i), true))
	}
	must(t, l.Producers.Attach("made, and attached", limit, now))
	wantOutcomes(t, []error{visit("c", true), visit("a", true)}, ErrTooManyProducers, nil)

	now = now.Add(2 * generatedNameRetention)
	wantOutcomes(t, []error{visit("c", true), visit("d", true)}, nil, ErrTooManyProducers)
	if names := l.Producers.Names(); names.Count != limit || names.ForgottenEarly != 1 || l.Producers.LastSequenceID("b") != 1 {
		t.Errorf("the names are %+v", names)
	}

	now = now.Add(2 * producerRetention)
	must(t, visit("d", true))
	if names := l.Producers.Names(); names.Count != 2 || names.Bytes > 4*producerOverhead {
		t.Errorf("the names are %+v", names)
	}
}
