package ledger

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/stored"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/storage/internal/bookie"
)

const (
	// A ledger is looked at within repairInterval of a change of its record, and all are every
	// slowRepairInterval regardless. Where there are very many that is longer, so as to cost no more.
	repairInterval          = 250 * time.Millisecond
	slowRepairInterval      = 3 * time.Second
	repairIntervalPerLedger = time.Millisecond
	repairsAtOnce           = 8
	repairTimeout           = 10 * time.Minute
	scrubInterval           = 24 * time.Hour
	warnInterval            = time.Minute
)

// repairer brings ledgers back to all their copies. Each bookie looks after its
// own share, so there is no leader or lock: it fills its own holes, and copies
// to itself the ledgers in which it is the one to replace a member.
type repairer struct {
	local  *Local
	client *Client
	logger *slog.Logger

	lastFullPass, lastWarning time.Time
	failed                    map[int64]bool // in the last pass
	copied                    prometheus.Counter
	pending, unfinished       prometheus.Gauge
}

// StartRepair keeps this bookie's ledgers whole, and checks its sealed volumes, until Close.
func (l *Local) StartRepair(c *Client, logger *slog.Logger, metrics prometheus.Registerer) {
	r := &repairer{
		local: l, client: c, logger: logger,
		copied: promauto.With(metrics).NewCounter(prometheus.CounterOpts{
			Name: "geminga_repair_copied_bytes_total", Help: "Bytes that this bookie has fetched to complete its copies of ledgers.",
		}),
		pending: promauto.With(metrics).NewGauge(prometheus.GaugeOpts{
			Name: "geminga_repair_pending_ledgers", Help: "Ledgers that this bookie has yet to see to in its current pass of repair.",
		}),
		unfinished: promauto.With(metrics).NewGauge(prometheus.GaugeOpts{
			Name: "geminga_repair_unfinished_ledgers", Help: "Ledgers that this bookie's last pass could not repair.",
		}),
	}
	r.startCatchUp()
	started := time.Now()
	l.tasks.Go(func(ctx context.Context) {
		for more := true; more; more = tasks.Sleep(ctx, repairInterval) {
			// A pass is the last that CaughtUp waits for if no ledger is left to close.
			last := l.caughtUp.Err() == nil && (time.Since(started) > closeWaitTimeout || !r.awaitsClosing())
			r.pass(ctx)
			if last && ctx.Err() == nil {
				l.markCaughtUp()
			}
		}
	})
	l.tasks.Go(func(ctx context.Context) {
		// The first check comes at once, since much damage is done while a node is down.
		for more := true; more; more = tasks.Sleep(ctx, scrubInterval) {
			if err := l.disk.Scrub(ctx); err != nil && ctx.Err() == nil {
				logger.Warn("the volumes could not all be checked", "error", err)
			}
		}
	})
}

// pass looks at every ledger now and then. In between it looks at those whose records have changed, and with them
// those that could not be repaired.
func (r *repairer) pass(ctx context.Context) {
	known := &r.client.known
	full := time.Since(r.lastFullPass) >= max(slowRepairInterval, time.Duration(known.len())*repairIntervalPerLedger)
	ledgers := known.takeChanged(full, r.failed)
	if full {
		r.lastFullPass = time.Now()
	} else if len(ledgers) == 0 {
		return
	}
	view, jobs := r.client.watcher.snapshot(), map[int64]func(context.Context) error{}
	for _, l := range ledgers {
		if job := r.plan(l, view); job != nil {
			jobs[l.ID] = job
		}
	}
	var mu sync.Mutex
	var failure error
	r.failed = map[int64]bool{}
	r.pending.Set(float64(len(jobs)))
	tasks.Each(slices.Collect(maps.Keys(jobs)), repairsAtOnce, func(id int64) {
		defer r.pending.Dec()
		ctx, cancel := context.WithTimeout(ctx, repairTimeout)
		defer cancel()
		if err := jobs[id](ctx); err != nil && !errors.Is(err, ErrDeleted) && !errors.Is(err, cluster.ErrConflict) {
			mu.Lock()
			defer mu.Unlock()
			r.failed[id], failure = true, err
		}
	})
	r.unfinished.Set(float64(len(r.failed)))
	if failure != nil && ctx.Err() == nil && time.Since(r.lastWarning) > warnInterval {
		r.lastWarning = time.Now()
		r.logger.Warn("some ledgers cannot be repaired yet", "ledgers", len(r.failed), "error", failure)
	}
}

// plan returns what this bookie should do about a ledger, if anything. It does no I/O.
func (r *repairer) plan(l Ledger, view bookieSnapshot) func(context.Context) error {
	if slices.Contains(l.Members, r.local.ID) {
		final, short := r.local.lacks(l)
		if !short {
			return nil
		}
		return func(ctx context.Context) error { return r.fill(ctx, l.ID, final) }
	}
	if l.State != Closed {
		return nil
	}
	if departing, successor := view.replacement(l); successor == r.local.ID {
		return func(ctx context.Context) error { return r.replace(ctx, l.ID, departing) }
	}
	if r.local.Holds(l.ID) {
		return func(ctx context.Context) error { return r.dropSurplus(ctx, l.ID) }
	}
	return nil
}

