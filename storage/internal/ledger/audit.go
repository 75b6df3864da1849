package ledger

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/prom"
	"github.com/geminga-mq/geminga/internal/stored"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/storage/internal/bookie"
	"github.com/geminga-mq/geminga/storage/internal/volume"
)

const (
	auditMethod = "bookie.audit"
	// checkTime keeps a call far below the silence after which a node is taken for down.
	checkTime = time.Second
)

var auditFormat = stored.Format{Name: "call about a bookie's ledgers", Version: 1}

// auditRequest asks a bookie about one ledger, or with none for the ids of all that it has.
type auditRequest struct {
	Bookie bookie.ID
	Ledger int64
	// Read has it read its copy first, starting at From.
	Read bool
	From int64
	// Findings asks for a volume.DamageReport.
	Findings bool `json:",omitempty"`
}

// auditResponse answers an auditRequest, and the calls for a bookie's shortfall and suspects. The names of its fields,
// and of the request's, are their keys on the wire.
type auditResponse struct {
	volume.Account
	Resume  int64
	Ledgers []int64
	// Emptied says that the node no longer has the bookie that was asked.
	Emptied  bool                 `json:",omitempty"`
	Findings *volume.DamageReport `json:",omitempty"`
}

// ServeAudits tells the region's nodes what this bookie holds, until Close.
func (l *Local) ServeAudits(c *Client) {
	serve(c, auditMethod, auditFormat, l.startRead, func(_ context.Context, q auditRequest) (auditResponse, error) {
		return l.handleAudit(c, q)
	})
	serve(c, suspectsMethod, auditFormat, l.startRead, func(context.Context, struct{}) (auditResponse, error) {
		return auditResponse{Ledgers: l.suspects(c)}, nil
	})
	serve(c, shortfallMethod, auditFormat, l.tasks.Go, func(ctx context.Context, q shortfallQuery) (auditResponse, error) {
		if err := c.known.awaitRevision(ctx, q.Revision); err != nil {
			return auditResponse{}, err
		}
		return auditResponse{Ledgers: l.incomplete(ctx, c)}, nil
	})
}

func (l *Local) handleAudit(c *Client, q auditRequest) (s auditResponse, err error) {
	switch {
	case q.Ledger == 0:
		// What a late add brought back would otherwise wait for the slow pass, and look forgotten.
		c.deletions.Add(1)
		return auditResponse{Ledgers: l.disk.Ledgers()}, nil
	case q.Bookie != l.ID:
		return auditResponse{Emptied: true}, nil // so it has nothing of that one's
	case q.Findings:
		return auditResponse{Findings: new(l.disk.DamageReport(q.Ledger))}, nil
	case q.Read:
		s.Resume, err = l.disk.Check(q.Ledger, q.From, time.Now().Add(checkTime))
	}
	s.Account = l.disk.Account(q.Ledger)
	return s, err
}

func (c *Client) audit(ctx context.Context, node string, q auditRequest) (s auditResponse, err error) {
	if !c.node.Alive(node) {
		return s, errors.New("it is down")
	}
	err = c.call(ctx, node, auditMethod, auditFormat, q, &s)
	return s, err
}

// HeldBy returns the ids of the ledgers on a node's disk.
func (c *Client) HeldBy(ctx context.Context, node string) ([]int64, error) {
	s, err := c.audit(ctx, node, auditRequest{})
	return s.Ledgers, err
}

// Copy is what one member has of a ledger, unless Err says why that is not known.
type Copy struct {
	Node string
	volume.Account
	Err error
}

// Copies asks each member of a ledger what it has. With read, they first read their copies from an entry
// on, for about a second; resume is where to go on, or 0 once they have all reached the end.
func (c *Client) Copies(ctx context.Context, l Ledger, read bool, from int64) (copies []Copy, resume int64) {
	for _, member := range l.Members {
		s, err := c.audit(ctx, member.Node(), auditRequest{Bookie: member, Ledger: l.ID, Read: read, From: from})
		copies = append(copies, Copy{Node: member.Node(), Account: s.Account, Err: err})
		if s.Resume > 0 && (resume == 0 || s.Resume < resume) {
			resume = s.Resume
		}
	}
	return copies, resume
}

