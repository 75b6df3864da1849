package topic

import (
	"context"
	"log/slog"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/compaction"
	"github.com/geminga-mq/geminga/broker/internal/dispatch"
	"github.com/geminga-mq/geminga/broker/internal/messageid"
	"github.com/geminga-mq/geminga/broker/internal/quota"
	"github.com/geminga-mq/geminga/broker/internal/rules"
	"github.com/geminga-mq/geminga/cluster/regiontest"
	"github.com/geminga-mq/geminga/geo"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/memory"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/wire"
	"github.com/geminga-mq/geminga/policy"
	"github.com/geminga-mq/geminga/replicator"
	"github.com/geminga-mq/geminga/storage"
)

// patience is how long a test waits for what must happen.
const patience = time.Minute

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func wantCode(t *testing.T, err error, want errcode.Code) {
	t.Helper()
	if errcode.Of(err) != want {
		t.Fatalf("got %v (%q), want the code %q", err, errcode.Of(err), want)
	}
}

func receive[T any](t *testing.T, from <-chan T) (value T) {
	t.Helper()
	select {
	case value = <-from:
	case <-time.After(patience):
		t.Fatal("nothing came")
	}
	return value
}

// node has real logs and no registry or frontend. Its link to any other region is down.
type node struct {
	env  *Env
	logs *storage.Service
	made atomic.Int64
}

// cases runs each case on a topic of its own, all on one node.
func cases(t *testing.T, all map[string]func(*testing.T, *fixture)) {
	t.Parallel()
	ctx, logger, member := t.Context(), slog.New(slog.DiscardHandler), regiontest.Node(t)
	n := &node{logs: must(storage.Open(ctx, storage.Options{Node: member, Dir: t.TempDir()}))}
	t.Cleanup(func() { n.logs.Close() })
	catalog := must(policy.OpenCatalog(ctx, member.Store(), "test", logger))
	t.Cleanup(catalog.Close)
	links := must(geo.Start(ctx, geo.Options{Region: "test", Node: member.Self().Name, Listen: "127.0.0.1:0", Catalog: catalog}))
	t.Cleanup(func() { links.Close() })
	n.env = &Env{
		Region: "test", Replicator: replicator.New(links, member.RegionVersion, catalog.Regions.Retired, memory.Default, logger),
		IDs: must(messageid.StartRegions(ctx, member, links, logger)), Groups: quota.NewGroups(member, catalog.Groups.Get), Tenants: quota.NewTenants(member, catalog.Tenants.Get),
		Memory: memory.Budget(memory.Default).Shares(), Compactions: compaction.NewSlots(),
		OtherRegions: func(names.Namespace) []string { return nil }, RegionVersion: member.RegionVersion, LinkVersion: links.Version,
	}
	t.Cleanup(n.env.Replicator.Close)
	t.Cleanup(n.env.IDs.Close)
	for name, test := range all {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := &fixture{t: t, node: n, name: must(names.ParseTopic("t" + strconv.FormatInt(n.made.Add(1), 10)))}
			f.load()
			f.apply(func(*rules.Rules) {})
			test(t, f)
		})
	}
}

// fixture is one topic.
type fixture struct {
	*Topic
	t     *testing.T
	node  *node
	name  names.Topic
	close func() error
}

// load opens the topic's log, and gives the topic no rules.
func (f *fixture) load() {
	var loaded atomic.Pointer[Topic]
	log := must(f.node.logs.OpenLog(f.t.Context(), f.name.LogName(), storage.LogOptions{
		Create: true, OnFail: func(err error) { f.t.Error(err) },
		OnAppend: func() {
			if topic := loaded.Load(); topic != nil {
				topic.Appended()
			}
		},
	}))
	topic := New(f.node.env, Options{Name: f.name, Log: log, Logger: slog.New(slog.DiscardHandler)})
	loaded.Store(topic)
	closeOnce := sync.OnceValue(func() error { return topic.Close(context.Background(), func(context.Context) bool { return false }) })
	f.Topic, f.close = topic, closeOnce
	f.t.Cleanup(func() { wantCode(f.t, closeOnce(), errcode.None) })
}

