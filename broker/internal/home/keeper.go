// Package home runs the protocol of package lease on a broker.
//
// The [Keeper] feeds a lease.Machine the catalog, the messages of other brokers and the clock, and writes its decisions
// to the catalog. It holds a [Lease] for each namespace that this broker may serve. A Lease that has ended never
// resumes: the next one is a new value.
//
// While no namespace has the policy autoFailover, the Keeper sends no heartbeat and polls nothing.
package home

import (
	"context"
	"log/slog"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/lease"
	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/geo"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/policy"
)

const (
	inboxMessages = 1024
	// readPause keeps a stream of changes to the catalog from being read one by one.
	readPause = 10 * time.Millisecond
)

type Options struct {
	Node    *cluster.Node
	Catalog *policy.Catalog
	Links   *geo.Links
	Logger  *slog.Logger
}

type Keeper struct {
	Options
	tasks   *tasks.Group
	startup startupCheck
	inbox   chan inboundMessage
	// Each holds a token when there is work for one goroutine.
	catalogChanged, viewRead, leasesChanged, decided chan struct{}

	mu      sync.Mutex
	machine *lease.Machine
	leases  leaseTable
	idle    bool // no namespace has the policy
}

type inboundMessage struct {
	from    geo.Address
	payload []byte
}

// Start has the broker vote, and ask for votes, until Close.
func Start(o Options) *Keeper {
	token := func() chan struct{} { return make(chan struct{}, 1) }
	k := &Keeper{
		Options: o, tasks: tasks.NewGroup(), inbox: make(chan inboundMessage, inboxMessages),
		catalogChanged: token(), viewRead: token(), leasesChanged: token(), decided: token(),
		machine: lease.New(lease.Address(o.Links.Self()), rand.Uint64(), clock()), idle: true,
		startup: startupCheck{Options: o, started: time.Now(), asked: make(chan struct{})},
		leases:  leaseTable{latest: map[string]*Lease{}, changed: map[string]bool{}},
	}
	k.tasks.OnStop(
		o.Catalog.Watch(func(policy.Change) { tasks.Signal(k.catalogChanged) }),
		o.Links.Handle(geo.LeaseService, k.accept),
		geo.HandleRPC(o.Links, policiesSubject, k.startup.answer),
	)
	k.tasks.Go(k.startup.ask)
	k.tasks.Go(k.run)
	k.tasks.Go(k.readCatalog)
	k.tasks.OnSignal(k.decided, k.writeDecisions)
	return k
}

// Watch has f told, from one goroutine, of the namespaces whose leases have begun or ended since the start. It is
// called once.
func (k *Keeper) Watch(f func(namespaces map[string]bool)) {
	k.tasks.OnSignal(k.leasesChanged, func(context.Context) {
		k.mu.Lock()
		changed := k.leases.changed
		k.leases.changed = map[string]bool{}
		k.mu.Unlock()
		f(changed)
	})
}

// Close stops asking for votes. The leases run out by themselves.
func (k *Keeper) Close() { k.tasks.Stop() }

func (k *Keeper) accept(from geo.Address, payload []byte) {
	select {
	case k.inbox <- inboundMessage{from, payload}:
	default: // the next round makes up for it
	}
}

// nextInterval never fires on a broker that has no namespace to look after.
func nextInterval(idle bool) <-chan time.Time {
	if idle {
		return nil
	}
	return time.After(lease.Interval)
}

// run does nothing that can block, so that a slow store or a busy topic holds up no vote.
func (k *Keeper) run(ctx context.Context) {
	for idle := true; ; {
		var messages []inboundMessage
		select {
		case <-ctx.Done():
			return
		case <-nextInterval(idle):
		case <-k.viewRead:
		case first := <-k.inbox:
			for messages = append(messages, first); len(k.inbox) > 0 && len(messages) < inboxMessages; {
				messages = append(messages, <-k.inbox)
			}
		}
		var out []lease.Envelope
		out, idle = k.step(messages)
		for _, e := range out {
			k.Links.Send(geo.Address(e.To), geo.LeaseService, e.Encode())
		}
	}
}

