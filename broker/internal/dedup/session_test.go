package dedup

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/geminga-mq/geminga/cluster/regiontest"
	"github.com/geminga-mq/geminga/internal/batch"
	"github.com/geminga-mq/geminga/internal/wire"
	"github.com/geminga-mq/geminga/storage"
)

// message is what an application sends. The broker cannot see its tag, by which the test knows it.
type message struct {
	id, tag int64
	payload string
}

// sending is a batch as a client library keeps it until it has a receipt.
type sending struct {
	messages []message
	data     []byte
}

// The tag lies in a field of a single message's metadata that the protocol does not have.
const tagField = 15

func (c client) batchOf(messages []message, published int64) sending {
	id, _ := c.shows(idsOf(messages))
	metadata := number(number(number([]byte{1<<3 | 2, 1, 'p'}, 2, id), 3, published), 11, int64(len(messages)))
	if c.encrypted {
		metadata = append(metadata, 13<<3|2, 4, 1<<3|2, 0, 2<<3|2, 0)
	}
	var payload []byte
	for _, m := range messages {
		single := number(number(number(nil, 3, int64(len(m.payload))), 8, m.id), tagField, m.tag)
		payload = append(append(binary.BigEndian.AppendUint32(payload, uint32(len(single))), single...), m.payload...)
	}
	return sending{messages, wire.FromParts(metadata, payload)}
}

func idsOf(messages []message) (ids []int64) {
	for _, m := range messages {
		ids = append(ids, m.id)
	}
	return ids
}

func tagsOf(t failer, data []byte) (tags []int64) {
	h, err := batch.ReadHeader(data)
	succeeds(t, err)
	for rest := h.Payload; len(rest) > 0; {
		end := 4 + int(binary.BigEndian.Uint32(rest))
		wire.EachField(rest[4:end], func(f wire.Field) {
			switch f.Number {
			case 3:
				end += int(f.Value)
			case tagField:
				tags = append(tags, int64(f.Value))
			}
		})
		rest = rest[end:]
	}
	return tags
}

func succeeds(t failer, err error) {
	if err != nil {
		t.Fatalf("%v", err)
	}
}

// site is one region's log of a topic, with a replicated subscription.
type site struct {
	t       failer
	service *storage.Service
	name    string
	log     *storage.Log
	cursor  *storage.Cursor
}

// threeRegions returns a function that makes a new topic in each.
func threeRegions(t *testing.T) func(failer) []*site {
	var services []*storage.Service
	for _, region := range []string{"a", "b", "c"} {
		service, err := storage.Open(t.Context(), storage.Options{Node: regiontest.Named(t, region), Dir: t.TempDir()})
		succeeds(t, err)
		t.Cleanup(func() { service.Close() })
		services = append(services, service)
	}
	topics := 0
	return func(t failer) (sites []*site) {
		topics++
		for _, service := range services {
			s := &site{t: t, service: service, name: fmt.Sprint("t/n/persistent/", topics)}
			s.open()
			sites = append(sites, s)
		}
		return sites
	}
}

func (s *site) open() {
	var err error
	s.log, err = s.service.OpenLog(context.Background(), s.name, storage.LogOptions{Create: true})
	succeeds(s.t, err)
	s.log.Producers.SetFormat(Format{})
	s.log.Duplicates.SetReceiptsWait(true)
	s.cursor, err = s.log.NewCursor(context.Background(), "s", 0, false)
	succeeds(s.t, err)
	s.cursor.AttachReplicatedState(&sharedAcks{})
}

func (s *site) close() { succeeds(s.t, s.log.Close(context.Background())) }

func (s *site) entries() (all []storage.Entry) {
	for _, end := s.log.Bounds(); int64(len(all)) < end; {
		entries, err := s.log.Read(context.Background(), int64(len(all)), 1000, 1<<20)
		succeeds(s.t, err)
		all = append(all, entries...)
	}
	return all
}

// append returns how many of the entries were no duplicates.
func (s *site) append(entries ...storage.Entry) (stored int) {
	outcomes, appender := make(chan error, len(entries)), s.log.NewAppender()
	for _, e := range entries {
		appender.Append(e, func(_ storage.Position, err error) { outcomes <- err })
	}
	for range entries {
		if err := <-outcomes; !errors.Is(err, storage.ErrDuplicate) {
			succeeds(s.t, err)
			stored++
		}
	}
	return stored
}

