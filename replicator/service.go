package replicator

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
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
	// timerInterval is the least time for which a topic sets its timer.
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

type Service struct {
	links  transport
	logger *slog.Logger
	topics Topics
	tasks  *tasks.Group

	regionVersion func() int
	retired       func(region string) bool
	started       time.Time

	// receivingBytes counts the bytes of the copies and acks that are in memory and not yet on disk.
	receivingBytes atomic.Int64
	maxReceiving   int64
	// heldBackBytes counts the bytes of held-back entries, which may take half of maxReceiving besides.
	heldBackBytes atomic.Int64
	// activeTopics is how many have something due.
	activeTopics atomic.Int64
	errorLog     rate.Sometimes

	loaded sync.Map // of *Topic, by name

	mu             sync.Mutex
	peers          map[string]*peerQueue
	pendingLookups map[topicKey]*inboundFrame // the latest frame for each
}

// New returns a service that can send over a [*geo.Links]. Serve lets it receive, except from the regions for which
// retired, which must not block, is true. Its buffers are shares of the node's budget.
func New(links transport, regionVersion func() int, retired func(region string) bool, budget memory.Budget, logger *slog.Logger) *Service {
	s := &Service{
		links: links, logger: logger, tasks: tasks.NewGroup(), regionVersion: regionVersion, retired: retired, started: time.Now(),
		maxReceiving: budget.Replicating(), peers: map[string]*peerQueue{}, pendingLookups: map[topicKey]*inboundFrame{},
	}
	s.errorLog.Interval = errorLogInterval
	s.tasks.OnStop(
		links.HandleBorrowed(appendResponseService, s.receiveAppendResponse),
		links.Handle(ackResponseService, s.receiveAckResponse),
		links.OnUp(s.linkCameUp),
	)
	return s
}

// Serve starts taking entries from other regions. It is called once.
func (s *Service) Serve(topics Topics) {
	s.topics = topics
	s.tasks.OnStop(
		s.links.HandleBorrowed(appendRequestService, s.receiveAppendRequest),
		s.links.Handle(ackUpdateService, s.receiveAckUpdate),
	)
}

// Close stops the service. Each topic is closed by whoever attached it.
func (s *Service) Close() { s.tasks.Stop() }

// Attach starts replication for a topic, by its full name.
func (s *Service) Attach(topic string, log *storage.Log, hooks Hooks) *Topic {
	t := &Topic{
		service: s, name: topic, log: log, hooks: hooks, originReady: make(chan struct{}),
		senders: map[string]*sender{}, inbound: map[string]*inboundCounters{},
	}
	parts := logParts{&log.Origins, &log.Sequences, &log.Replication, &log.Trimmer}
	t.protocol = protocol{log: parts, random: rand.Uint64, onAcked: func(region string, f inflightRequest) {
		t.senders[region].onAcked(f)
	}}
	t.subscriptions = newSubscriptions(t)
	t.protocol.origin = originCheck{linksDue: s.started.Add(linkWait), keepsOrder: t.keepsOrder, acked: t.subscriptions.highestAcked}
	t.protocol.readOrigin(time.Now())
	t.protocol.paused = t.subscriptions.isPaused
	t.rateLimit.Store(&rateLimit{})
	t.Suspend(nil)
	s.loaded.Store(topic, t)
	return t
}

// attached returns nil for a topic that is not loaded.
func (s *Service) attached(topic string) *Topic {
	loaded, _ := s.loaded.Load(topic)
	t, _ := loaded.(*Topic)
	return t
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

func (s *Service) linkCameUp(region string) {
	for _, loaded := range s.loaded.Range {
		t := loaded.(*Topic)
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

const (
	// maxPendingLookups bounds the frames that wait for their topic to be looked up or loaded.
	maxPendingLookups = 256
	lookupTimeout     = 15 * time.Second
)

// topicKey identifies a frame that waits for its topic. A later frame with the same key replaces it.
type topicKey struct{ topic, region, subscription string }

type inboundFrame struct {
	topicKey
	generation string
	// forwarded says that it has come through another node of this region.
	forwarded    bool
	hasLocalList bool

	// dropEntries, unless nil, is called if the frame has to wait. In the end at most one of the three below is called.
	dropEntries func()
	handle      func(*Topic)
	refuse      func(why error)
	forward     func(to geo.Address)
}

// route gets a frame to the topic's owner, which loads the topic. It does not block.
func (s *Service) route(frame *inboundFrame) {
	if s.retired(frame.region) {
		frame.refuse(fmt.Errorf("region %s has been retired", frame.region))
		return
	}
	// For another generation, the lookup says why: the topic may be kept here after a delete.
	if t := s.attached(frame.topic); t != nil && t.log.Generation() == frame.generation {
		frame.handle(t)
		return
	}
	if frame.dropEntries != nil {
		frame.dropEntries()
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	_, started := s.pendingLookups[frame.topicKey]
	if !started && len(s.pendingLookups) == maxPendingLookups {
		return // the sender will ask again
	}
	s.pendingLookups[frame.topicKey] = frame
	if !started {
		s.tasks.Go(func(ctx context.Context) { s.lookUpTopic(ctx, frame.topicKey, frame.generation, frame.hasLocalList) })
	}
}

func (s *Service) lookUpTopic(ctx context.Context, key topicKey, generation string, hasLocalList bool) {
	ctx, cancel := context.WithTimeout(ctx, lookupTimeout)
	defer cancel()
	t, owner, err := s.topics.Replica(ctx, key.topic, generation, hasLocalList)
	s.mu.Lock()
	latest := s.pendingLookups[key]
	delete(s.pendingLookups, key)
	s.mu.Unlock()
	switch {
	case err != nil:
		latest.refuse(err)
	case t != nil:
		latest.handle(t)
	case latest.forwarded:
		latest.refuse(errors.New("the topic is moving to another node"))
	default:
		latest.forward(geo.Address{Region: s.links.Self().Region, Node: owner})
	}
}
