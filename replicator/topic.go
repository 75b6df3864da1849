package replicator

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/geminga-mq/geminga/geo"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/storage"
)

// Topic copies one log's entries to its peers, and takes in theirs. It gives
// its exchange a lock, a clock, the links and the log's I/O.
type Topic struct {
	service *Service
	name    string
	log     *storage.Log

	hooks         Hooks
	subscriptions *Subscriptions
	tasks         *tasks.Group
	// originReady is closed once the log may number entries.
	originReady chan struct{}

	limit   atomic.Pointer[limit]
	holders atomic.Pointer[Holders]
	// suspended, unless nil or pointing to nil, is why no entries are sent.
	suspended atomic.Pointer[error]
	// ownList says that exchange.only is set, for those who do not take mu.
	ownList, sharedList, unlisted atomic.Bool

	// changing lets one SetPeers or Close run at a time.
	changing sync.Mutex
	// appending is held, before mu, from when copies are released until the log has them.
	appending sync.Mutex

	mu       sync.Mutex
	closed   bool
	exchange exchange
	senders  map[string]*sender
	inflows  map[string]*inflow
	// heldBack is this topic's part of the service's, and releasing says that a task is about to append some of it.
	heldBack  int
	releasing bool
	// due is when the service's timer is to wake the topic, or zero.
	due time.Time
}

// Hooks are what a topic asks of its owner. They are called from the moment that it is
// attached, since frames may be waiting for it. Only Others and Fetch may block, and each may be nil.
type Hooks struct {
	// Admit is asked before copies are taken. An error makes their sender wait, and shows in its stats.
	Admit func() error
	// AdmitAcks is asked before another region's acks take so many more bytes of memory. An error makes them wait.
	AdmitAcks func(bytes int64) error
	// Schemas is consulted on every offer with entries.
	Schemas Schemas
	// OnHeld is called, with no lock held, whenever Holders has changed.
	OnHeld func()
	// Others is asked after a start, if the topic has no peers.
	Others OtherRegions
	// Fetch returns what Held does in another region.
	Fetch func(ctx context.Context, region string, origin storage.Origin, first, last uint64) ([]storage.Entry, error)
}

// Schemas keeps a topic's schemas ahead of the entries that use them. Neither method may block.
type Schemas interface {
	// Outgoing may replace the Data of an offer's entries, and returns which schemas they need.
	Outgoing(entries []storage.Entry) (needs []byte)
	// Incoming returns an error until this region has those schemas.
	Incoming(from geo.Address, needs []byte) error
}

// SetPeers names the regions that get this log's entries. The log trims nothing until it is first called.
func (t *Topic) SetPeers(regions []string) {
	t.changing.Lock()
	defer t.changing.Unlock()
	t.subscriptions.setPeers(regions)
	var gone []*sender
	t.update(func(x *exchange, _ time.Time) {
		if !t.closed {
			t.log.SetPeers(regions)
			x.setPeers(regions)
			gone = t.matchSenders()
		}
	})
	for _, s := range gone {
		s.close()
	}
}

// matchSenders gives each peer's stream a sender, and returns those that are left over. t.mu is held.
func (t *Topic) matchSenders() (gone []*sender) {
	for region, s := range t.senders {
		if t.exchange.stream(region) != s.stream {
			gone = append(gone, s)
			delete(t.senders, region)
		}
	}
	for _, st := range t.exchange.streams {
		if st.peer && t.senders[st.region] == nil {
			t.senders[st.region] = &sender{topic: t, stream: st, window: t.service.window(st.region), tasks: tasks.NewGroup()}
		}
	}
	return gone
}

// SetOnly gives the replication list that this region has set for itself alone, or
// nil. Peers are told, and pass this region's entries on to no region outside it.
func (t *Topic) SetOnly(regions []string) {
	t.ownList.Store(regions != nil)
	t.update(func(x *exchange, now time.Time) { x.setOnly(now, regions) })
}

// ErrUnlisted refuses a sender that has yet to hear of a topic's replication list, as one that has
// just been rebuilt. It goes by the namespace's meanwhile, and would relay to everyone on that.
var ErrUnlisted = errors.New("it is not on the topic's replication list")