// copyFrom takes so many of the entries that a peer has beyond this site's, in the peer's order.
func (s *site) copyFrom(peer *site, most int) {
	var copies []storage.Entry
	for _, e := range peer.entries() {
		if !e.Local && e.Sequence > s.log.Sequences.Mark(e.Origin) && len(copies) < most {
			e.ForPeers()
			var err error
			e.Data, err = wire.AppendReplicated(nil, e.Data, e.Origin.Region)
			succeeds(s.t, err)
			copies = append(copies, e)
		}
	}
	s.append(copies...)
}

// backlog returns the tags of the messages that the subscription is still to get.
func (s *site) backlog() (tags []int64) {
	for _, e := range s.entries() {
		if e.Kind != storage.Message || s.cursor.Acked(e.Index) {
			continue
		}
		remaining := s.cursor.Remaining(e.Index)
		for i, tag := range tagsOf(s.t, e.Data) {
			if inMask(remaining, i) && inMask(e.Surviving, i) {
				tags = append(tags, tag)
			}
		}
	}
	return tags
}

// inMask takes nil for a mask of all the messages.
func inMask(mask []uint64, i int) bool { return mask == nil || mask[i/64]>>(i%64)&1 == 1 }

// deliveredOf returns the tags of the messages that a consumer gets from an entry.
func deliveredOf(t failer, e storage.Entry) (tags []int64) {
	if e.Kind == storage.Message {
		for i, tag := range tagsOf(t, e.Data) {
			if inMask(e.Surviving, i) {
				tags = append(tags, tag)
			}
		}
	}
	return tags
}

// delivered returns the tags of the messages that a new subscription gets.
func (s *site) delivered() (tags []int64) {
	for _, e := range s.entries() {
		tags = append(tags, deliveredOf(s.t, e)...)
	}
	return tags
}

// sharedAcks is the state of a replicated subscription. The test takes the acks to the other regions.
type sharedAcks struct{ sync.Mutex }

func (*sharedAcks) CursorChanged()                 {}
func (*sharedAcks) Seeking(storage.GlobalPosition) {}
func (*sharedAcks) Encode(bool) []byte             { return nil }
func (*sharedAcks) Acked() storage.SequenceSet     { return storage.SequenceSet{} }

// consume acks so many entries, and adds them to the numbers that all regions share.
func (s *site) consume(most int, acked *storage.SequenceSet) (tags []int64) {
	for _, e := range s.entries() {
		if e.Kind == storage.Message && !s.cursor.Acked(e.Index) && most > 0 {
			s.cursor.Ack(e.Index)
			tags, most = append(tags, deliveredOf(s.t, e)...), most-1
		}
	}
	acked.AddAll(s.cursor.TakeAcks())
	return tags
}

func catchUp(sites []*site) {
	for _, s := range sites {
		for _, peer := range sites {
			s.copyFrom(peer, 1<<20)
		}
	}
}

// producer is a client library's producer named "p".
type producer struct {
	client  client
	site    *site
	arrival *Session
	// beforeAppend runs after a batch has been compared with the log.
	beforeAppend func()
}

func (p *producer) attach(s *site, reconnected bool) {
	var err error
	isGo := p.client.version == goDefault.version
	p.site = s
	p.arrival, err = Attach(context.Background(), s.log, ProducerInfo{
		Name: "p", GoClient: isGo, Renumbers: p.client.version == cpp.version, Reconnected: reconnected, KeptCounting: isGo && reconnected, MultiRegion: true, CanSetFlags: func() bool { return true },
	})
	succeeds(s.t, err)
}

func (p *producer) send(b sending) (v Verdict, stored bool) {
	metadata, err := wire.ScanMetadata(b.data)
	succeeds(p.site.t, err)
	e := storage.Entry{Count: metadata.Count, Data: b.data}
	id, highest := p.client.shows(idsOf(b.messages))
	v, err = p.arrival.Apply(&e, &metadata, id, highest, func(storage.Origin) bool { return true })
	succeeds(p.site.t, err)
	if p.beforeAppend != nil {
		p.beforeAppend()
	}
	outcome := make(chan error, 1)
	p.site.log.NewAppender().Append(e, func(_ storage.Position, err error) { outcome <- err })
	if err = <-outcome; !errors.Is(err, storage.ErrDuplicate) {
		succeeds(p.site.t, err)
	}
	return v, err == nil
}

