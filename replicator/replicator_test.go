package replicator

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/geminga-mq/geminga/cluster/regiontest"
	"github.com/geminga-mq/geminga/geo"
	"github.com/geminga-mq/geminga/internal/memory"
	"github.com/geminga-mq/geminga/internal/tier"
	"github.com/geminga-mq/geminga/internal/version"
	"github.com/geminga-mq/geminga/internal/wire"
	"github.com/geminga-mq/geminga/storage"
)

const topicName = "persistent://t/ns/x"

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// network carries datagrams between test regions, in order, and loses those that it is told to.
type network struct {
	mu       sync.Mutex
	handlers map[[2]string]func(geo.Address, []byte) // by region and service
	lose     func(from, to, service string) bool
	queue    chan func()
}

func newNetwork(t *testing.T) *network {
	n := &network{handlers: map[[2]string]func(geo.Address, []byte){}, queue: make(chan func(), 4096)}
	n.setLoss(nil)
	var carrier sync.WaitGroup
	carrier.Go(func() {
		for {
			select {
			case deliver := <-n.queue:
				deliver()
			case <-t.Context().Done():
				return
			}
		}
	})
	t.Cleanup(carrier.Wait)
	return n
}

func (n *network) setLoss(lose func(from, to, service string) bool) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.lose = lose
}

// region is one node with one topic, and its own end of the network.
type region struct {
	t        *testing.T
	name     string
	network  *network
	storage  *storage.Service
	service  *Service
	metadata regiontest.Metadata
	version  int
	down     atomic.Bool

	mu      sync.Mutex
	peers   []string
	log     *storage.Log
	topic   *Topic
	refusal error

	// objection is why its topic takes no copies, if it takes none.
	objection atomic.Pointer[error]
}

func (r *region) admit() error {
	if objection := r.objection.Load(); objection != nil {
		return *objection
	}
	return nil
}

func (n *network) region(t *testing.T, name string, peers ...string) *region {
	tier.Full(t)
	r := &region{t: t, name: name, network: n, peers: peers, version: version.Newest}
	node := regiontest.Named(t, name)
	r.metadata = regiontest.MetadataOf(t, node)
	var err error
	r.storage, err = storage.Open(t.Context(), storage.Options{Node: node, Dir: t.TempDir(), LedgerSize: 10_000})
	must(t, err)
	r.service = New(r, func() int { return r.version }, func(string) bool { return false }, memory.Default, slog.New(slog.DiscardHandler))
	r.service.Serve(r)
	t.Cleanup(func() {
		r.service.Close()
		r.unload((*storage.Log).Close)
		must(t, r.storage.Close())
	})
	return r
}

func (r *region) Self() geo.Address        { return geo.Address{Region: r.name, Node: r.name + "-1"} }
func (r *region) Up(string) bool           { return !r.down.Load() }
func (r *region) Version(string) int       { return r.version }
func (r *region) OnUp(func(string)) func() { return func() {} }

func (r *region) Handle(service string, handler func(geo.Address, []byte)) func() {
	r.network.mu.Lock()
	defer r.network.mu.Unlock()
	r.network.handlers[[2]string{r.name, service}] = handler
	return func() {}
}

// HandleBorrowed spoils each payload afterwards, which shows if anything was kept of it.
func (r *region) HandleBorrowed(service string, handler func(geo.Address, []byte)) func() {
	return r.Handle(service, func(from geo.Address, payload []byte) {
		handler(from, payload)
		clear(payload)
	})
}

func (r *region) SendOn(_ *geo.Flow, to geo.Address, service string, parts ...[]byte) bool {
	return r.Send(to, service, parts...)
}

