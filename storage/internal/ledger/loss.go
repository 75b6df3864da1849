package ledger

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/storage/internal/bookie"
	"github.com/geminga-mq/geminga/storage/internal/volume"
)

const (
	suspectsMethod = "bookie.suspects"

	// These are keys of a ledger's metadata. The first says that it may have had confirmed entries beyond its
	// recorded end, and the second that an operator has given up waiting for copies that were out of reach.
	endUnknownKey = "geminga/endUnknown"
	abandonedKey  = "geminga/copiesAbandoned"
)

// ErrOlderBookie refuses to abandon what a running bookie of version 1 holds. It cannot salvage the sound entries beside damaged ones.
var ErrOlderBookie = errors.New("runs a release that cannot tell what it has lost")

// EndUnknown reports whether the ledger was closed where its copies end, though they had lost an unknown amount.
func (l Ledger) EndUnknown() bool { return l.Metadata[endUnknownKey] != "" }

func (l Ledger) withFlag(key string) Ledger {
	metadata := map[string]string{key: "true"}
	maps.Copy(metadata, l.Metadata)
	l.Metadata = metadata
	return l
}

// Loss is what a ledger's members lack between them.
type Loss struct {
	Ledger Ledger
	// Entries are those that no member which answered can read.
	Entries []volume.Range
	// Headers has the start of some of them: see volume.DamageReport.
	Headers map[int64][]byte
	// Unreachable says, by node, why a member may have a copy all the same.
	Unreachable map[string]string
	// Unrecoverable says that the ledger is not closed, and that its end cannot be found without those members.
	Unrecoverable bool

	// present are the members that answered, with the disk that the ledger was written to.
	present         []bookie.ID
	intact, damaged []volume.Range
	unsure          bool
	older           []string // nodes of version 1
}

// Run returns the end of the run of entries, from the given one, that are certain to have no sound copy.
func (s Loss) Run(entry int64) (end int64, lost bool) {
	r, found := rangeWith(s.Entries, entry)
	return r.End, found && len(s.Unreachable) == 0
}

func rangeWith(ranges []volume.Range, entry int64) (volume.Range, bool) {
	if i := slices.IndexFunc(ranges, func(r volume.Range) bool { return r.First <= entry && entry < r.End }); i >= 0 {
		return ranges[i], true
	}
	return volume.Range{}, false
}

// Loss asks every member of a ledger. It reads no entries, so it knows only of damage that has been come upon.
func (c *Client) Loss(ctx context.Context, id int64) (Loss, error) {
	l, err := c.Get(ctx, id)
	if err != nil {
		return Loss{}, err
	}
	return c.lossOf(ctx, l), ctx.Err()
}

func (c *Client) lossOf(ctx context.Context, l Ledger) Loss {
	s := Loss{Ledger: l, Headers: map[int64][]byte{}, Unreachable: map[string]string{}}
	var copies []Copy
	var emptied []string
	for _, member := range l.Members {
		answer, err := c.audit(ctx, member.Node(), auditRequest{Bookie: member, Ledger: l.ID, Findings: true})
		f := answer.Findings
		switch {
		case err != nil:
			s.Unreachable[member.Node()] = err.Error()
			continue
		case answer.Emptied:
			emptied = append(emptied, member.Node())
			continue
		case f == nil:
			f, s.older = &volume.DamageReport{Account: answer.Account}, append(s.older, member.Node())
			s.Unreachable[member.Node()] = "it " + ErrOlderBookie.Error()
		}
		if f.Pending != "" && l.Metadata[abandonedKey] == "" {
			s.Unreachable[member.Node()] = f.Pending
		}
		maps.Copy(s.Headers, f.Headers)
		s.present, copies = append(s.present, member), append(copies, Copy{Account: f.Account})
		s.intact, s.damaged, s.unsure = append(s.intact, f.Intact...), append(s.damaged, f.Damaged...), s.unsure || f.Unsure
	}
	s.Entries = volume.Lacking(l.Extent(copies).Entries, s.intact)
	tooFew := l.State != Closed && len(s.present) < max(l.quorumCoverage(), l.AckQuorum)
	if tooFew || len(s.present) == 0 {
		// The disk may only have been left unmounted.
		for _, node := range emptied {
			s.Unreachable[node] = "it has been started with another disk"
		}
	}
	s.Unrecoverable = tooFew || l.State != Closed && len(s.Unreachable) > 0 && (s.unsure || l.State == Recovering && len(s.Entries) > 0)
	return s
}