// application sends through a producer, which may lose its connection, and may itself start again.
type application struct {
	producer
	// explicit says that it numbers its messages, and starts again from at or before the first that had no receipt.
	explicit bool
	sent     []message
	nextID   int64
	// pending have no receipt, and the first written of them have reached the present site.
	pending []sending
	written int
	// known says that its present site can tell that it numbers its messages.
	known bool
}

func TestProducersThatMoveRestartAndResendAreStoredOnceInEveryRegion(t *testing.T) {
	t.Parallel()
	newTopic := threeRegions(t)
	rapid.Check(t, func(t *rapid.T) {
		sites := newTopic(t)
		defer func() {
			for _, s := range sites {
				s.close()
			}
		}()
		draw := func(label string, low, high int) int { return rapid.IntRange(low, high).Draw(t, label) }
		explicit, shared := rapid.Bool().Draw(t, "explicit"), rapid.Bool().Draw(t, "shared")
		// Two applications that choose the same ids under one name can only be told apart by what they send.
		alike := (!explicit || !shared) && rapid.Bool().Draw(t, "alike")
		apps := []*application{{explicit: explicit}}
		if shared {
			apps = append(apps, &application{explicit: explicit})
		}
		for i, app := range apps {
			app.client = rapid.SampledFrom([]client{goDefault, java, cpp}).Draw(t, "client")
			app.attach(sites[i], false)
		}
		clock, tags := time.Now().Add(-time.Hour).UnixMilli(), int64(0)
		// In doubt is what an application has sent anew to a region that lacked it, or to one
		// which cannot tell that it numbers its messages. That may be delivered twice, with the rest of its batch.
		receipted, inDoubt, firstPublished := map[int64]bool{}, map[int64]bool{}, map[int64]int64{}
		var acked storage.SequenceSet
		consumed := map[int64]bool{}

		queue := func(app *application, messages []message) {
			clock++
			app.pending = append(app.pending, app.client.batchOf(messages, clock))
		}
		write := func(app *application, count int) {
			for end := min(app.written+count, len(app.pending)); app.written < end; app.written++ {
				b := app.pending[app.written]
				published, _ := wire.PublishTime(b.data)
				var held []int64
				for _, e := range app.site.entries() {
					if e.HasMessages() {
						held = append(held, tagsOf(t, e.Data)...)
					}
				}
				for _, m := range b.messages {
					if first := firstPublished[m.tag]; first == 0 {
						firstPublished[m.tag] = published
					} else if first != published && (!slices.Contains(held, m.tag) || !app.known && !app.arrival.history.Explicit) {
						for _, along := range b.messages {
							inDoubt[along.tag] = true
						}
					}
				}
				app.send(b)
			}
		}
		confirm := func(app *application, count int) {
			for _, b := range app.pending[:count] {
				for _, m := range b.messages {
					receipted[m.tag] = true
				}
			}
			app.pending, app.written = app.pending[count:], app.written-count
		}
		// Within a region a name and an id make a message, so applications that share both keep to their regions.
		destination := func(app *application) *site {
			s := sites[draw("site", 0, 2)]
			if explicit && shared || slices.ContainsFunc(apps, func(other *application) bool { return other.site == s }) {
				return app.site
			}
			return s
		}
		for range draw("steps", 5, 30) {
			app := apps[draw("application", 0, len(apps)-1)]
			switch draw("action", 0, 9) {
			case 0, 1, 2:
				var messages []message
				for range draw("messages", 1, 3) {
					tags++
					m := message{id: app.nextID, tag: tags, payload: fmt.Sprint(tags)}
					app.nextID++
					if alike {
						m.payload = "alike"
					}
					messages = append(messages, m)
				}
				app.sent = append(app.sent, messages...)
				queue(app, messages)
				write(app, draw("written", 0, 4))
				confirm(app, draw("receipts", 0, app.written))
			case 3, 4:
				app.attach(destination(app), true)
				app.written, app.known = 0, false
				write(app, draw("written", 0, 4))
			case 5:
				app.attach(destination(app), false)
				app.pending, app.written = nil, 0
				if !app.explicit {
					app.nextID = app.arrival.LastID() + 1
					continue
				}
				from := slices.IndexFunc(app.sent, func(m message) bool { return !receipted[m.tag] })
				if from < 0 {
					from = len(app.sent)
				}
				from = max(from-draw("overlap", 0, 4), 0)
				app.known = int64(from) <= app.arrival.LastID()
				for messages := range slices.Chunk(app.sent[from:], draw("batch", 1, 3)) {
					queue(app, messages)
				}
				// Its first send shows what kind of application it is, and no reconnect comes before that.
				write(app, draw("written", 1, 4))
			case 6, 7:
				sites[draw("to", 0, 2)].copyFrom(sites[draw("from", 0, 2)], draw("copies", 1, 6))
			case 8:
				s := sites[draw("site", 0, 2)]
				for _, tag := range s.consume(draw("acks", 1, 3), &acked) {
					consumed[tag] = true
				}
				sites[draw("told", 0, 2)].cursor.ApplyRemoteAcks(acked)
			case 9:
				s := app.site
				s.close()
				s.open()
				app.attach(s, true)
				app.written, app.known = 0, false
			}
		}
		for _, app := range apps {
			write(app, len(app.pending))
			confirm(app, len(app.pending))
		}
		catchUp(sites)
		for i, s := range sites {
			delivered := map[int64]int{}
			for _, tag := range s.delivered() {
				delivered[tag]++
			}
			s.cursor.ApplyRemoteAcks(acked)
			backlog := s.backlog()
			for tag := int64(1); tag <= tags; tag++ {
				switch waiting := slices.Contains(backlog, tag); {
				case receipted[tag] && delivered[tag] == 0:
					t.Fatalf("region %d has lost message %d", i, tag)
				case receipted[tag] && !consumed[tag] && !waiting:
					t.Fatalf("region %d takes message %d for acked", i, tag)
				case inDoubt[tag]:
				case delivered[tag] > 1:
					t.Fatalf("region %d has message %d %d times", i, tag, delivered[tag])
				case consumed[tag] && waiting:
					t.Fatalf("region %d would deliver message %d, which was acked", i, tag)
				}
			}
		}
	})
}