// Extent returns the size of a closed ledger, or as much of an open one as its copies show.
func (l Ledger) Extent(copies []Copy) Point {
	size := Point{Entries: l.Entries, Bytes: l.Bytes}
	if l.State == Closed {
		return size
	}
	for _, c := range copies {
		size = Point{Entries: max(size.Entries, c.Confirmed.Entries), Bytes: max(size.Bytes, c.Confirmed.Bytes)}
		for _, r := range slices.Concat(c.Intact, c.Damaged) {
			size.Entries = max(size.Entries, r.End)
		}
	}
	return size
}

// ReadStopped returns the records in a stopped node's copy of the metadata, if it has one.
func ReadStopped(dir, region string) ([]Ledger, error) {
	records, err := cluster.ReadStopped(dir, region, prefix)
	if err != nil {
		return nil, fmt.Errorf("cannot read the metadata in %s: %w", dir, err)
	}
	return parseAll(records)
}

// CopyStatus is what a ledger's members say they hold.
type CopyStatus struct {
	// Size is exact for a closed ledger. For an open one, Entries is what the
	// fullest member has, and Bytes leaves out the last few batches.
	Size Point
	// Complete says that every member answered, has checked its disk since it started, and lacks nothing.
	Complete bool
}

func (c *Client) CopyStatus(ctx context.Context, l Ledger) CopyStatus {
	answers := c.inspectMembers(ctx, l)
	status := CopyStatus{Size: Point{Entries: l.Entries, Bytes: l.Bytes}, Complete: len(answers) == len(l.Members)}
	due := l.Entries
	if l.State != Closed {
		status.Complete = status.Complete && l.State == Open && !c.watcher.stale(l)
		for _, contents := range answers {
			status.Size.Bytes = max(status.Size.Bytes, contents.Confirmed.Bytes)
			if n := len(contents.Ranges); n > 0 {
				status.Size.Entries = max(status.Size.Entries, contents.Ranges[n-1].End)
			}
		}
		due = status.Size.Entries
		// The ledger may be growing, so members are held only to what was there before they were asked again.
		if status.Complete {
			answers = c.inspectMembers(ctx, l)
		}
	}
	for _, contents := range answers {
		status.Complete = status.Complete && len(answers) == len(l.Members) && !contents.Unchecked && len(volume.Lacking(due, contents.Ranges)) == 0
	}
	return status
}

// inspectMembers returns the answers of those members that give one.
func (c *Client) inspectMembers(ctx context.Context, l Ledger) (answers []volume.Contents) {
	for _, member := range l.Members {
		if !c.bookies.Reachable(member) {
			continue
		}
		contents, err := tasks.AwaitCallback(ctx, func(done func(volume.Contents, error)) { c.bookies.Inspect(member, l.ID, false, done) })
		if err == nil {
			answers = append(answers, contents)
		}
	}
	return answers
}

const (
	shortfallMethod = "bookie.shortfall"
	// The slowest member of a sound ledger is behind for a moment, which is no shortfall.
	catchUpTime = 500 * time.Millisecond
)

// Shortfall counts the ledgers that have fewer copies than they should.
type Shortfall struct {
	// Degraded ledgers have a member which is down, emptied or removed.
	Degraded int
	// TooFewMembers counts those that were made with fewer copies than are wanted now.
	TooFewMembers int
	// Incomplete has, by node, how many ledgers it is a member of and lacks entries of.
	Incomplete map[string]int
	// Silent are the nodes that count as up, and did not answer.
	Silent []string
}