func (f *fixture) reload() {
	wantCode(f.t, f.close(), errcode.None)
	f.load()
	f.apply(func(*rules.Rules) {})
}

// apply gives the topic rules that keep every message and limit nothing, but for a change.
func (f *fixture) apply(change func(*rules.Rules)) {
	r := &rules.Rules{Served: true, Retention: storage.Retention{Time: -1, Size: -1}}
	change(r)
	f.Apply(r)
}

// outcome is a completed send, or the producer's eviction.
type outcome struct {
	sequence uint64
	at       storage.Position
	err      error
	evicted  bool
}

// publisher is a producer's client.
type publisher struct {
	*Producer
	outcomes chan outcome
	gone     atomic.Bool // its connection is dead, and the broker has yet to notice
	sent     uint64
}

func (p *publisher) OnSendComplete(ticket SendTicket, at storage.Position, err error) {
	p.outcomes <- outcome{sequence: ticket.Sequence, at: at, err: err}
}

func (p *publisher) Release(SendTicket) {}

func (p *publisher) Evicted() { p.outcomes <- outcome{evicted: true} }

func (p *publisher) Alive(context.Context) bool {
	if p.gone.Load() {
		p.Close(func() {})
	}
	return !p.gone.Load()
}

func (f *fixture) tryProducer(o ProducerOptions) (p *publisher, err error) {
	p = &publisher{outcomes: make(chan outcome, 4096)}
	o.Sink, o.Client.Since = p, time.Now()
	p.Producer, err = f.Producers().Add(f.t.Context(), o)
	return p, err
}

func (f *fixture) producer(o ProducerOptions) *publisher { return must(f.tryProducer(o)) }

// send publishes a message with a payload of some size, under the next sequence id from 0.
func (p *publisher) send(size int) {
	message := wire.FromParts([]byte("\x0a\x01p\x10\x01\x18\x01"), make([]byte, size))
	p.Publish(SendTicket{Sequence: p.sent, Size: len(message)}, message, new(must(wire.ScanMetadata(message))))
	p.sent++
}

// publish stores some messages, and returns their ids.
func (f *fixture) publish(count int) (ids []storage.Position) {
	p := f.producer(ProducerOptions{})
	defer p.Close(func() {})
	for range count {
		p.send(1)
	}
	for range count {
		receipt := receive(f.t, p.outcomes)
		wantCode(f.t, receipt.err, errcode.None)
		ids = append(ids, receipt.at)
	}
	return ids
}

// subscriber is a consumer's client.
type subscriber struct {
	*Consumer
	delivered chan storage.Position
	evicted   chan struct{}
}

func (s *subscriber) Deliver(d dispatch.Delivery) bool {
	s.delivered <- d.Position
	return true
}

func (s *subscriber) Activated(bool)             {}
func (s *subscriber) EndOfTopic()                {}
func (s *subscriber) Evicted()                   { close(s.evicted) }
func (s *subscriber) Alive(context.Context) bool { return true }

// tryConsumer subscribes from the earliest message. The consumer has no permits.
func (f *fixture) tryConsumer(subscription string, mode dispatch.Mode, durable bool) (s *subscriber, err error) {
	s = &subscriber{delivered: make(chan storage.Position, 4096), evicted: make(chan struct{})}
	s.Consumer, err = f.Subscriptions().Subscribe(f.t.Context(), SubscribeOptions{
		ConsumerOptions: dispatch.ConsumerOptions{Mode: mode, Sink: s, Client: dispatch.Client{Since: time.Now()}},
		Subscription:    subscription, Durable: durable, Start: StartPosition{Position: Earliest},
	})
	return s, err
}

func (f *fixture) consumer(subscription string, mode dispatch.Mode, durable bool) *subscriber {
	return must(f.tryConsumer(subscription, mode, durable))
}

// next asks for one message.
func (s *subscriber) next(t *testing.T) storage.Position {
	t.Helper()
	s.Flow(1)
	return receive(t, s.delivered)
}