func TestALateOriginalIsRecognisedInOtherBatches(t *testing.T) {
	t.Parallel()
	sites := threeRegions(t)(t)
	a, b := sites[0], sites[1]
	p, clock := producer{client: goDefault}, time.Now().UnixMilli()
	send := func(ids ...int64) (Verdict, bool) {
		var messages []message
		for _, id := range ids {
			messages = append(messages, message{id: id, tag: id, payload: fmt.Sprint(id)})
		}
		clock++
		return p.send(p.client.batchOf(messages, clock))
	}
	p.attach(a, false)
	send(1, 2, 3)
	b.copyFrom(a, 1)
	send(4, 5, 6, 7)

	p.attach(b, false)
	if p.arrival.LastID() != 3 {
		t.Errorf("the producer is told %d, and its last batch ends with 3", p.arrival.LastID())
	}
	if v, stored := send(1, 2); stored || v.Copies.Of(a.log.Origin()) != 1 {
		t.Errorf("a resend is stored (%v), or its receipt rests on %v", stored, v.Copies)
	}
	send(3, 4, 5)
	send(6, 7)
	send(8)
	var acked storage.SequenceSet
	b.consume(2, &acked)
	a.cursor.ApplyRemoteAcks(acked)
	catchUp(sites)
	for i, s := range sites {
		defer s.close()
		s.cursor.ApplyRemoteAcks(acked)
		if !slices.Equal(s.backlog(), []int64{6, 7, 8}) {
			t.Errorf("region %d would deliver %v", i, s.backlog())
		}
	}
	p.attach(b, false)
	if p.arrival.LastID() != 8 {
		t.Errorf("once the late original has come, the producer is told %d", p.arrival.LastID())
	}
}

