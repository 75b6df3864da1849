package ledger

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/stored"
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
	l.serveShortfall(c)
	l.serveSuspects(c)
	c.node.Handle(auditMethod, func(request []byte, reply func(error, ...[]byte)) {
		var q auditRequest
		if err := auditFormat.Unmarshal(request, &q); err != nil {
			reply(err)
			return
		}
		l.runBlocking(func() {
			s, err := l.handleAudit(c, q)
			reply(err, auditFormat.Marshal(s))
		})
	})
}

func (l *Local) handleAudit(c *Client, q auditRequest) (s auditResponse, err error) {
	switch {
	case q.Ledger == 0:
		// What a late add brought back would otherwise wait for the slow pass, and look forgotten.
		c.mu.Lock()
		c.deletions++
		c.mu.Unlock()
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
	reply, err := await(ctx, func(done func([]byte, error)) {
		c.node.Send(node, auditMethod, [][]byte{auditFormat.Marshal(q)}, done)
	})
	if err == nil {
		err = auditFormat.Unmarshal(reply, &s)
	}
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

// Lacking returns those of the first count entries that are in none of the ranges, which may be in any order.
func Lacking(count int64, held ...[]volume.Range) (missing []volume.Range) {
	all := slices.Concat(held...)
	slices.SortFunc(all, func(a, b volume.Range) int { return cmp.Compare(a.First, b.First) })
	for i := 1; i < len(all); i++ {
		all[i].End = max(all[i].End, all[i-1].End)
	}
	return lacking(all, count)
}

// ReadStopped returns the records in a stopped node's copy of the metadata, if it has one.
func ReadStopped(dir, region string) ([]Ledger, error) {
	records, err := cluster.ReadStopped(dir, region, prefix)
	if err != nil {
		return nil, fmt.Errorf("cannot read the metadata in %s: %w", dir, err)
	}
	ledgers := make([]Ledger, len(records))
	for i := 0; i < len(records) && err == nil; i++ {
		ledgers[i], err = parse(records[i])
	}
	return ledgers, err
}