// closePastDamage finds a ledger's end as findEnd does, and goes on past entries of which every copy is damaged.
// Those may have been confirmed, so they stay part of the ledger.
func (c *Client) closePastDamage(ctx context.Context, l Ledger) (Ledger, error) {
	for from := (Point{}); ; {
		end, err := tasks.AwaitCallback(ctx, func(done func(Point, error)) { findEnd(c.bookies, l, from, done) })
		stuck, undecidable := errors.AsType[*undecidedEntryError](err)
		if !undecidable {
			return l.ClosedAt(end), err
		}
		s, at := c.lossOf(ctx, l), stuck.at
		_, readable := rangeWith(s.intact, at.Entries)
		damaged, written := rangeWith(s.damaged, at.Entries)
		if len(s.Unreachable) > 0 || readable || !written && !s.unsure {
			return l, err
		}
		next := damaged.End
		for _, r := range slices.Concat(s.intact, s.damaged) {
			if r.First > at.Entries && (next == 0 || r.First < next) {
				next = r.First
			}
		}
		if next == 0 {
			return l.withFlag(endUnknownKey).ClosedAt(at), nil
		}
		// The size of what is lost can only be estimated.
		from = Point{Entries: next, Bytes: at.Bytes + (next-at.Entries)*(at.Bytes/max(at.Entries, 1))}
	}
}

// Replace stores entries in the place of lost ones, on every member that answered.
func (c *Client) Replace(ctx context.Context, s Loss, first int64, entries [][]byte) error {
	if len(s.present) == 0 {
		return fmt.Errorf("no bookie of ledger %d is within reach", s.Ledger.ID)
	}
	for _, member := range s.present {
		if err := c.restore(ctx, member, s.Ledger.ID, first, entries); err != nil {
			return fmt.Errorf("writing to ledger %d on node %s: %w", s.Ledger.ID, member.Node(), err)
		}
	}
	return nil
}

// AbandonCopies stops waiting for a ledger's members that are out of reach, so that what only they hold counts as
// lost. They leave the record, and so are not read if they return.
func (c *Client) AbandonCopies(ctx context.Context, id int64) error {
	s, err := c.Loss(ctx, id)
	if err != nil || len(s.Unreachable) == 0 {
		return err
	}
	if len(s.older) > 0 {
		return fmt.Errorf("node %s %w", s.older[0], ErrOlderBookie)
	}
	l, left := s.Ledger.withFlag(abandonedKey), len(s.Ledger.Members)-len(s.present)
	if l.State != Closed {
		l.State = Recovering
		if left >= l.AckQuorum {
			l = l.withFlag(endUnknownKey)
		}
	}
	l.Members, l.AckQuorum = s.present, max(l.AckQuorum-left, 1)
	if len(l.Members) == 0 {
		bookies := c.watcher.snapshot().bookies
		i := slices.IndexFunc(bookies, bookieStatus.writable)
		if i < 0 {
			return fmt.Errorf("no bookie can take ledger %d over", id)
		}
		l.Members = []bookie.ID{bookies[i].ID}
	}
	return c.saveMembers(ctx, l)
}

// Suspects returns the ledgers that may have entries with no sound copy. It makes one call to each bookie.
func (c *Client) Suspects(ctx context.Context) []int64 {
	// One that does not answer shows in the shortfall.
	reported, _ := tasks.Map(c.watcher.up(), func(id bookie.ID) ([]int64, error) {
		var answer auditResponse
		err := c.call(ctx, id.Node(), suspectsMethod, auditFormat, auditRequest{}, &answer)
		return answer.Ledgers, err
	})
	suspects := slices.Concat(reported...)
	for l := range c.known.all {
		gone := 0
		for _, member := range l.Members {
			if c.watcher.registration(member.Node()).ID != member {
				gone++
			}
		}
		if gone >= l.AckQuorum || l.State == Recovering {
			suspects = append(suspects, l.ID)
		}
	}
	slices.Sort(suspects)
	return slices.Compact(suspects)
}

// suspects leaves out the closed ledgers that this bookie has whole, whatever it may have lost beyond their ends.
func (l *Local) suspects(c *Client) (ids []int64) {
	damaged, doubted := l.disk.Suspects()
	slices.Sort(damaged)
	for _, record := range c.known.where(l.isMember) {
		_, listed := slices.BinarySearch(damaged, record.ID)
		if (listed || record.ID <= doubted) && (record.State != Closed || !l.holdsFirst(record.ID, record.Entries)) {
			ids = append(ids, record.ID)
		}
	}
	return ids
}