func TestAClientThatRenumbersAfterAReconnectLosesNothing(t *testing.T) {
	t.Parallel()
	sites := threeRegions(t)(t)
	p, want := producer{client: cpp}, []int64(nil)
	p.attach(sites[0], true)
	for _, ids := range [][]int64{{0, 1, 2}, {3, 4, 0}, {1, 2}, {3}, {4, 5}} {
		var messages []message
		for _, id := range ids {
			want = append(want, int64(len(want)))
			messages = append(messages, message{id: id, tag: int64(len(want) - 1)})
		}
		p.send(cpp.batchOf(messages, int64(len(want))))
	}
	if got := sites[0].backlog(); !slices.Equal(got, want) {
		t.Errorf("the log has messages %v of %d", got, len(want))
	}
	for _, s := range sites {
		s.close()
	}
}

func TestAnApplicationThatTriesAMessageAgainInAnotherRegionHasItStoredOnce(t *testing.T) {
	t.Parallel()
	sites := threeRegions(t)(t)
	p, messages := producer{client: java}, []message{{0, 0, "first"}, {1, 1, "second"}, {2, 2, "third"}}
	p.attach(sites[0], false)
	p.send(java.batchOf(messages[:2], 1))
	catchUp(sites)
	p.attach(sites[1], true)
	p.send(java.batchOf(messages[1:], 2))
	catchUp(sites)
	for i, s := range sites {
		if got := s.backlog(); !slices.Equal(got, []int64{0, 1, 2}) {
			t.Errorf("region %d has messages %v", i, got)
		}
		s.close()
	}
}

// chunk returns one of the three chunks of a message.
func chunk(id int64, part int, content string, published int64) sending {
	metadata := number(number(number(number([]byte{1<<3 | 2, 1, 'p'}, 2, id), 3, published), 27, 3), 29, int64(part))
	return sending{[]message{{id: id}}, wire.FromParts(metadata, fmt.Append(nil, content, part))}
}

func TestChunksThatAreSentToTwoRegionsAreDeliveredWholeAndInOrder(t *testing.T) {
	t.Parallel()
	newTopic := threeRegions(t)
	for _, c := range []struct {
		name        string
		reconnected bool
		// The first region has stored so many chunks, and the second holds some of those.
		stored, held int
		want         string
	}{
		{"resent by the library", true, 3, 1, "x0 x1 x2"},
		{"resent when all are held", true, 3, 3, "x0 x1 x2"},
		{"sent anew when all are held", false, 3, 3, "x0 x1 x2"},
		{"sent anew after a part", false, 2, 2, "x0 x1 x0 x1 x2"},
	} {
		sites, p, published := newTopic(t), producer{client: java}, int64(1)
		p.attach(sites[0], false)
		for part := range c.stored {
			p.send(chunk(0, part, "x", published))
		}
		sites[1].copyFrom(sites[0], c.held)
		p.attach(sites[1], c.reconnected)
		if !c.reconnected {
			published++
		}
		for part := range 3 {
			p.send(chunk(0, part, "x", published))
		}
		catchUp(sites)
		for i, s := range sites {
			var got []string
			for _, e := range s.entries() {
				if _, payload, _ := wire.Parts(e.Data); e.Kind == storage.Message {
					got = append(got, string(payload))
				}
			}
			if strings.Join(got, " ") != c.want {
				t.Errorf("%s: region %d delivers %v", c.name, i, got)
			}
			s.close()
		}
	}
}

func TestAResendIsFoundAmongManyOtherEntries(t *testing.T) {
	t.Parallel()
	sites := threeRegions(t)(t)
	p, batches := producer{client: goDefault}, []sending(nil)
	var entries []storage.Entry
	for id := range int64(3000) {
		b := goDefault.batchOf([]message{{id: 2 * id, tag: 2 * id}, {id: 2*id + 1, tag: 2*id + 1}}, 1+id)
		batches = append(batches, b)
		entries = append(entries, storage.Entry{Producer: "p", ProducerFirst: 2 * id, ProducerLast: 2 * id, Count: 2, Data: b.data},
			storage.Entry{Count: 1, Data: goDefault.batchOf([]message{{}}, 1).data})
	}
	sites[0].append(entries...)
	sites[1].copyFrom(sites[0], len(entries))
	sites[1].close()
	sites[1].open()
	for _, at := range []int{2999, 0, 1500, 1501, 700} {
		p.attach(sites[1], true)
		if v, stored := p.send(batches[at]); stored || v.Copies.Of(sites[0].log.Origin()) != uint64(2*at+1) {
			t.Errorf("batch %d is stored again (%v), or is taken for %v", at, stored, v.Copies)
		}
	}
	for _, s := range sites {
		s.close()
	}
}

