package storage

import (
	"context"
	"math/bits"
	"slices"
)

// Compacted ledgers are not replicated, and regions compact at different times. So a peer counts as holding a survivor
// if it has the entry in its log, or had it when it compacted. It then has that value of the key, or a later one.

// survivorBlockBytes bounds what has to be read of a compacted ledger where what a peer holds begins or ends.
const survivorBlockBytes = 1 << 20

// compactedSpans returns the numbers of the entries that a compacted ledger stands for.
func (s *summary) compactedSpans(c *compactedLedger) (spans []Span) {
	if !c.exists() || c.directoryLost {
		return nil
	}
	if c.Covered != nil {
		return c.Covered
	}
	// Version 1 does not record them, so the ledger is taken to stand for all since the last gap.
	through := s.sequenceIndex.through(c.Horizon)
	for i := range s.sequenceIndex {
		origin := s.sequenceIndex[i].origin
		spans = appendSpan(spans, Span{origin, s.gapEnds[origin] + 1, through[origin]})
	}
	return spans
}

// appendSpan adds a span unless it is empty, and joins it to the last if they meet.
func appendSpan(spans []Span, s Span) []Span {
	if s.First > s.Last {
		return spans
	}
	if last := len(spans) - 1; last >= 0 && spans[last].Origin == s.Origin && s.First <= spans[last].Last+1 {
		spans[last].Last = max(spans[last].Last, s.Last)
		return spans
	}
	return append(spans, s)
}

// noteSurvivor keeps Survivors and Restricted up to date.
func (r *compactedRecord) noteSurvivor(e *Entry) {
	if e.Local || e.ReplicateTo != nil {
		r.Restricted = true
	} else if i := slices.IndexFunc(r.Survivors, func(s Span) bool { return s.Origin == e.Origin }); i >= 0 {
		r.Survivors[i].Last = e.Sequence
	} else {
		r.Survivors = append(r.Survivors, Span{e.Origin, e.Sequence, e.Sequence})
	}
}

func (s Span) within(other Span) bool {
	return s.Origin == other.Origin && other.First <= s.First && s.Last <= other.Last
}

func (s Span) overlaps(other Span) bool {
	return s.Origin == other.Origin && other.First <= s.Last && s.First <= other.Last
}

// holds reports whether a peer that has reached a mark holds all of a span, or none of it.
func (p Peer) holds(s Span, mark uint64) (all, none bool) {
	all, none = s.Last <= mark, s.First > mark
	report := p.retentionReport()
	for _, missing := range report.Missing {
		if trimmed := (Span{s.Origin, max(s.First, missing.First), min(s.Last, missing.Last)}); s.overlaps(missing) {
			all = all && slices.ContainsFunc(report.Compacted, trimmed.within)
			none = none || s.within(missing) && !slices.ContainsFunc(report.Compacted, s.overlaps)
		}
	}
	return all, none
}

// survivorComparison is what peers hold of the survivors whose entries the log no longer retains.
type survivorComparison struct {
	ledger *compactedLedger
	// count is how many survivors those are.
	count   int64
	reports Peers
	marks   map[string]Marks // of each peer
	// unreached are the log's own entries that no peer has reached, which are counted as a backlog.
	unreached SequenceSet
}

// survivorGroup is some survivors that have one origin and are meant for the same regions.
type survivorGroup struct {
	span        Span
	local       bool
	replicateTo []string
	stats       messageStats
}

// holds reports whether all of a group is held or counted elsewhere, or none of it. Both are false if that takes a closer look.
func (c *survivorComparison) holds(g survivorGroup) (all, none bool) {
	if g.local {
		return false, true
	}
	all, none = c.unreached.Has(g.span.Origin, g.span.First), !c.unreached.Has(g.span.Origin, g.span.Last)
	for region, marks := range c.marks {
		if g.replicateTo == nil || g.span.Origin.Region == region || slices.Contains(g.replicateTo, region) {
			peerAll, peerNone := c.reports[region].holds(g.span, marks[g.span.Origin])
			all, none = all || peerAll, none && peerNone
		}
	}
	return all, none
}

// allHeld tells from the ledger's record alone that nothing is at risk. through is the numbers that the log no longer retains.
func (c *survivorComparison) allHeld(through Marks) bool {
	return c.ledger.Survivors != nil && !c.ledger.Restricted && !slices.ContainsFunc(c.ledger.Survivors, func(s Span) bool {
		s.Last = min(s.Last, through[s.Origin])
		all, _ := c.holds(survivorGroup{span: s})
		return s.First <= s.Last && !all
	})
}

// survivorCounter counts the survivors that no peer holds. It reads a compacted ledger once, and after
// that only the blocks of which a part is held.
type survivorCounter struct {
	ledger *compactedLedger
	blocks []survivorBlock
}

// survivorBlock sums up the entries of a compacted ledger from the first up to the end.
type survivorBlock struct {
	first, end int64
	groups     []survivorGroup
}

func (b *survivorBlock) add(g survivorGroup) {
	i := slices.IndexFunc(b.groups, func(other survivorGroup) bool {
		return other.span.Origin == g.span.Origin && other.local == g.local && slices.Equal(other.replicateTo, g.replicateTo)
	})
	if i < 0 {
		b.groups = append(b.groups, g)
		return
	}
	b.groups[i].span.Last, b.groups[i].stats = g.span.Last, b.groups[i].stats.plus(g.stats)
}

// count goes on from where it was if it fails.
func (s *survivorCounter) count(ctx context.Context, service *Service, c *survivorComparison) (total messageStats, err error) {
	if s.ledger != c.ledger {
		*s = survivorCounter{ledger: c.ledger}
	}
	for i, next := 0, int64(0); next < c.count; i++ {
		if i == len(s.blocks) {
			entries, err := c.ledger.read(ctx, service, next, min(next+blockSpan, c.ledger.Entries), survivorBlockBytes)
			if err != nil {
				return messageStats{}, err
			}
			block := survivorBlock{first: next, end: next + int64(len(entries))}
			eachGroup(entries, block.add)
			s.blocks = append(s.blocks, block)
		}
		stats, err := c.countBlock(ctx, service, s.blocks[i])
		if err != nil {
			return messageStats{}, err
		}
		total, next = total.plus(stats), s.blocks[i].end
	}
	return total, nil
}

// eachGroup visits each entry of messages as a group of its own.
func eachGroup(entries []Entry, visit func(survivorGroup)) {
	for i := range entries {
		e := &entries[i]
		if e.Kind != Message {
			continue
		}
		g := survivorGroup{Span{e.Origin, e.Sequence, e.Sequence}, e.Local, e.ReplicateTo, statsOf(e)}
		if e.Surviving != nil {
			g.stats.Messages = 0
			for _, word := range e.Surviving {
				g.stats.Messages += int64(bits.OnesCount64(word))
			}
		}
		visit(g)
	}
}

func (c *survivorComparison) countBlock(ctx context.Context, service *Service, b survivorBlock) (total messageStats, err error) {
	certain := true
	add := func(g survivorGroup) {
		if all, none := c.holds(g); !all {
			total, certain = total.plus(g.stats), certain && none && b.end <= c.count
		}
	}
	for _, g := range b.groups {
		add(g)
	}
	if certain {
		return total, nil
	}
	total = messageStats{}
	for next, end := b.first, min(b.end, c.count); next < end; {
		entries, err := c.ledger.read(ctx, service, next, end, survivorBlockBytes)
		if err != nil {
			return messageStats{}, err
		}
		eachGroup(entries, add)
		next += int64(len(entries))
	}
	return total, nil
}
