package replicator

import (
	"cmp"
	"context"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/geminga-mq/geminga/geo"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/internal/version"
	"github.com/geminga-mq/geminga/storage"
)

const (
	maxRequestBytes   = 1 << 20
	maxRequestEntries = 4096
	// maxRequestData leaves room in a request for its entries' headers.
	maxRequestData = maxRequestBytes - maxRequestEntries*entryHeaderSize
	// peerWindow bounds what all topics have on their way to one peer. They take turns at it.
	peerWindow = 32 << 20
	// A stream that has no more than quietBytes to send and in flight needs no turn at the peer's window.
	quietBytes = 64 << 10
	// A quiet stream lets its entries gather while it has lateRequests unanswered, the first for lateAfter beyond the usual.
	lateRequests, lateAfter = 2, 100 * time.Millisecond
)

// peerQueue has the senders of all topics that have something for one peer. One goroutine serves them in turn, and
// leaves whatever has to wait to a goroutine of the sender's.
type peerQueue struct {
	window *semaphore.Weighted
	wake   chan struct{}

	mu    sync.Mutex
	ready []*sender
}

func (q *peerQueue) add(s *sender) {
	q.mu.Lock()
	q.ready = append(q.ready, s)
	q.mu.Unlock()
	tasks.Signal(q.wake)
}

func (q *peerQueue) run(ctx context.Context) {
	for batch := []*sender(nil); tasks.Await(ctx, q.wake); clear(batch) {
		q.mu.Lock()
		batch, q.ready = q.ready, batch[:0]
		q.mu.Unlock()
		for _, s := range batch {
			s.sendNext()
		}
	}
}

// sender does the I/O of a stream to a peer. It reads only as much as the link will soon take, so a backlog waits in
// the log and not in a queue. The topic's lock guards it.
type sender struct {
	topic  *Topic
	stream *peerStream
	peer   *peerQueue
	flow   geo.Flow
	tasks  *tasks.Group

	// windowBytes is this stream's part of the peer's window.
	windowBytes int
	// sending is true from when it joins the peer's queue until its request has been sent. encoding says that the
	// request has its serial, so that no other may be sent first.
	sending, encoding bool
	pause             ratePause
	lag               lagTracker
	// quickest is the shortest time from an entry's writing to the peer's ack of it, or zero.
	quickest time.Duration
	// confirmingSince is when either side began to wait for a subscription to be confirmed, or zero.
	confirmingSince time.Time
}

func newSender(t *Topic, st *peerStream) *sender {
	name, _ := names.ParseTopic(t.name) // whoever attached the topic has checked it
	s := &sender{topic: t, stream: st, peer: t.service.peerQueue(st.region), tasks: tasks.NewGroup()}
	s.flow.Tenant, s.flow.OnRoom = name.Namespace.Tenant, t.Notify
	s.flow.OnLoss = func() { t.update(func(_ *protocol, now time.Time) { st.interrupt(now) }) }
	return s
}

// reconcile starts what the stream's state calls for.
func (s *sender) reconcile(now time.Time) {
	s.releaseWindow(s.stream.inflightBytes())
	if !s.sending {
		ost := s.stream.nextOriginStream()
		s.sending = ost != nil && !s.gathers(now, ost) && s.flow.Room() > 0 && !s.topic.protocol.isPaused(s.stream.region)
		if s.sending {
			s.peer.add(s)
		}
	}
	s.updateLag(now)
	s.awaitingSubscriptionConfirm(now)
}

// gathers reports whether a few entries are to wait for a response. A request costs a peer about the same whatever it
// carries, so one that is behind on many topics catches up only if they send fewer. The stream is awaiting a response
// meanwhile, and so goes on or starts again as it would with a full window.
func (s *sender) gathers(now time.Time, ost *originStream) bool {
	return len(ost.inflight) >= lateRequests && s.quickest > 0 && ost.inflight[0].age(now) > s.quickest+lateAfter &&
		int64(s.stream.inflightBytes())+s.topic.log.BytesFrom(ost.sent.index) <= quietBytes
}