func TestAnApplicationThatGoesOnFromTheIDItIsToldHasLateOriginalsDeliveredOnce(t *testing.T) {
	t.Parallel()
	newTopic := threeRegions(t)
	for _, c := range []struct {
		name    string
		payload func(id int64) string
		// held is how many of the first region's messages the next has when it takes over.
		held         int64
		receiptsWait bool
		want         []int64
	}{
		{"it takes over", func(id int64) string { return fmt.Sprint(id) }, 2, true, []int64{0, 1, 2, 3, 4, 5}},
		{"the originals may have receipts", func(id int64) string { return fmt.Sprint(id) }, 2, false, []int64{0, 1, 2, 2, 3, 3, 4, 5}},
		{"it may be another application", func(id int64) string { return fmt.Sprint(id) }, 0, true, []int64{0, 0, 1, 1, 2, 2, 3, 3, 4, 5}},
		{"they may be alike by chance", func(int64) string { return "on" }, 2, true, []int64{0, 1, 2, 2, 3, 3, 4, 5}},
	} {
		sites, p, clock := newTopic(t), producer{client: goDefault}, int64(0)
		for _, s := range sites {
			s.log.Duplicates.SetReceiptsWait(c.receiptsWait)
		}
		run := func(s *site, end int64) {
			p.attach(s, false)
			for id := p.arrival.LastID() + 1; id < end; id += 2 {
				clock++
				p.send(goDefault.batchOf([]message{{id, id, c.payload(id)}, {id + 1, id + 1, c.payload(id + 1)}}, clock))
			}
		}
		run(sites[0], 4)
		sites[1].copyFrom(sites[0], int(c.held/2))
		run(sites[1], 6)
		catchUp(sites)
		for i, s := range sites {
			if got := slices.Sorted(slices.Values(s.backlog())); !slices.Equal(got, c.want) {
				t.Errorf("%s: region %d delivers %v", c.name, i, got)
			}
			s.close()
		}
	}
}

func TestALibraryThatBatchesByKeyOrEncryptsHasItsResendsStoredOnce(t *testing.T) {
	t.Parallel()
	newTopic := threeRegions(t)
	for _, c := range []client{goByKey, javaByKey, cppByKey, {version: goDefault.version, encrypted: true}, {version: cpp.version, encrypted: true}} {
		sites, p := newTopic(t), producer{client: c}
		var batches []sending
		for _, flush := range [][]int64{{0, 1, 2, 3, 4, 5, 6}, {7, 8, 9, 10, 11, 12, 13}} {
			for _, ids := range c.flush(flush, func(id int64) int { return int(id*id) % 5 }) {
				var messages []message
				for _, id := range ids {
					messages = append(messages, message{id: id, tag: id})
				}
				batches = append(batches, c.batchOf(messages, int64(1+len(batches))))
			}
		}
		// It sends one batch further after each reconnect: first in one region, and then in one that lags behind.
		for end := 1; end <= len(batches); end++ {
			p.attach(sites[0], end > 1)
			for _, b := range batches[:end] {
				p.send(b)
			}
		}
		sites[1].copyFrom(sites[0], len(batches)/2)
		p.attach(sites[1], true)
		for _, b := range batches {
			p.send(b)
		}
		catchUp(sites)
		for i, s := range sites {
			if got := slices.Sorted(slices.Values(s.backlog())); len(got) != 14 || len(slices.Compact(got)) != 14 {
				t.Errorf("%+v: region %d delivers %v", c, i, s.backlog())
			}
			s.close()
		}
	}
}

func TestOnceItsEntriesAreTrimmedARegionStillTellsAResendFromANewcomersMessage(t *testing.T) {
	t.Parallel()
	sites := threeRegions(t)(t)
	s, p := sites[0], producer{client: goDefault}
	first := goDefault.batchOf([]message{{id: 0}, {id: 1}}, 100)
	p.attach(s, false)
	p.send(first)
	s.close()
	s.open()
	s.cursor.AckThrough(0)
	s.log.Replication.SetPeers(nil)
	s.log.Trimmer.SetRetention(storage.Retention{})
	regiontest.Eventually(t, "the log is trimmed", func() bool { first, _ := s.log.Bounds(); return first > 0 })

	p.attach(s, true)
	if _, stored := p.send(first); stored {
		t.Error("a resend is stored again")
	}
	p.attach(s, true)
	if _, stored := p.send(goDefault.batchOf([]message{{id: 0}, {id: 1}}, 200)); !stored {
		t.Error("what was published later is dropped")
	}
	for _, s := range sites {
		s.close()
	}
}

