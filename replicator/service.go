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
	"golang.org/x/time/rate"

	"github.com/geminga-mq/geminga/geo"
	"github.com/geminga-mq/geminga/internal/memory"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/storage"
)

const (
	timerInterval = 50 * time.Millisecond
	// pollsPerSecond is how often a node means to ask a peer about other origins, over all its topics.
	pollsPerSecond   = 250
	errorLogInterval = 10 * time.Second
)

// transport takes datagrams between regions, as geo.Links does.
type transport interface {
	Self() geo.Address
	Send(to geo.Address, service string, parts ...[]byte) bool
	SendOn(flow *geo.Flow, to geo.Address, service string, parts ...[]byte) bool
	Handle(service string, handler func(from geo.Address, payload []byte)) (stop func())
	HandleBorrowed(service string, handler func(from geo.Address, payload []byte)) (stop func())
	Up(region string) bool
	Version(region string) int
	OnUp(up func(region string)) (stop func())
}

// Topics is the broker, as the replicator needs it.
type Topics interface {
	// Replica loads or creates a topic that this node owns, or else names the node that does. An error says why this
	// region does not take the topic. The generation is that of the sender's log, and hasLocalList says that the
	// sender's region has a local replication list for the topic.
	Replica(ctx context.Context, topic, generation string, hasLocalList bool) (t *Topic, owner string, err error)
}

// Service replicates the topics of one node.
type Service struct {
	links  transport
	logger *slog.Logger
	topics Topics
	tasks  *tasks.Group

	regionVersion func() int
	started       time.Time

	// receivingBytes counts the bytes of the copies and acks that are in memory and not yet on disk.
	receivingBytes atomic.Int64
	maxReceiving   int64
	// heldBackBytes counts the bytes of held-back entries, which may take half of maxReceiving besides.
	heldBackBytes atomic.Int64
	// activeTopics is how many had a timer when those were last looked at.
	activeTopics atomic.Int64
	errorLog     rate.Sometimes
	retired      atomic.Pointer[func(region string) bool]

	mu             sync.Mutex
	loaded         map[string]*Topic
	peers          map[string]*peerQueue
	pendingLookups map[topicKey]*inboundFrame // the latest frame for each
	// timers holds the topics that have something due, and when. The others cost nothing.
	timers map[*Topic]time.Time
	// timerAdded gets a token when timers stops being empty.
	timerAdded chan struct{}
}

// New returns a service that can send over a [*geo.Links]. Serve lets it receive.
func New(links transport, regionVersion func() int, logger *slog.Logger) *Service {
	s := &Service{
		links: links, logger: logger, tasks: tasks.NewGroup(), regionVersion: regionVersion, started: time.Now(),
		loaded: map[string]*Topic{}, peers: map[string]*peerQueue{},
		pendingLookups: map[topicKey]*inboundFrame{}, timers: map[*Topic]time.Time{}, timerAdded: make(chan struct{}, 1),
	}
	s.SetBudget(memory.Default)
	s.errorLog.Interval = errorLogInterval
	s.tasks.OnStop(
		links.HandleBorrowed(appendResponseService, s.receiveAppendResponse),
		links.Handle(ackResponseService, s.receiveAckResponse),
		links.OnUp(s.linkCameUp),
	)
	s.tasks.Go(s.runTimers)
	return s
}

// SetBudget sizes the service's buffers as shares of a node's memory. It comes before Attach and Serve.
func (s *Service) SetBudget(budget memory.Budget) { s.maxReceiving = budget.Replicating() }

// Serve starts taking entries from other regions. It is called once.
func (s *Service) Serve(topics Topics) {
	s.topics = topics
	s.tasks.OnStop(
		s.links.HandleBorrowed(appendRequestService, s.receiveAppendRequest),
		s.links.Handle(ackUpdateService, s.receiveAckUpdate),
	)
}

// SetRetired has the service refuse frames from the regions for which retired is true. It must not block.
func (s *Service) SetRetired(retired func(region string) bool) { s.retired.Store(&retired) }

