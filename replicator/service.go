// Package replicator copies topics' entries between regions, each once and in causal order.
//
// Every entry that a producer writes takes the next number of its origin, and a
// log takes a copy only if its number is the next that it lacks. That makes a
// resend harmless, so the link may lose anything and either end may die at any
// moment: the sender asks for the receiver's mark and goes on from there. It also
// makes it harmless for any region that holds an entry to pass it on.
//
// The decisions are in exchange, stream, lane and holdback, which do no I/O, so that a
// simulation runs them as they are. Topic, sender and Service carry them out.
package replicator

import (
	"context"
	"log/slog"
	"maps"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/geminga-mq/geminga/geo"
	"github.com/geminga-mq/geminga/internal/memory"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/storage"
)

const (
	watchInterval     = 50 * time.Millisecond
	complaintInterval = 10 * time.Second
)

// carrier takes datagrams between regions, as geo.Links does.
type carrier interface {
	Self() geo.Address
	Send(to geo.Address, service string, parts ...[]byte) bool
	Handle(service string, handler func(from geo.Address, payload []byte)) (stop func())
	HandleBorrowed(service string, handler func(from geo.Address, payload []byte)) (stop func())
	Up(region string) bool
	Version(region string) int
	OnUp(up func(region string)) (stop func())
}

// Topics is the broker, as the replicator needs it.
type Topics interface {
	// Replica loads or creates a topic that this node owns, or else names the
	// node that does. An error says why this region does not take the topic.
	// The generation is that of the sender's log, and ownList says that the
	// sender goes by a replication list for itself alone.
	Replica(ctx context.Context, topic, generation string, ownList bool) (t *Topic, owner string, err error)
}

// Service replicates the topics of one node.
type Service struct {
	links  carrier
	logger *slog.Logger
	topics Topics
	tasks  *tasks.Group
	stops  []func()

	regionVersion func() int
	started       time.Time

	// receiving counts the bytes of the copies and acks that are in memory and not yet on disk.
	receiving    atomic.Int64
	maxReceiving int64
	// heldBack counts the bytes of the copies that wait for others, which may take half as much again.
	heldBack      atomic.Int64
	lastComplaint atomic.Int64
	retired       atomic.Pointer[func(region string) bool]

	mu      sync.Mutex
	loaded  map[string]*Topic
	windows map[string]*semaphore.Weighted // by peer
	finding map[finding]*parcel            // the latest that each is for
	// watched holds the topics that have something due, and when. The others cost nothing.
	watched map[*Topic]time.Time
	// watching gets a token when watched stops being empty.
	watching chan struct{}
}

// New returns a service that can send over a [*geo.Links]. Serve lets it receive.
func New(links carrier, regionVersion func() int, logger *slog.Logger) *Service {
	s := &Service{
		links: links, logger: logger, tasks: tasks.NewGroup(), regionVersion: regionVersion, started: time.Now(),
		loaded: map[string]*Topic{}, windows: map[string]*semaphore.Weighted{},
		finding: map[finding]*parcel{}, watched: map[*Topic]time.Time{}, watching: make(chan struct{}, 1),
	}
	s.SetBudget(memory.Default)
	s.stops = []func(){links.Handle(reportService, s.receiveReport), links.Handle(receiptService, s.receiveReceipt), links.OnUp(s.linkCameUp)}
	s.tasks.Go(s.watch)
	return s
}

// SetBudget sizes the service's buffers as shares of a node's memory. It comes before Attach and Serve.
func (s *Service) SetBudget(budget memory.Budget) { s.maxReceiving = budget.Copying() }

// Serve starts taking entries from other regions. It is called once.
func (s *Service) Serve(topics Topics) {
	s.topics = topics
	s.stops = append(s.stops, s.links.HandleBorrowed(offerService, s.receiveOffer), s.links.Handle(updateService, s.receiveUpdate))
}