func TestAnApplicationThatIsToldTheIDOfASameNameProducerHasItsResendsStoredOnce(t *testing.T) {
	t.Parallel()
	sites := threeRegions(t)(t)
	p, sameName := producer{client: goDefault}, producer{client: goDefault}
	messages := []message{{0, 0, "a"}, {1, 1, "b"}, {2, 2, "c"}, {3, 3, "d"}}
	p.attach(sites[0], false)
	p.send(goDefault.batchOf(messages[:3], 1))
	sameName.attach(sites[1], false)
	sameName.send(goDefault.batchOf([]message{{0, 9, "other"}}, 2))
	catchUp(sites)
	p.attach(sites[0], false)
	p.send(goDefault.batchOf(messages[2:], 3))
	if got := sites[0].backlog(); !slices.Equal(got, []int64{0, 1, 2, 9, 3}) {
		t.Errorf("the region has messages %v", got)
	}
	for _, s := range sites {
		s.close()
	}
}

func TestCopiesThatArriveAfterAProducerHasAttachedCountForItsFirstBatch(t *testing.T) {
	t.Parallel()
	sites := threeRegions(t)(t)
	p, messages := producer{client: goDefault}, []message{{0, 0, "a"}, {1, 1, "b"}, {2, 2, "c"}, {3, 3, "d"}}
	p.attach(sites[0], false)
	p.send(goDefault.batchOf(messages[:1], 1))
	p.attach(sites[0], false)
	p.send(goDefault.batchOf(messages[:3], 2))
	p.attach(sites[1], false)
	catchUp(sites)
	p.send(goDefault.batchOf(messages[1:], 3))
	if got := sites[1].backlog(); !slices.Equal(got, []int64{0, 1, 2, 3}) {
		t.Errorf("the region has messages %v", got)
	}
	for _, s := range sites {
		s.close()
	}
}

func TestCopiesThatAreAheadOfABatchInTheLogAreTakenOutOfIt(t *testing.T) {
	t.Parallel()
	newTopic := threeRegions(t)
	for _, when := range []string{"queued before the comparison", "stored after the comparison", "stored after an earlier batch"} {
		for _, third := range []message{{3, 3, "d"}, {3, 9, "other"}} {
			sites := newTopic(t)
			p, messages := producer{client: goDefault}, []message{{0, 0, "a"}, {1, 1, "b"}, {2, 2, "c"}, {3, 3, "d"}, {4, 4, "e"}}
			p.attach(sites[0], false)
			p.send(goDefault.batchOf(messages[:1], 1))
			p.attach(sites[0], false)
			p.send(goDefault.batchOf(messages[:2], 2))
			catchUp(sites)
			p.send(goDefault.batchOf(messages[2:4], 3))
			p.attach(sites[1], false)
			messages[3] = third
			want := []int64{0, 1, 2, 3, 4}
			if third.tag != 3 {
				want = []int64{0, 1, 2, 3, 9, 4}
			}
			switch when {
			case "queued before the comparison":
				all := sites[0].entries()
				e := all[len(all)-1]
				e.ForPeers()
				sites[1].log.NewAppender().Append(e, func(storage.Position, error) {})
				p.send(goDefault.batchOf(messages[1:], 4))
			case "stored after the comparison":
				p.beforeAppend = func() { catchUp(sites) }
				p.send(goDefault.batchOf(messages[1:], 4))
			default:
				p.send(goDefault.batchOf(messages[1:3], 4))
				sites[1].copyFrom(sites[0], 1)
				p.send(goDefault.batchOf(messages[3:], 5))
			}
			if got := sites[1].backlog(); !slices.Equal(got, want) {
				t.Errorf("with copies %s, the region has messages %v, not %v", when, got, want)
			}
			for _, s := range sites {
				s.close()
			}
		}
	}
}