// Close stops the service. Each topic is closed by whoever attached it.
func (s *Service) Close() { s.tasks.Stop() }

// Attach starts replication for a topic, by its full name.
func (s *Service) Attach(topic string, log *storage.Log, hooks Hooks) *Topic {
	t := &Topic{
		service: s, name: topic, log: log, hooks: hooks, tasks: tasks.NewGroup(), originReady: make(chan struct{}),
		senders: map[string]*sender{}, inbound: map[string]*inboundCounters{},
	}
	parts := logParts{&log.Origins, &log.Sequences, &log.Replication, &log.Trimmer}
	t.protocol = protocol{log: parts, random: rand.Uint64, onAcked: func(region string, f inflightRequest) {
		t.senders[region].lag.onAcked(f)
	}}
	t.subscriptions = newSubscriptions(t)
	t.protocol.origin = originCheck{linksDue: s.started.Add(linkWait), keepsOrder: t.keepsOrder, acked: t.subscriptions.highestAcked}
	t.protocol.readOrigin(time.Now())
	t.protocol.paused = func(region string) bool { return !t.subscriptions.confirmedBy(region) }
	t.peerMarks.Store(&PeerMarks{})
	t.rateLimit.Store(&rateLimit{})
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

func (s *Service) peerQueue(region string) *peerQueue {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.peers[region] == nil {
		s.peers[region] = &peerQueue{window: semaphore.NewWeighted(peerWindow), wake: make(chan struct{}, 1)}
		s.tasks.Go(s.peers[region].run)
	}
	return s.peers[region]
}

func (s *Service) pollInterval() time.Duration {
	return min(time.Duration(s.activeTopics.Load())*time.Second/pollsPerSecond, maxPollInterval)
}

func (s *Service) wakeAt(t *Topic, due time.Time) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if due.IsZero() {
		delete(s.timers, t)
		return
	}
	s.timers[t] = due
	if len(s.timers) == 1 {
		tasks.Signal(s.timerAdded)
	}
}

// runTimers wakes the topics that are due. While none has anything ahead, it sleeps.
func (s *Service) runTimers(ctx context.Context) {
	for tasks.Sleep(ctx, timerInterval) {
		due, pending := s.dueTopics(time.Now())
		s.activeTopics.Store(int64(pending))
		for _, t := range due {
			t.Notify()
		}
		if pending == 0 {
			tasks.Await(ctx, s.timerAdded)
		}
	}
}

func (s *Service) dueTopics(now time.Time) (topics []*Topic, pending int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for t, due := range s.timers {
		if !now.Before(due) {
			topics = append(topics, t)
		}
	}
	return topics, len(s.timers)
}

func (s *Service) linkCameUp(region string) {
	s.mu.Lock()
	topics := slices.Collect(maps.Values(s.loaded))
	s.mu.Unlock()
	for _, t := range topics {
		t.subscriptions.resync(region)
		t.update(func(pr *protocol, now time.Time) { pr.linkUp(now, region) })
	}
}

func (s *Service) receiveAppendResponse(from geo.Address, payload []byte) {
	resp, err := decodeAppendResponse(payload)
	if err != nil {
		s.logBadFrame(from, err)
		return
	}
	t := s.attached(resp.topic)
	if t == nil {
		return
	}
	// A region can lose one topic, and with it the subscriptions, while its link stays up.
	if known := t.log.Replication.Peer(from.Region).Incarnation; resp.incarnation != known && resp.incarnation != 0 && known != 0 {
		t.subscriptions.resync(from.Region)
	}
	t.update(func(pr *protocol, now time.Time) { pr.handleResponse(now, from.Region, from.Node, resp) })
}

// logBadFrame logs a frame that was refused, but not each of a flood of them.
func (s *Service) logBadFrame(from geo.Address, err error) {
	s.errorLog.Do(func() { s.logger.Error("refusing a frame from another region", "from", from.Region, "error", err) })
}
