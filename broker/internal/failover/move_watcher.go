package failover

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/policy"
)

// moveWatcher acts on the moves that reach this node through the catalog, whichever region made them. It keeps a driver
// running for each that is unfinished, has each recorded, and closes the clients that a move has left in the wrong region.
type moveWatcher struct {
	service *Service
	running *tasks.Group

	mu         sync.Mutex
	namespaces map[names.Namespace]*watchedNamespace
}

type watchedNamespace struct {
	state      policy.Failover
	stopDriver context.CancelFunc // nil without one
	// clientsReturnedAt is when another region last stopped sending its clients here.
	clientsReturnedAt time.Time
}

func (f *moveWatcher) reconcileAll() {
	all := f.service.Catalog.Failovers()
	f.mu.Lock()
	defer f.mu.Unlock()
	for name := range f.namespaces {
		all[name] = policy.Failover{} // it may have been deleted
	}
	for name := range all {
		f.reconcile(name)
	}
}

// reconcile compares a namespace with what was known of it. f.mu is held.
func (f *moveWatcher) reconcile(name names.Namespace) *watchedNamespace {
	now, here := f.service.Catalog.Failover(name), f.service.Node.Region()
	k := f.namespaces[name]
	if k == nil {
		k = &watchedNamespace{}
		f.namespaces[name] = k
	}
	before := k.state
	k.state = now

	if now.LastMove != nil && (before.LastMove == nil || *before.LastMove != *now.LastMove) {
		f.running.Go(func(ctx context.Context) { f.record(ctx, name, *now.LastMove) })
	}
	// A region that sends its own clients on has closed them all, and leads every lookup away.
	if now.Home(here) == here && slices.ContainsFunc(before.RegionsRedirectedTo(here), func(region string) bool { return now.Home(region) != here }) {
		k.clientsReturnedAt = time.Now()
		if !before.Leaving(here) { // or the hand-over has closed them
			f.running.Go(func(context.Context) { f.service.Topics.CloseClients(name) })
		}
	}

	move := now.UnfinishedMove()
	if k.stopDriver != nil && (move == nil || *move != *before.UnfinishedMove() || before.Handover != nil && now.Epochs[move.To] != before.Epochs[move.To]) {
		k.stopDriver()
		k.stopDriver = nil
	}
	if k.stopDriver == nil && move != nil && (move.From == here || move.To == here) {
		ctx, stop := context.WithCancel(f.running.Context())
		k.stopDriver = stop
		f.running.Go(func(context.Context) { (&driver{Service: f.service, name: name, move: *move}).run(ctx) })
	}
	if now.LastTarget == "" && now.LastMove == nil {
		delete(f.namespaces, name)
	}
	return k
}

// record tries again for a while, since moves are made when things are broken.
func (f *moveWatcher) record(ctx context.Context, name names.Namespace, report policy.MoveReport) {
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	err := f.service.Record(ctx, name, report)
	for err != nil && tasks.Sleep(ctx, time.Second) {
		err = f.service.Record(ctx, name, report)
	}
	if err != nil && f.running.Context().Err() == nil {
		f.service.Logger.Warn("a move could not be recorded", "namespace", name.String(), "move", report.String(), "error", err)
	}
}

// ConnectionIsStale reports whether a connection was opened before this region last gave another its clients back. A balancer or
// a name in DNS may have led it here in that region's place, so its client should dial again before a lookup is answered.
func (s *Service) ConnectionIsStale(name names.Namespace, opened time.Time) bool {
	s.watcher.mu.Lock()
	defer s.watcher.mu.Unlock()
	return s.watcher.namespaces[name] != nil && opened.Before(s.watcher.reconcile(name).clientsReturnedAt)
}
