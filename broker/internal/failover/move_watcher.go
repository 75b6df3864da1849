package failover

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/policy"
)

// moveWatcher acts on the moves that reach this node through the catalog, whichever region made them. It runs a driver
// for each unfinished move, adds each move to the audit, and closes the clients that a move has left in the wrong
// region.
type moveWatcher struct {
	*Options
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

func (w *moveWatcher) reconcileAll() {
	all := w.Catalog.Failovers.All()
	w.mu.Lock()
	defer w.mu.Unlock()
	for name := range w.namespaces {
		all[name] = policy.Failover{} // it may have been deleted
	}
	for name := range all {
		w.reconcile(name)
	}
}

// reconcile acts on what has changed in a namespace's failover state since the last call. w.mu is held.
func (w *moveWatcher) reconcile(name names.Namespace) *watchedNamespace {
	now, here := w.Catalog.Failovers.Get(name), w.Node.Region()
	watched := w.namespaces[name]
	if watched == nil {
		watched = &watchedNamespace{}
		w.namespaces[name] = watched
	}
	before := watched.state
	watched.state = now

	if now.LastMove != nil && (before.LastMove == nil || *before.LastMove != *now.LastMove) {
		w.running.Go(func(ctx context.Context) { w.record(ctx, name, *now.LastMove) })
	}
	// A region that redirects its own clients has already closed them all, and redirects every lookup.
	if now.Home(here) == here && slices.ContainsFunc(before.RegionsRedirectedTo(here), func(region string) bool { return now.Home(region) != here }) {
		watched.clientsReturnedAt = time.Now()
		if !before.Leaving(here) { // or the hand-over has closed them
			w.running.Go(func(context.Context) { w.Topics.CloseClients(name) })
		}
	}

	move := now.UnfinishedMove()
	if watched.stopDriver != nil && (move == nil || *move != *before.UnfinishedMove() || before.Handover != nil && now.Epochs[move.To] != before.Epochs[move.To]) {
		watched.stopDriver()
		watched.stopDriver = nil
	}
	if watched.stopDriver == nil && move != nil && (move.From == here || move.To == here) {
		ctx, stop := context.WithCancel(w.running.Context())
		watched.stopDriver = stop
		w.running.Go(func(context.Context) { (&driver{Options: w.Options, name: name, move: *move}).run(ctx) })
	}
	if now.LastTarget == "" && now.LastMove == nil {
		delete(w.namespaces, name)
	}
	return watched
}

// record tries again for a while, since moves are made when things are broken.
func (w *moveWatcher) record(ctx context.Context, name names.Namespace, report policy.MoveReport) {
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	err := tasks.Retry(ctx, tasks.Backoff{Min: time.Second, Max: time.Second}, func() error {
		return errcode.Unavailable.Wrap(w.Record(ctx, name, report)) // a full store may have room again
	})
	if err != nil && w.running.Context().Err() == nil {
		w.Logger.Warn("a move could not be recorded", "namespace", name.String(), "move", report.String(), "error", err)
	}
}

// ConnectionIsStale reports whether a connection was opened before this region last returned another region's clients.
// A load balancer or DNS may have sent the client here in place of that region, so it should reconnect before its
// lookup is answered.
func (s *Service) ConnectionIsStale(name names.Namespace, opened time.Time) bool {
	s.watcher.mu.Lock()
	defer s.watcher.mu.Unlock()
	return s.watcher.namespaces[name] != nil && opened.Before(s.watcher.reconcile(name).clientsReturnedAt)
}