func (r *region) Send(to geo.Address, service string, parts ...[]byte) bool {
	n, payload := r.network, bytes.Join(parts, nil)
	n.mu.Lock()
	defer n.mu.Unlock()
	handler := n.handlers[[2]string{to.Region, service}]
	if handler == nil || (n.lose != nil && n.lose(r.name, to.Region, service)) {
		return true
	}
	select {
	case n.queue <- func() { handler(r.Self(), payload) }:
		return true
	default:
		return false
	}
}

func (r *region) Replica(ctx context.Context, _, _ string, _ bool) (*Topic, string, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.topic != nil || r.refusal != nil {
		return r.topic, "", r.refusal
	}
	log, err := r.storage.OpenLog(ctx, "x", storage.LogOptions{Create: true, OnAppend: func() {
		if topic := r.service.attached(topicName); topic != nil {
			topic.Notify()
		}
	}})
	if err != nil {
		return nil, "", err
	}
	topic := r.service.Attach(topicName, log, Hooks{Admit: r.admit})
	topic.Subscriptions().Serve(&host{log: log, turn: make(chan struct{}, 1)})
	topic.SetPeers(r.peers)
	r.log, r.topic = log, topic
	return topic, "", nil
}

func (r *region) load() *Topic {
	topic, _, err := r.Replica(r.t.Context(), topicName, "", false)
	must(r.t, err)
	return topic
}

func (r *region) unload(end func(*storage.Log, context.Context) error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.topic != nil {
		r.topic.Close()
		must(r.t, end(r.log, context.Background()))
		r.topic = nil
	}
}

func numbered(region string, from, to int) (texts []string) {
	for n := from; n < to; n++ {
		texts = append(texts, fmt.Sprintf("%s-%d", region, n))
	}
	return texts
}

// publish stores each text as a message like the template.
func (r *region) publish(template storage.Entry, texts ...string) {
	must(r.t, r.load().AwaitOrigin(r.t.Context()))
	appender, outcomes := r.load().log.NewAppender(), make(chan error, len(texts))
	for _, text := range texts {
		noMetadata := binary.BigEndian.AppendUint32(nil, 0)
		template.Count, template.Data = 1, wire.AppendChecksummed(nil, fmt.Appendf(noMetadata, "|%s", text))
		appender.Append(template, func(_ storage.Position, err error) { outcomes <- err })
	}
	for range texts {
		must(r.t, <-outcomes)
	}
}

// texts returns the messages that a region holds from an origin region, in order.
func (r *region) texts(from string) (texts []string) {
	log := r.load().log
	for next, end := log.Bounds(); next < end; {
		entries, err := log.Read(r.t.Context(), next, 1000, 1<<20)
		must(r.t, err)
		for _, e := range entries {
			next = e.Index + 1
			if e.Kind != storage.Message && len(e.Data) > 0 {
				r.t.Errorf("%s holds content in entry %d of kind %d", r.name, e.Index, e.Kind)
			}
			if e.Kind == storage.Message && e.Origin.Region == from {
				must(r.t, wire.Verify(e.Data))
				texts = append(texts, string(e.Data[bytes.LastIndexByte(e.Data, '|')+1:]))
			}
		}
	}
	return texts
}

func (r *region) drain() {
	r.t.Helper()
	regiontest.Eventually(r.t, r.name+" has no backlog", func() bool {
		r.load().Notify() // an append's outcome comes before the log tells the topic of it
		for _, stats := range r.load().Stats() {
			if stats.Backlog > 0 {
				return false
			}
		}
		return true
	})
}

func (r *region) wantTexts(from string, want []string) {
	r.t.Helper()
	if got := r.texts(from); !slices.Equal(got, want) {
		r.t.Errorf("%s holds %d messages from %s, want %d: %.200v", r.name, len(got), from, len(want), fmt.Sprint(got))
	}
}