// SetSharedList gives the topic's replication list for all regions, or nil. If that leaves this
// one out, the topic takes entries and subscriptions only from a region that has a list of its own.
func (t *Topic) SetSharedList(regions []string) {
	t.sharedList.Store(regions != nil)
	t.unlisted.Store(regions != nil && !slices.Contains(regions, t.log.Origin().Region))
}

// SetRate limits what is sent to each peer in a second. Zero is no limit.
func (t *Topic) SetRate(messages, bytes float64) {
	if next := (limit{messages: messages, bytes: bytes}); *t.limit.Load() != next {
		t.limit.Store(&next)
	}
}

// Holders returns how far each peer holds this region's entries.
func (t *Topic) Holders() Holders { return *t.holders.Load() }

// Forfeit gives up copying the entries below an index, which a policy has dropped, except
// for this region's own that fewer than some number of peers hold. Those may have no
// receipt yet, and their resend would get one on the strength of a mark that a gap has raised.
func (t *Topic) Forfeit(below int64, holders int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if len(t.senders) > 0 {
		t.log.Forfeit(min(below, t.exchange.forfeitable(holders)))
	}
}

// Level reports whether a peer is known to hold all that this log holds for it,
// of every origin. If it is not, the peer is asked.
func (t *Topic) Level(region string) (level bool) {
	t.Notify()
	t.update(func(x *exchange, now time.Time) {
		if s := x.stream(region); s != nil && s.peer {
			level = len(s.lanes) == 0 || (s.known && !slices.ContainsFunc(s.lanes, (*lane).behind))
			if !level && !s.inquiring() {
				s.inquire(now)
			}
		}
	})
	return level
}

// Notify says that the log has grown. It does not block.
func (t *Topic) Notify() { t.update(func(*exchange, time.Time) {}) }

// update changes the exchange, and then does what follows from its new state.
func (t *Topic) update(change func(x *exchange, now time.Time)) {
	t.mu.Lock()
	x, now := &t.exchange, time.Now()
	change(x, now)
	var actions actions
	if wasReady := x.origin.ready; t.closed {
		x.streams = nil
	} else if actions = x.step(now, t.service.links.Up); x.origin.ready && !wasReady {
		close(t.originReady)
	}
	if actions.verdict != undecided {
		t.storeVerdict(actions.verdict)
	}
	if actions.lists != nil {
		t.storeLists(actions.lists)
	}
	if actions.release && !t.releasing {
		t.releasing = t.tasks.Go(t.releaseHeldBack)
	}
	if size := x.heldBackSize(); size != t.heldBack {
		t.service.heldBack.Add(int64(size - t.heldBack))
		t.heldBack = size
	}
	for _, st := range actions.asks {
		t.send(st, x.offer(st))
	}
	for _, s := range t.senders {
		s.follow(now)
	}
	// To be woken early does no harm, and spares the service's lock.
	if due := actions.due; due.IsZero() != t.due.IsZero() || due.Before(t.due) || (!due.IsZero() && !now.Before(t.due)) {
		t.due = due
		t.service.wakeAt(t, due)
	}
	holders := x.holders().reaching(t.service.links.Up)
	moved, closed := !holders.equal(t.Holders()), t.closed
	if moved {
		t.holders.Store(new(holders))
	}
	t.mu.Unlock()

	for _, gap := range actions.gaps {
		t.passOver(gap)
	}
	if moved && !closed && t.hooks.OnHeld != nil {
		t.hooks.OnHeld()
	}
}

// passOver appends a gap. If that fails, the exchange asks for it again.
func (t *Topic) passOver(gap storage.Entry) {
	t.log.NewAppender().Append(gap, func(_ storage.Position, err error) {
		if err == nil {
			t.service.logger.Warn("passed over entries that no region within reach has",
				"topic", t.name, "origin", gap.Origin.Region, "first", gap.GapStart, "last", gap.Sequence)
		}
	})
}

// Close stops sending and receiving. The log keeps what its peers still need.
func (t *Topic) Close() {
	t.changing.Lock()
	defer t.changing.Unlock()
	t.service.detach(t)
	t.subscriptions.close()
	var gone []*sender
	t.update(func(x *exchange, _ time.Time) {
		t.closed, x.streams = true, nil
		gone = t.matchSenders()
	})
	t.tasks.Stop()
	for _, s := range gone {
		s.close()
	}
}