// SetRetired has the service refuse the regions for which retired, which must not block, holds.
func (s *Service) SetRetired(retired func(region string) bool) { s.retired.Store(&retired) }

// Close stops the service. Each topic is closed by whoever attached it.
func (s *Service) Close() {
	for _, stop := range s.stops {
		stop()
	}
	s.tasks.Stop()
}

// Attach starts replication for a topic, by its full name.
func (s *Service) Attach(topic string, log *storage.Log, hooks Hooks) *Topic {
	t := &Topic{
		service: s, name: topic, log: log, hooks: hooks, tasks: tasks.NewGroup(), originReady: make(chan struct{}),
		senders: map[string]*sender{}, inflows: map[string]*inflow{},
	}
	t.exchange = exchange{log: log, random: rand.Uint64, onArrival: func(region string, f flight) {
		t.senders[region].gauge.arrived(f)
	}}
	t.subscriptions = newSubscriptions(t)
	t.exchange.origin = originCheck{linksDue: s.started.Add(linkWait), keepsOrder: t.keepsOrder, acked: t.subscriptions.highestAcked}
	t.exchange.readOrigin(time.Now())
	t.exchange.shut = func(region string) bool { return !t.subscriptions.introduced(region) }
	t.holders.Store(&Holders{})
	t.limit.Store(&limit{})
	s.mu.Lock()
	defer s.mu.Unlock()
	s.loaded[topic] = t
	return t
}

func (s *Service) detach(t *Topic) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.loaded[t.name] == t {
		delete(s.loaded, t.name)
	}
}

func (s *Service) attached(topic string) *Topic {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.loaded[topic]
}

func (s *Service) window(peer string) *semaphore.Weighted {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.windows[peer] == nil {
		s.windows[peer] = semaphore.NewWeighted(peerWindow)
	}
	return s.windows[peer]
}

func (s *Service) wakeAt(t *Topic, due time.Time) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if due.IsZero() {
		delete(s.watched, t)
	} else if s.watched[t] = due; len(s.watched) == 1 {
		select {
		case s.watching <- struct{}{}:
		default:
		}
	}
}

// watch wakes the topics that are due. While none has anything ahead, it sleeps.
func (s *Service) watch(ctx context.Context) {
	for tasks.Sleep(ctx, watchInterval) {
		due, watched := s.dueTopics(time.Now())
		for _, t := range due {
			t.Notify()
		}
		if watched == 0 {
			select {
			case <-s.watching:
			case <-ctx.Done():
			}
		}
	}
}

func (s *Service) dueTopics(now time.Time) (topics []*Topic, watched int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for t, due := range s.watched {
		if !now.Before(due) {
			topics = append(topics, t)
		}
	}
	return topics, len(s.watched)
}

func (s *Service) linkCameUp(region string) {
	s.mu.Lock()
	topics := slices.Collect(maps.Values(s.loaded))
	s.mu.Unlock()
	for _, t := range topics {
		t.subscriptions.resync(region)
		t.update(func(x *exchange, now time.Time) { x.linkUp(now, region) })
	}
}

func (s *Service) receiveReport(from geo.Address, payload []byte) {
	r, err := decodeReport(payload)
	if err != nil {
		s.complain(from, err)
		return
	}
	t := s.attached(r.topic)
	if t == nil {
		return
	}
	// A region can lose one topic, and with it the subscriptions, while its link stays up.
	if known := t.log.Peer(from.Region).Life; r.life != known && r.life != 0 && known != 0 {
		t.subscriptions.resync(from.Region)
	}
	t.update(func(x *exchange, now time.Time) { x.heard(now, from.Region, from.Node, r) })
}

// complain logs a frame that was refused, but not each of a flood of them.
func (s *Service) complain(from geo.Address, err error) {
	if now := time.Now(); now.Sub(time.Unix(s.lastComplaint.Load(), 0)) > complaintInterval {
		s.lastComplaint.Store(now.Unix())
		s.logger.Error("refusing a frame from another region", "from", from.Region, "error", err)
	}
}