func TestExactThroughLossAndReloads(t *testing.T) {
	const rounds, perRound = 60, 20
	n := newNetwork(t)
	regions := []*region{n.region(t, "a", "b", "c"), n.region(t, "b", "a", "c"), n.region(t, "c", "a", "b")}
	losses, reloads := rand.New(rand.NewPCG(1, 1)), rand.New(rand.NewPCG(2, 2))
	n.setLoss(func(_, _, _ string) bool { return losses.IntN(10) == 0 })
	for round := range rounds {
		for _, r := range regions {
			r.publish(storage.Entry{}, numbered(r.name, round*perRound, (round+1)*perRound)...)
			if reloads.IntN(8) == 0 {
				r.unload((*storage.Log).Close)
			}
		}
	}
	for _, r := range regions {
		r.drain()
	}
	for _, r := range regions {
		for _, from := range regions {
			r.wantTexts(from.name, numbered(from.name, 0, rounds*perRound))
		}
		for peer, q := range r.service.peers {
			regiontest.Eventually(t, "the window to "+peer+" is free", func() bool { return q.window.TryAcquire(peerWindow) })
		}
	}
}

func TestAQuietTopicGathersItsEntriesWhileItsPeerIsLate(t *testing.T) {
	n := newNetwork(t)
	a, b := n.region(t, "a", "b"), n.region(t, "b", "a")
	a.publish(storage.Entry{}, "a-0")
	a.drain()
	n.setLoss(func(from, _, _ string) bool { return from == "b" })
	for sent := 1; sent <= lateRequests; sent++ {
		a.publish(storage.Entry{}, numbered("a", sent, sent+1)...)
		regiontest.Eventually(t, "b holds it", func() bool { return len(b.texts("a")) == sent+1 })
	}
	topic := a.load()
	stream := func(holds func(*sender, *originStream) bool) bool {
		topic.mu.Lock()
		defer topic.mu.Unlock()
		return holds(topic.senders["b"], topic.senders["b"].stream.originStreams[0])
	}
	regiontest.Eventually(t, "b is late", func() bool {
		return stream(func(s *sender, ost *originStream) bool { return s.gathers(time.Now(), ost) })
	})
	a.publish(storage.Entry{}, numbered("a", lateRequests+1, 20)...)
	topic.Notify()
	if stream(func(s *sender, ost *originStream) bool { return s.sending || len(ost.inflight) > lateRequests }) {
		t.Error("a few entries were sent to a peer that is late")
	}

	n.setLoss(nil)
	a.drain()
	b.wantTexts("a", numbered("a", 0, 20))
}

func TestResendAfterLostReportsIsStoredOnce(t *testing.T) {
	n := newNetwork(t)
	a, b := n.region(t, "a", "b"), n.region(t, "b", "a")
	a.publish(storage.Entry{}, "a-0")
	a.drain()
	// A sender that hears nothing stops sending. So the entries are stored first, and b goes unheard only once they flow.
	n.setLoss(func(_, _, _ string) bool { return true })
	a.publish(storage.Entry{}, numbered("a", 1, 500)...)
	received, origin := b.load().log, a.load().log.Origin()
	n.setLoss(func(from, _, _ string) bool { return from == "b" && received.Sequences.PendingMark(origin) > 1 })
	regiontest.Eventually(t, "b holds them", func() bool { return len(b.texts("a")) == 500 })
	if stats := a.load().Stats()["b"]; stats.Backlog != 499 || stats.Delay <= 0 {
		t.Errorf("with no report, the stats are %+v", stats)
	}
	b.unload((*storage.Log).Close)
	n.setLoss(nil)
	a.drain()
	b.wantTexts("a", numbered("a", 0, 500))
}