func (k *Keeper) step(messages []inboundMessage) (out []lease.Envelope, idle bool) {
	live := k.Node.LiveBrokerNames()
	k.mu.Lock()
	defer k.mu.Unlock()
	k.machine.SetLive(live)
	for _, in := range messages {
		if message, err := lease.Decode(in.payload); err != nil {
			k.Logger.Warn("dropped a message about leases", "peer", in.from.Region, "error", err)
		} else {
			out = append(out, k.machine.Receive(clock(), lease.Address(in.from), message)...)
		}
	}
	out = append(out, k.machine.Tick(clock())...)
	if begun, ended := k.leases.update(k.machine.Leases(clock())); begun+ended > 0 {
		k.Logger.Info("this node's leases under policy autoFailover have changed", "begun", begun, "ended", ended, "held", len(k.leases.held))
		tasks.Signal(k.leasesChanged)
	}
	tasks.Signal(k.decided)
	return out, k.idle
}

// readCatalog reads at each change, and at each interval to learn that there has been none.
func (k *Keeper) readCatalog(ctx context.Context) {
	revision, lastRead := int64(-1), clock()
	for idle := false; ; {
		began := clock()
		err := k.Catalog.Refresh(ctx)
		var view *lease.View
		read, refreshed := k.Catalog.Revision(), clock()
		// After a long time with no read, brokers may have joined and voted unseen.
		if err == nil && (read != revision || refreshed-lastRead > lease.MaxLease/2) {
			view, err = k.view(ctx)
		}
		took := clock() - refreshed
		if err == nil {
			k.mu.Lock()
			revision, lastRead = read, began
			if view != nil {
				idle = len(view.Terms) == 0
				if k.leases.dropAllBut(view.Terms) {
					tasks.Signal(k.leasesChanged)
				}
			}
			k.machine.Read(began, clock(), view)
			k.idle = idle
			k.mu.Unlock()
			tasks.Signal(k.viewRead)
		}
		select {
		case <-ctx.Done():
			return
		case <-nextInterval(idle && err == nil):
		case <-k.catalogChanged:
			tasks.Sleep(ctx, min(max(readPause, 4*took), lease.Interval))
		}
	}
}

func (k *Keeper) view(ctx context.Context) (view *lease.View, err error) {
	view = &lease.View{Terms: map[string]policy.Term{}, Regions: k.Catalog.Regions.Voters()}
	for name, t := range k.Catalog.Terms.All() {
		k.startup.expected.Delete(name.String())
		view.Terms[name.String()] = t
	}
	if len(view.Terms) > 0 {
		// After the terms, so that a broker which is missing here has never read earlier ones.
		view.Brokers, err = k.Node.Brokers(ctx)
	}
	return view, err
}

func (k *Keeper) writeDecisions(ctx context.Context) {
	k.mu.Lock()
	changes := k.machine.Decisions(clock())
	k.mu.Unlock()
	if err := k.Catalog.Terms.Change(ctx, changes); err != nil && ctx.Err() == nil {
		k.Logger.Warn("could not record a decision under policy autoFailover", "namespaces", len(changes), "error", err)
	}
	tasks.Sleep(ctx, lease.Interval/4) // looking at every namespace after each message would be wasted
}

// Hurry has the other regions asked sooner than they would be.
func (k *Keeper) Hurry() {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.machine.Hurry()
	tasks.Signal(k.viewRead)
}

// Lease returns the latest that this broker has held for a namespace, which may be over, or else nil.
func (k *Keeper) Lease(name names.Namespace) *Lease {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.leases.latest[name.String()]
}

type Status struct {
	lease.Status
	// Serving says that this broker holds the lease.
	Serving bool
}

// Status is zero if the namespace lacks the policy, or got it a moment ago.
func (k *Keeper) Status(name names.Namespace) Status {
	k.mu.Lock()
	defer k.mu.Unlock()
	l := k.leases.latest[name.String()]
	return Status{k.machine.Status(clock(), name.String()), l != nil && !l.Over()}
}