func (s *sender) onAcked(f inflightRequest) {
	age := max(f.age(time.Now()), time.Millisecond)
	s.quickest = min(cmp.Or(s.quickest, age), age)
	s.lag.onAcked(f)
}

// releaseWindow gives back to the peer's window what is no longer in flight.
func (s *sender) releaseWindow(inflight int) {
	if surplus := s.windowBytes - inflight; surplus > 0 {
		s.windowBytes -= surplus
		s.peer.window.Release(int64(surplus))
	}
}

// sendNext sends a request at once if its entries are in memory and may go. It does not block.
func (s *sender) sendNext() {
	t := s.topic
	t.mu.Lock()
	next, due := t.protocol.nextRead(s.stream)
	quiet, room := quietBytes-s.stream.inflightBytes(), s.flow.Room()
	s.sending = due && room > 0 && t.senders[s.stream.region] == s
	due = s.sending
	t.mu.Unlock()
	if !due {
		return
	}

	limit := t.rateLimit.Load()
	maxEntries, maxBytes := limit.readSize(room)
	if limit.isNone() && t.suspension() == nil {
		entries := t.log.ReadCached(next.from, maxEntries, maxBytes)
		switch size := sizeOf(entries); {
		case size == 0:
		case s.peer.window.TryAcquire(int64(size)):
			s.send(next, entries, size, nil)
			return
		case size <= min(quiet, maxBytes/2): // so that is all there is
			s.send(next, entries, 0, nil)
			return
		}
	}
	s.tasks.Go(func(ctx context.Context) {
		tasks.AwaitAtMost(ctx, s.pause.replaced, time.Until(s.pause.until))
		// It waits for the peer's window before it reads, so that waiting senders hold no entries.
		reserved, err := s.reserve(ctx, 0, maxBytes, t.log.BytesFrom(next.from) <= int64(quiet))
		var entries []storage.Entry
		if err == nil {
			entries, err = t.readEntries(ctx, next, maxEntries, maxBytes)
		}
		if size := sizeOf(entries); err == nil && size > 2*maxBytes {
			reserved, err = s.reserve(ctx, reserved, size, size <= quiet)
		}
		s.send(next, entries, reserved, err)
	})
}

// reserve trades one part of the peer's window for another, and returns how much is then held.
func (s *sender) reserve(ctx context.Context, held, wanted int, isQuiet bool) (int, error) {
	if isQuiet {
		return held, nil
	}
	s.peer.window.Release(int64(held))
	wanted = min(wanted, peerWindow)
	if err := s.peer.window.Acquire(ctx, int64(wanted)); err != nil {
		return 0, err
	}
	return wanted, nil
}

// send sends what a read has brought. It encodes the request without the topic's lock.
func (s *sender) send(next readRequest, read []storage.Entry, reserved int, readErr error) {
	t := s.topic
	for i := range read {
		read[i].ForPeers()
	}
	read = withholdReused(read, t.log.Origins.OriginState().Reused)
	var req *appendRequest
	t.mu.Lock()
	if t.senders[s.stream.region] != s {
		t.mu.Unlock()
		s.peer.window.Release(int64(reserved))
		return
	}
	s.windowBytes += reserved
	if readErr == nil {
		req = t.protocol.requestFromRead(time.Now(), s.stream, next, read)
	}
	node := s.stream.node
	s.encoding = req != nil
	t.mu.Unlock()

	refused := false
	if req != nil {
		s.pause = t.rateLimit.Load().pauseAfter(req.entries)
		refused = !t.send(&s.flow, geo.Address{Region: s.stream.region, Node: node}, req)
	}
	if req != nil && len(req.entries) > 0 && !refused && s.continueAfterRequest() {
		return
	}
	t.update(func(_ *protocol, now time.Time) {
		s.sending, s.encoding = false, false
		if readErr != nil {
			s.stream.retryLater(now, "this region cannot read the entries: "+readErr.Error())
		} else if refused {
			s.stream.retryLater(now, "")
		}
	})
}