func TestContentGoesOnlyToItsAudience(t *testing.T) {
	n := newNetwork(t)
	a, b, c := n.region(t, "a", "b", "c"), n.region(t, "b"), n.region(t, "c")
	a.publish(storage.Entry{ReplicateTo: []string{"b"}}, "for b")
	a.publish(storage.Entry{Local: true}, "for nobody")
	a.publish(storage.Entry{}, "for all")
	a.publish(storage.Entry{ReplicateTo: []string{"a", "c"}}, "for c")
	a.drain()
	b.wantTexts("a", []string{"for b", "for all"})
	c.wantTexts("a", []string{"for all", "for c"})

	stub := &appendRequest{from: a.Self(), origin: a.log.Origin(), entries: []storage.Entry{{Kind: storage.Placeholder, ReplicateTo: []string{"b"}}}}
	stub.incarnation = stub.origin.Incarnation
	if checkAppendRequest(stub, "c") != nil || checkAppendRequest(stub, "b") == nil {
		t.Error("b accepts a stub that names it")
	}
}

func TestLatePeerGetsWhatIsRetainedAndCountsTheRest(t *testing.T) {
	n := newNetwork(t)
	a, b := n.region(t, "a"), n.region(t, "b")
	log := a.load().log
	cursor, err := log.NewCursor(t.Context(), "sub", 0, true)
	must(t, err)
	a.publish(storage.Entry{}, numbered("a", 0, 1000)...)
	cursor.AckThrough(600)
	log.Trimmer.SetRetention(storage.Retention{})
	regiontest.Eventually(t, "a trims", func() bool { first, _ := log.Bounds(); return first > 0 })
	log.Trimmer.SetRetention(storage.Retention{Time: -1, Size: -1})

	a.load().SetPeers([]string{"b"})
	a.drain()
	first, _ := log.Bounds()
	b.wantTexts("a", numbered("a", int(first), 1000))
	if skipped := b.load().log.Replication.Skipped()["a"]; skipped != uint64(first) {
		t.Errorf("b counts %d as skipped, want %d", skipped, first)
	}
}

func TestRefusingPeerIsWaitedForAndHoldsUpNoOther(t *testing.T) {
	n := newNetwork(t)
	a, b, c := n.region(t, "a", "b", "c"), n.region(t, "b"), n.region(t, "c")
	refuse := func(err error) {
		b.mu.Lock()
		defer b.mu.Unlock()
		b.refusal = err
	}
	refuse(errors.New("no such namespace"))
	a.publish(storage.Entry{}, numbered("a", 0, 100)...)
	regiontest.Eventually(t, "c has it all, and the stats say why b does not", func() bool {
		stats := a.load().Stats()
		return stats["c"].Backlog == 0 && stats["c"].MessagesOut == 100 &&
			stats["b"].Backlog == 100 && !stats["b"].Connected && strings.Contains(stats["b"].Waiting, "no such namespace")
	})
	refuse(nil)
	a.drain()
	b.wantTexts("a", numbered("a", 0, 100))
	c.wantTexts("a", numbered("a", 0, 100))
}

func TestTopicMadeAgainIsRefilledAndHeard(t *testing.T) {
	n := newNetwork(t)
	a, b := n.region(t, "a", "b"), n.region(t, "b", "a")
	a.publish(storage.Entry{}, numbered("a", 0, 400)...)
	b.publish(storage.Entry{}, numbered("b", 0, 5)...)
	a.drain()
	b.drain()

	b.unload((*storage.Log).Delete)
	a.publish(storage.Entry{}, "a-400")
	b.publish(storage.Entry{}, "b-5")
	a.drain()
	b.drain()
	b.wantTexts("a", numbered("a", 0, 401))
	a.wantTexts("b", numbered("b", 0, 6))
}