// fill fetches whichever of a ledger's first count entries this bookie lacks.
func (r *repairer) fill(ctx context.Context, id, count int64) error {
	disk := r.local.disk
	var unreadable error
	for _, hole := range Lacking(count, disk.Contents(id).Ranges) {
		for next := hole.First; next < hole.End; {
			if err := disk.Writable(); err != nil {
				return err
			}
			entries, err := r.client.Read(ctx, id, next, hole.End, runBytes)
			if err != nil {
				// What can still be read beyond a loss is all the more worth another copy.
				unreadable = err
				if errors.Is(err, ErrDeleted) {
					return err
				}
				next = r.nextHeld(ctx, id, next+1, hole.End)
				continue
			}
			if err := r.client.restore(ctx, r.local.ID, id, next, entries); err != nil {
				return err
			}
			fetched := advancedBy(Point{}, entries)
			next += fetched.Entries
			r.copied.Add(float64(fetched.Bytes))
		}
	}
	return unreadable
}

// nextHeld returns the first entry from the given one at which some member's run starts, or end.
func (r *repairer) nextHeld(ctx context.Context, id, from, end int64) int64 {
	l, err := r.client.Get(ctx, id)
	if err != nil {
		return end
	}
	for _, contents := range r.client.inspectMembers(ctx, l) {
		for _, held := range contents.Ranges {
			if held.First >= from {
				end = min(end, held.First)
			}
		}
	}
	return end
}

// replace copies a closed ledger here, and only then takes a member's place in it.
func (r *repairer) replace(ctx context.Context, id int64, departing bookie.ID) error {
	l, err := r.client.Get(ctx, id)
	place := slices.Index(l.Members, departing)
	if err != nil || place < 0 || slices.Contains(l.Members, r.local.ID) {
		return err
	}
	if err := r.fill(ctx, id, l.Entries); err != nil {
		return fmt.Errorf("replacing bookie %s: %w", departing, err)
	}
	l.Members[place] = r.local.ID
	l.Metadata = r.client.watcher.withPlacement(l)
	_, err = r.local.store.Commit(ctx, l.Save())
	return err
}

// dropSurplus lets go of a copy that the record does not name, if all that it does name are whole.
func (r *repairer) dropSurplus(ctx context.Context, id int64) error {
	l, err := r.client.Get(ctx, id)
	if err != nil || slices.Contains(l.Members, r.local.ID) || !r.client.CopyStatus(ctx, l).Complete {
		return err
	}
	// Writing the record again defeats a swap of ours that timed out and is still on its way.
	_, err = r.local.store.Commit(ctx, l.Save())
	if err == nil {
		r.local.disk.Drop(id)
	}
	return err
}

const (
	catchingUpMethod = "bookie.catching-up"
	// A writer closes a ledger within a second or two of a member's restart. One that is left open has no writer.
	closeWaitTimeout = 10 * time.Second
)

// CaughtUp is closed once repair has been through all that this bookie may have missed, whatever the outcome.
// It is closed earlier if all other bookies are catching up too, so that a region which starts has a node that is ready.
func (l *Local) CaughtUp() <-chan struct{} { return l.caughtUp.Done() }

func (r *repairer) startCatchUp() {
	l := r.local
	r.client.node.Handle(catchingUpMethod, func(_ []byte, reply func(error, ...[]byte)) {
		reply(nil, stored.AppendBool(nil, l.caughtUp.Err() == nil))
	})
	l.tasks.Go(func(ctx context.Context) {
		for l.caughtUp.Err() == nil && tasks.Sleep(ctx, pollInterval) {
			if r.othersAreBehindToo(ctx) {
				l.markCaughtUp()
			}
		}
	})
}

// awaitsClosing reports whether a ledger from before the start is still open. Only its close tells what this bookie lacks of it.
func (r *repairer) awaitsClosing() bool {
	c, self := r.client, r.local.ID.Node()
	c.watcher.mu.Lock()
	started := c.watcher.registrations[self].revision
	c.watcher.mu.Unlock()
	for l := range c.known.all {
		if l.State == Closed || len(l.Members) == 1 || l.State == Open && l.Revision > started {
			continue
		}
		if slices.ContainsFunc(l.Members, func(member bookie.ID) bool { return member.Node() == self }) {
			return true
		}
	}
	return false
}

func (r *repairer) othersAreBehindToo(ctx context.Context) bool {
	for id := range r.client.watcher.up() {
		if id == r.local.ID {
			continue
		}
		reply, err := await(ctx, func(done func([]byte, error)) { r.client.node.Send(id.Node(), catchingUpMethod, nil, done) })
		if err != nil || !slices.Equal(reply, []byte{1}) {
			return false
		}
	}
	return true
}