// continueAfterRequest spares the protocol a step after the usual request, which changes only what this sender does next
// and when a response is overdue. It reports false if more has happened meanwhile.
func (s *sender) continueAfterRequest() bool {
	t := s.topic
	t.mu.Lock()
	defer t.mu.Unlock()
	if st := s.stream; t.senders[st.region] != s || st.stateChanged || !st.awaitingResponse {
		return false
	}
	s.sending, s.encoding = false, false
	now := time.Now()
	s.reconcile(now)
	if due := s.stream.probeAt; t.due.IsZero() || due.Before(t.due) {
		t.wakeBy(now, due)
	}
	return true
}

// probe sends a request with no entries. t.mu is held.
func (t *Topic) probe(st *peerStream) {
	var flow *geo.Flow
	if s := t.senders[st.region]; s != nil && s.encoding {
		st.stateChanged = true // the step after that request sends it
		return
	} else if s != nil {
		flow = &s.flow
	}
	t.send(flow, geo.Address{Region: st.region, Node: st.node}, t.protocol.nextRequest(st))
}

// send completes a request and queues it.
func (t *Topic) send(flow *geo.Flow, to geo.Address, req *appendRequest) bool {
	links := t.service.links
	linkVersion := links.Version(to.Region)
	if linkVersion == 0 {
		return false // the link is down, and may come up with either version
	}
	req.isV2 = linkVersion >= version.V2
	req.topic, req.from, req.generation = t.name, links.Self(), t.log.Generation()
	req.hasGlobalList = t.hasGlobalList.Load()
	if t.hooks.Schemas != nil && len(req.entries) > 0 {
		req.schemas = t.hooks.Schemas.Outgoing(req.entries)
	}
	return links.SendOn(flow, to, appendRequestService, req.encode()...)
}

// Under a limit, a second's allowance goes out in this many requests.
const requestsPerSecond = 10

// rateLimit is in messages and bytes a second. Zero is no limit.
type rateLimit struct {
	messages, bytes float64
	replaced        chan struct{} // closed once another limit applies
}

func (l *rateLimit) isNone() bool { return l.messages <= 0 && l.bytes <= 0 }

// readSize returns how much to read for one request, for which the link has some room.
func (l *rateLimit) readSize(room int) (entries, bytes int) {
	entries, bytes = min(maxRequestEntries, room/entryHeaderSize), min(maxRequestData, room)
	if l.messages > 0 {
		entries = int(min(float64(entries), l.messages/requestsPerSecond))
	}
	if l.bytes > 0 {
		bytes = int(min(float64(bytes), l.bytes/requestsPerSecond))
	}
	return max(entries, 1), max(bytes, 1)
}

// ratePause is the time that a request takes at the limit. It follows the request, so an entry of any size gets through.
//
// A rate.Limiter would serve users worse. It refuses an entry larger than its burst, which would stop replication for
// good, and a burst that fits any entry would let megabytes pass a low limit after each idle spell.
type ratePause struct {
	until    time.Time
	replaced <-chan struct{}
}

func (l *rateLimit) pauseAfter(entries []storage.Entry) ratePause {
	if l.isNone() {
		return ratePause{}
	}
	var messages, bytes, seconds float64
	for i := range entries {
		messages, bytes = messages+float64(entries[i].Count), bytes+float64(len(entries[i].Data))
	}
	if l.messages > 0 {
		seconds = messages / l.messages
	}
	if l.bytes > 0 {
		seconds = max(seconds, bytes/l.bytes)
	}
	return ratePause{time.Now().Add(time.Duration(min(seconds, 1e9) * float64(time.Second))), l.replaced}
}