func TestPoliciesHoldAStreamBack(t *testing.T) {
	n := newNetwork(t)
	a, b := n.region(t, "a", "b"), n.region(t, "b")
	waitsFor := func(reason string) {
		t.Helper()
		regiontest.Eventually(t, "a waits for "+reason, func() bool {
			stats := a.load().Stats()["b"]
			return strings.Contains(stats.Waiting, reason) && stats.Backlog == 100 && stats.BacklogBytes > 0
		})
	}
	b.objection.Store(new(errors.New("over quota")))
	b.load()
	a.publish(storage.Entry{}, numbered("a", 0, 100)...)
	waitsFor("over quota")
	must(t, b.load().log.SetGeneration(t.Context(), "2"))
	b.objection.Store(nil)
	waitsFor("has been deleted")

	a.load().log.Replication.SkipBelow(40)
	a.load().SetRate(100, 0)
	start := time.Now()
	must(t, a.load().log.SetGeneration(t.Context(), "2"))
	a.drain()
	b.wantTexts("a", numbered("a", 40, 100))
	if took, skipped := time.Since(start), b.load().log.Replication.Skipped()["a"]; took < 500*time.Millisecond || skipped != 40 {
		t.Errorf("60 messages at 100 a second took %s, and %d of 40 were skipped", took, skipped)
	}
}

func TestATopicIsAskedAboutTheFirstOfferAfterItIsAttached(t *testing.T) {
	b := newNetwork(t).region(t, "b")
	log, err := b.storage.OpenLog(t.Context(), "x", storage.LogOptions{Create: true})
	must(t, err)
	asked := 0
	topic := b.service.Attach(topicName, log, Hooks{Admit: func() error { asked++; return errors.New("not served") }})

	o := &appendRequest{from: geo.Address{Region: "a"}, origin: storage.Origin{Region: "a", Incarnation: 1}, entries: []storage.Entry{{Kind: storage.ControlEntry, Sequence: 1}}}
	o.topic, o.incarnation = topicName, 1
	b.service.receiveAppendRequest(o.from, bytes.Join(o.encode(), nil))
	topic.Close()
	must(t, log.Close(t.Context())) // which waits for the appends under way
	if _, end := log.Bounds(); asked != 1 || end != 0 {
		t.Errorf("the topic was asked %d times, and took %d entries", asked, end)
	}
}

func TestIdleTopicRefillsARebuiltPeer(t *testing.T) {
	n := newNetwork(t)
	a, b := n.region(t, "a", "b"), n.region(t, "b", "a")
	a.publish(storage.Entry{}, numbered("a", 0, 400)...)
	a.drain()
	b.unload((*storage.Log).Delete)
	a.service.linkCameUp("b")
	regiontest.Eventually(t, "b is refilled", func() bool { return len(b.texts("a")) == 400 })
	b.wantTexts("a", numbered("a", 0, 400))
}

func TestFrameThatIsCutShortOrNewerIsRefused(t *testing.T) {
	frame := bytes.Join((&appendRequest{frameHeader: frameHeader{topic: topicName}, from: geo.Address{Region: "a"}, entries: []storage.Entry{{ReplicateTo: []string{"b"}, Data: []byte("x")}}}).encode(), nil)
	for size := range len(frame) {
		if _, err := decodeAppendRequest(frame[:size]); err == nil {
			t.Errorf("the first %d of %d bytes were accepted", size, len(frame))
		}
	}
	frame[0] = version.Newest + 1
	if _, err := decodeAppendRequest(frame); err == nil || !strings.Contains(err.Error(), "replication frame has format version 3") {
		t.Errorf("got %v", err)
	}
}

func TestAnOfferKeepsLargeAndSmallEntriesInOrder(t *testing.T) {
	var sent appendRequest
	for i, size := range []int{zeroCopyFrom, 0, zeroCopyFrom - 1, 3 * zeroCopyFrom, zeroCopyFrom, 1} {
		sent.entries = append(sent.entries, storage.Entry{Sequence: uint64(i), Data: bytes.Repeat([]byte{byte(i)}, size)})
	}
	got, err := decodeAppendRequest(bytes.Join(sent.encode(), nil))
	must(t, err)
	same := func(a, b storage.Entry) bool { return a.Sequence == b.Sequence && bytes.Equal(a.Data, b.Data) }
	if !slices.EqualFunc(got.entries, sent.entries, same) {
		t.Fatal("the entries have changed on the way")
	}
}
