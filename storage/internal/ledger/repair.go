package ledger

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"golang.org/x/time/rate"

	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/stored"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/storage/internal/bookie"
	"github.com/geminga-mq/geminga/storage/internal/volume"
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

	lastFullPass        time.Time
	warnings            rate.Sometimes
	failed              map[int64]error // in the last pass
	copied              prometheus.Counter
	pending, unfinished prometheus.Gauge
}

// StartRepair keeps this bookie's ledgers whole, and checks its sealed volumes, until Close.
func (l *Local) StartRepair(c *Client, logger *slog.Logger, metrics prometheus.Registerer) {
	r := &repairer{
		local: l, client: c, logger: logger, warnings: rate.Sometimes{Interval: warnInterval},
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
	l.tasks.NowAndEvery(repairInterval, func(ctx context.Context) {
		// A pass is the last that CaughtUp waits for if no ledger is left to close.
		last := l.caughtUp.Err() == nil && (time.Since(started) > closeWaitTimeout || !r.awaitsClosing())
		r.pass(ctx)
		if last && ctx.Err() == nil {
			l.markCaughtUp()
		}
	})
	// The first check comes at once, since much damage is done while a node is down.
	l.tasks.NowAndEvery(scrubInterval, func(ctx context.Context) {
		if err := l.disk.Scrub(ctx); err != nil && ctx.Err() == nil {
			logger.Warn("the volumes could not all be checked", "error", err)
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
	r.pending.Set(float64(len(jobs)))
	failed, failure := repairEach(jobs, func(_ int64, job func(context.Context) error) error {
		defer r.pending.Dec()
		ctx, cancel := context.WithTimeout(ctx, repairTimeout)
		defer cancel()
		return job(ctx)
	})
	r.failed = failed
	r.unfinished.Set(float64(len(failed)))
	if failure != nil && ctx.Err() == nil {
		r.warnings.Do(func() { r.logger.Warn("some ledgers cannot be repaired yet", "ledgers", len(failed), "error", failure) })
	}
}

// repairEach does each ledger's job, a few at a time. It returns the failures by ledger, and any one of them. It is no
// failure if the ledger has been deleted or changed meanwhile.
func repairEach[Job any](jobs map[int64]Job, do func(id int64, job Job) error) (failed map[int64]error, failure error) {
	_, failed = tasks.Gather(slices.Collect(maps.Keys(jobs)), repairsAtOnce, func(id int64) (any, error) { return nil, do(id, jobs[id]) })
	for id, err := range failed {
		if errors.Is(err, ErrDeleted) || errors.Is(err, cluster.ErrConflict) {
			delete(failed, id)
		} else {
			failure = err
		}
	}
	return failed, failure
}

// plan returns what this bookie should do about a ledger, if anything. It does no I/O.
func (r *repairer) plan(l Ledger, view bookieSnapshot) func(context.Context) error {
	if r.local.isMember(l) {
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
	for _, hole := range volume.Lacking(count, disk.Contents(id).Ranges) {
		for next := hole.First; next < hole.End; {
			if err := disk.Writable(); err != nil {
				return err
			}
			entries, err := r.client.Read(ctx, id, next, hole.End, runBytes)
			if errors.Is(err, ErrDeleted) {
				return err
			} else if err != nil {
				// What can still be read beyond a loss is all the more worth another copy.
				unreadable, next = err, r.nextHeld(ctx, id, next+1, hole.End)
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
	l, _ := r.client.Get(ctx, id) // with no record, there is no member to ask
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
	if err != nil || place < 0 || r.local.isMember(l) {
		return err
	}
	if err := r.fill(ctx, id, l.Entries); err != nil {
		return fmt.Errorf("replacing bookie %s: %w", departing, err)
	}
	l.Members[place] = r.local.ID
	return r.client.saveMembers(ctx, l)
}

// dropSurplus lets go of a copy that the record does not name, if all that it does name are whole.
func (r *repairer) dropSurplus(ctx context.Context, id int64) error {
	l, err := r.client.Get(ctx, id)
	if err != nil || r.local.isMember(l) || !r.client.CopyStatus(ctx, l).Complete {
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
	self := r.local.ID.Node()
	started := r.client.watcher.registration(self).revision
	return r.client.known.count(func(l Ledger) bool {
		older := l.State == Recovering || l.State == Open && l.Revision <= started
		return older && len(l.Members) > 1 && slices.ContainsFunc(l.Members, func(member bookie.ID) bool { return member.Node() == self })
	}) > 0
}

func (r *repairer) othersAreBehindToo(ctx context.Context) bool {
	for _, id := range r.client.watcher.up() {
		if id == r.local.ID {
			continue
		}
		reply, err := r.client.node.Call(ctx, id.Node(), catchingUpMethod, nil)
		if err != nil || !slices.Equal(reply, []byte{1}) {
			return false
		}
	}
	return true
}

const (
	placementTimeout = 5 * time.Second
	// While there is work, passes are this many times as far apart as the last took to look at the ledgers.
	pausePerScan = 10
	// A change of policy or of the bookies starts a pass. The rest, such as the policy of a topic that is not loaded, can wait.
	extendIntervalPerLedger = 10 * time.Millisecond
)

// Placements gives what a topic's policies ask of its ledgers. If another node is to see to them, responsible is false.
type Placements func(ctx context.Context, topic names.Topic) (p Placement, responsible bool, err error)

// WantedCopies returns how many copies a ledger should have now.
func (bw *BookieWatcher) WantedCopies(l Ledger) int { return cmp.Or(l.Copies, bw.quorum().Write) }

// needsMoreMembers reports whether an open ledger has too few members for what is wanted now, or seems so to other nodes.
// Its record is its writer's alone, so it can get more only once it is closed.
func (bw *BookieWatcher) needsMoreMembers(l Ledger, p Placement) bool {
	if len(l.Members) >= max(bw.WantedCopies(l), 2*p.AckQuorum-1) {
		return false
	}
	s := bw.snapshot().withPolicy(p)
	return len(l.Members) < s.quorum.Write || l.Copies != s.policyCopies
}

// extend returns a closed ledger with as many more members as it should have and can get, and whether its record
// is worth writing: it has new members, or tells other nodes wrongly whether it has enough.
func (s bookieSnapshot) extend(l Ledger, wantedOnRecord int) (extended Ledger, changed bool) {
	had := len(l.Members)
	if had >= max(s.quorum.Write, wantedOnRecord) {
		return l, false
	}
	var members, candidates []bookieStatus
	for _, c := range s.bookies {
		// A node with a new disk is left to take the place of its former self.
		if slices.ContainsFunc(l.Members, func(member bookie.ID) bool { return member.Node() == c.ID.Node() }) {
			members = append(members, c)
		} else if c.writable() {
			candidates = append(candidates, c)
		}
	}
	extended = l
	extended.Members, extended.Copies = slices.Clone(l.Members), s.policyCopies
	for _, c := range spreadAcrossRacks(members, candidates, len(members)+s.quorum.Write-had)[len(members):] {
		extended.Members, extended.Group = append(extended.Members, c.ID), s.group
	}
	return extended, len(extended.Members) > had || extended.Copies != l.Copies
}

// extender gives closed ledgers more members when more copies are wanted than they were made with.
// It only names them. To repair, a new member is one that has missed every entry.
type extender struct {
	client     *Client
	placements Placements
	logger     *slog.Logger

	warnings rate.Sometimes
	lastPass time.Time
	scanTime time.Duration
	// unfinished says that the last pass met a ledger with too few members.
	unfinished bool
}

// Extend keeps the ledgers that placements makes this node responsible for at the number of members that is wanted, until stop.
func (c *Client) Extend(placements Placements, logger *slog.Logger) (stop func()) {
	e := &extender{client: c, placements: placements, logger: logger, warnings: rate.Sometimes{Interval: warnInterval}}
	group := tasks.NewGroup()
	group.Every(repairInterval, func(ctx context.Context) {
		if e.due() {
			e.pass(ctx)
		}
	})
	return group.Stop
}

// PlacementChanged has the ledgers looked at soon, since more copies of some may be wanted.
func (bw *BookieWatcher) PlacementChanged() { bw.placementChanged.Store(true) }

func (e *extender) due() bool {
	since := time.Since(e.lastPass)
	if since < pausePerScan*e.scanTime {
		return false
	}
	return e.client.watcher.placementChanged.Swap(false) || e.unfinished ||
		since >= max(slowRepairInterval, time.Duration(e.client.known.len())*extendIntervalPerLedger)
}

func (e *extender) pass(ctx context.Context) {
	began := time.Now()
	jobs, failure := e.plan(ctx)
	e.scanTime = min(time.Since(began), time.Second) // more than that was spent waiting

	_, err := repairEach(jobs, func(id int64, p Placement) error { return e.extend(ctx, id, p) })
	failure = cmp.Or(err, failure)
	e.lastPass, e.unfinished = time.Now(), e.unfinished || failure != nil
	if failure != nil && e.client.known.count(e.client.hasTooFewMembers) > 0 && ctx.Err() == nil {
		e.warnings.Do(func() { e.logger.Warn("some ledgers cannot be given more copies yet", "error", failure) })
	}
}

// plan returns the closed ledgers whose records are to change, each with what its topic's policies ask.
func (e *extender) plan(ctx context.Context) (jobs map[int64]Placement, failure error) {
	c, watcher := e.client, e.client.watcher
	e.unfinished = c.known.count(c.hasTooFewMembers) > 0
	byTopic := map[names.Topic][]int64{}
	for _, l := range slices.AppendSeq(make([]Ledger, 0, c.known.len()), c.known.all) {
		topic := l.topic.Value()
		byTopic[topic] = append(byTopic[topic], l.ID)
	}

	jobs = map[int64]Placement{}
	unreachable := map[names.Namespace]bool{}
	for topic, ids := range byTopic {
		if unreachable[topic.Namespace] {
			continue
		}
		p, responsible, err := e.placementOf(ctx, topic)
		if err != nil {
			unreachable[topic.Namespace], failure = true, err
		}
		if err != nil || !responsible {
			continue
		}
		view := watcher.snapshot().withPolicy(p)
		for _, id := range ids {
			l, known := c.known.get(id)
			_, changed := view.extend(l, watcher.WantedCopies(l))
			e.unfinished = e.unfinished || known && changed
			if changed && l.State == Closed {
				jobs[id] = p
			}
		}
	}
	return jobs, failure
}

func (e *extender) placementOf(ctx context.Context, topic names.Topic) (p Placement, responsible bool, err error) {
	if topic == (names.Topic{}) {
		return Placement{}, true, nil
	}
	ctx, cancel := context.WithTimeout(ctx, placementTimeout)
	defer cancel()
	return e.placements(ctx, topic)
}

func (e *extender) extend(ctx context.Context, id int64, p Placement) error {
	l, err := e.client.Get(ctx, id)
	if err != nil {
		return err
	}
	watcher := e.client.watcher
	l, changed := watcher.snapshot().withPolicy(p).extend(l, watcher.WantedCopies(l))
	if !changed {
		return nil
	}
	return e.client.saveMembers(ctx, l)
}

func (c *Client) hasTooFewMembers(l Ledger) bool { return len(l.Members) < c.watcher.WantedCopies(l) }