// Shortfall makes one call to each bookie, however many ledgers there are. It reads no entries.
func (c *Client) Shortfall(ctx context.Context) Shortfall {
	up := c.watcher.up()
	s := Shortfall{Degraded: c.degraded(up), TooFewMembers: c.known.count(c.hasTooFewMembers), Incomplete: map[string]int{}}
	var request shortfallQuery
	for l := range c.known.all {
		request.Revision = max(request.Revision, l.Revision)
	}
	answers, failures := tasks.Gather(up, len(up), func(id bookie.ID) (answer auditResponse, err error) {
		err = c.call(ctx, id.Node(), shortfallMethod, auditFormat, request, &answer)
		return answer, err
	})
	for _, id := range up {
		if failures[id] != nil {
			s.Silent = append(s.Silent, id.Node())
		} else if lacking := len(answers[id].Ledgers); lacking > 0 {
			s.Incomplete[id.Node()] = lacking
		}
	}
	slices.Sort(s.Silent)
	return s
}

// shortfallQuery has a bookie answer only once it knows the records as well as the asker does.
// Otherwise one that has just been made a member would say that it lacks nothing.
type shortfallQuery struct{ Revision int64 }

func (bw *BookieWatcher) up() (up []bookie.ID) {
	for _, b := range bw.snapshot().bookies {
		if !b.down {
			up = append(up, b.ID)
		}
	}
	return up
}

func (c *Client) degraded(up []bookie.ID) int {
	return c.known.count(func(l Ledger) bool {
		return slices.ContainsFunc(l.Members, func(member bookie.ID) bool { return !slices.Contains(up, member) })
	})
}

// incomplete returns the ledgers that this bookie has yet to fill.
func (l *Local) incomplete(ctx context.Context, c *Client) []int64 {
	due := map[int64]int64{}
	for _, record := range c.known.where(l.isMember) {
		if final, short := l.lacks(record); short {
			due[record.ID] = final
		}
	}
	if len(due) > 0 && tasks.Sleep(ctx, catchUpTime) {
		maps.DeleteFunc(due, func(id, final int64) bool {
			_, known := c.known.get(id)
			return !known || l.holdsFirst(id, final)
		})
	}
	return slices.Collect(maps.Keys(due))
}

// lacks returns how many of a ledger's entries are final, and whether this bookie lacks any of those.
func (l *Local) lacks(record Ledger) (final int64, short bool) {
	contents := l.disk.Contents(record.ID)
	// Of an open ledger, only what its writer has confirmed is final.
	final = contents.Confirmed.Entries
	if record.State == Closed {
		final = record.Entries
	}
	return final, len(volume.Lacking(final, contents.Ranges)) > 0
}

// RegisterMetrics reports the region's ledgers from what this node knows already, so a scrape asks no bookie.
func (c *Client) RegisterMetrics(registerer prometheus.Registerer) {
	if registerer == nil {
		return
	}
	byState := prometheus.NewDesc("geminga_ledgers", "The region's ledgers: OPEN, IN_RECOVERY or CLOSED.", []string{"state"}, nil)
	ledgers := prometheus.CollectorFunc(func(out chan<- prometheus.Metric) {
		for _, state := range []State{Open, Recovering, Closed} {
			count := c.known.count(func(l Ledger) bool { return l.State == state })
			out <- prometheus.MustNewConstMetric(byState, prometheus.GaugeValue, float64(count), string(state))
		}
	})
	registerer.MustRegister(ledgers,
		prom.Gauge("geminga_ledgers_degraded", "The region's ledgers that have a member which is down, emptied or removed.",
			func() int { return c.degraded(c.watcher.up()) }),
		prom.Gauge("geminga_ledgers_under_replicated", "The region's ledgers that have fewer members than copies are wanted, or are closed and not whole on this node though it is a member.",
			c.underReplicated),
		prom.Gauge("geminga_ledgers_writable", "1 while enough bookies take writes for this node to start a ledger.",
			func() float64 { return prom.OneIf(c.watcher.Writable(Placement{}) == nil) }),
	)
}

func (c *Client) underReplicated() int {
	count := c.known.count(c.hasTooFewMembers)
	if local := c.watcher.local; local != nil {
		for _, l := range c.known.where(local.isMember) {
			if l.State == Closed && !c.hasTooFewMembers(l) && !local.holdsFirst(l.ID, l.Entries) {
				count++
			}
		}
	}
	return count
}
