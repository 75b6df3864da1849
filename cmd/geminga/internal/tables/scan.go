package tables

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/geminga-mq/geminga/internal/batch"
	"github.com/geminga-mq/geminga/internal/names"
)

const maxConcurrentOpens = 16

// page is an answer of a topic's route "entries". A partitioned topic's has only the count.
type page struct {
	Partitions       int
	Incarnation      string `json:"life"`
	First, End, Next int64
	Entries          []entry
}

type entry struct {
	Ledger, Entry int64
	Origin        string
	Surviving     []uint64
	Data          []byte
}

// message is valid only while it is visited.
type message struct {
	batch.Message
	header    *batch.Header
	id        string
	origin    string
	partition int
	// problem says why the payload is not to be had.
	problem error
}

// scan reads a topic's logs as far as they went when it was opened.
type scan struct {
	region Region
	topic  names.Topic
	logs   []names.Topic
	bounds []page
}

func entriesRoute(topic names.Topic, from, end int64) string {
	return fmt.Sprintf("admin/v2/%s/entries?from=%d&end=%d", topic.Path(), from, end)
}

func (r Region) openScan(ctx context.Context, topic names.Topic) (*scan, error) {
	var whole page
	if err := r.Node.Get(ctx, entriesRoute(topic, 0, 0), &whole); err != nil || whole.Partitions == 0 {
		return &scan{r, topic, []names.Topic{topic}, []page{whole}}, err
	}
	s := &scan{r, topic, make([]names.Topic, whole.Partitions), make([]page, whole.Partitions)}
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(maxConcurrentOpens)
	for i := range s.logs {
		s.logs[i] = topic.WithPartition(i)
		group.Go(func() error { return r.Node.Get(ctx, entriesRoute(s.logs[i], 0, 0), &s.bounds[i]) })
	}
	return s, group.Wait()
}

// each visits the messages in order, partition by partition.
func (s *scan) each(ctx context.Context, visit func(*message) error) error {
	var total, passed, messages int64
	for _, b := range s.bounds {
		total += b.End - b.First
	}
	count := func(m *message) error { messages++; return visit(m) }
	for i, log := range s.logs {
		bounds, trimmed := s.bounds[i], false
		chunks := assembler{}
		for next := bounds.First; next < bounds.End; {
			var p page
			if err := s.region.Node.Get(ctx, entriesRoute(log, next, bounds.End), &p); err != nil {
				return err
			}
			if p.Incarnation != bounds.Incarnation || p.Next <= next {
				return fmt.Errorf("%s was deleted while it was being read; run the query again", log)
			}
			for _, e := range p.Entries {
				if err := visitEntry(ctx, log, e, &chunks, count); err != nil {
					return err
				}
			}
			trimmed = trimmed || p.First > next
			passed, next = passed+min(p.Next, bounds.End)-next, p.Next
			s.region.Progress.Show("Reading %s: %d%%, %d messages", s.topic.Local, 100*passed/total, messages)
		}
		if trimmed {
			s.region.Progress.Notice("Some messages of %s were trimmed before they could be read.", log)
		}
		if unfinished := chunks.unfinished(); unfinished > 0 {
			s.region.Progress.Notice("Chunked messages of %s that are left out, since not all their chunks are there: %d.", log, unfinished)
		}
	}
	return nil
}

// visitEntry visits the messages of one entry, or a single one that says why it cannot be opened.
func visitEntry(ctx context.Context, log names.Topic, e entry, chunks *assembler, visit func(*message) error) error {
	m := message{origin: e.Origin}
	_, m.partition = log.Partition()
	identify := func(index int) { m.id = fmt.Sprintf("%d:%d:%d:%d", e.Ledger, e.Entry, m.partition, index) }
	header, err := batch.ReadHeader(e.Data)
	if err == nil && header.Chunks > 1 {
		e.Data, err = chunks.add(&header)
		if e.Data == nil && err == nil {
			return nil
		}
	}
	var b *batch.Batch
	if err == nil {
		b, err = batch.Open(ctx, e.Data)
	}
	if errors.Is(err, batch.ErrOpaque) {
		err = errors.New("it is encrypted")
	}
	if err != nil {
		identify(-1)
		m.Message, m.header, m.problem = header.Message, &header, err
		return visit(&m)
	}
	defer b.Close()
	for i, single := range b.Messages() {
		if single.CompactedOut || e.Surviving != nil && (i/64 >= len(e.Surviving) || e.Surviving[i/64]>>(i%64)&1 == 0) {
			continue
		}
		if !b.Batched {
			i = -1
		}
		identify(i)
		m.Message, m.header = single, &b.Header
		if err := visit(&m); err != nil {
			return err
		}
	}
	return nil
}

// The bounds on the messages whose chunks are held at one time.
const (
	maxAssembling      = 1000
	maxAssemblingBytes = 256 << 20
)

// assembler joins the chunks of one log's messages.
type assembler struct {
	open      []*assembly // oldest first
	bytes     int
	abandoned int
}

type assembly struct {
	key     string
	payload []byte
	next    int // the chunk that is due
}

// add returns a message's entry once it is given the last chunk. A chunk that was sent twice counts once.
func (a *assembler) add(h *batch.Header) (stored []byte, err error) {
	key := string(h.Producer) + "/" + string(h.ChunkOf)
	i := slices.IndexFunc(a.open, func(m *assembly) bool { return m.key == key })
	if i < 0 {
		i = len(a.open)
		a.open = append(a.open, &assembly{key: key})
	}
	m := a.open[i]
	if h.Chunk == 0 { // perhaps once more, from a producer that has started again
		a.bytes -= len(m.payload)
		m.payload = nil
		m.next = 0
	}
	if h.Chunk == m.next {
		a.bytes += len(h.Payload)
		m.payload = append(m.payload, h.Payload...)
		m.next++
	}
	switch {
	case m.next == h.Chunks:
		a.remove(i)
		return h.Unchunk(m.payload), nil
	case len(m.payload) > maxAssemblingBytes:
		a.remove(i)
		return nil, fmt.Errorf("its chunks have more than %d bytes", maxAssemblingBytes)
	}
	for ; len(a.open) > maxAssembling || a.bytes > maxAssemblingBytes; a.abandoned++ {
		a.remove(0)
	}
	return nil, nil
}

func (a *assembler) remove(i int) {
	a.bytes -= len(a.open[i].payload)
	a.open = slices.Delete(a.open, i, i+1)
}

func (a *assembler) unfinished() int { return a.abandoned + len(a.open) }
