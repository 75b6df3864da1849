package ledger

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/storage/internal/bookie"
)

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

	lastPass, lastWarning time.Time
	scanTime              time.Duration
	// unfinished says that the last pass met a ledger with too few members.
	unfinished bool
}

// Extend keeps the ledgers that placements makes this node responsible for at the number of members that is wanted, until stop.
func (c *Client) Extend(placements Placements, logger *slog.Logger) (stop func()) {
	e, group := &extender{client: c, placements: placements, logger: logger}, tasks.NewGroup()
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

	var mu sync.Mutex
	tasks.Each(jobs, repairsAtOnce, func(job func(context.Context) error) {
		if err := job(ctx); err != nil && !errors.Is(err, ErrDeleted) && !errors.Is(err, cluster.ErrConflict) {
			mu.Lock()
			defer mu.Unlock()
			failure = err
		}
	})
	e.lastPass, e.unfinished = time.Now(), e.unfinished || failure != nil
	if failure != nil && e.client.known.count(e.client.hasTooFewMembers) > 0 && ctx.Err() == nil && time.Since(e.lastWarning) > warnInterval {
		e.lastWarning = time.Now()
		e.logger.Warn("some ledgers cannot be given more copies yet", "error", failure)
	}
}

// ensembleSize is all that decides whether a ledger has enough members. Most of one topic's ledgers are alike in it.
type ensembleSize struct{ members, copies int }

// sizesByTopic sorts the ledgers' ids, and reports whether any has too few members by its record.
func (c *Client) sizesByTopic() (byTopic map[names.Topic]map[ensembleSize][]int64, short bool) {
	byTopic = map[names.Topic]map[ensembleSize][]int64{}
	for _, l := range slices.AppendSeq(make([]Ledger, 0, c.known.len()), c.known.all) {
		short = short || c.hasTooFewMembers(l)
		topic, key := l.topic.Value(), ensembleSize{len(l.Members), l.Copies}
		if byTopic[topic] == nil {
			byTopic[topic] = map[ensembleSize][]int64{}
		}
		byTopic[topic][key] = append(byTopic[topic][key], l.ID)
	}
	return byTopic, short
}

func (e *extender) plan(ctx context.Context) (jobs []func(context.Context) error, failure error) {
	c, watcher := e.client, e.client.watcher
	byTopic, short := c.sizesByTopic()
	e.unfinished = short

	unreachable := map[names.Namespace]bool{}
	for topic, sizes := range byTopic {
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
		most := cmp.Or(max(2*p.AckQuorum-1, 0), watcher.quorum().Write)
		for shape, ids := range sizes {
			if shape.members >= max(most, watcher.WantedCopies(Ledger{Copies: shape.copies})) {
				continue
			}
			view := watcher.snapshot().withPolicy(p)
			for _, id := range ids {
				l, known := c.known.get(id)
				_, changed := view.extend(l, watcher.WantedCopies(l))
				e.unfinished = e.unfinished || known && changed
				if changed && l.State == Closed {
					jobs = append(jobs, func(ctx context.Context) error { return e.extend(ctx, id, p) })
				}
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
	if changed {
		l.Metadata = watcher.withPlacement(l)
		_, err = e.client.node.Store().Commit(ctx, l.Save())
	}
	return err
}

func (c *Client) hasTooFewMembers(l Ledger) bool { return len(l.Members) < c.watcher.WantedCopies(l) }
