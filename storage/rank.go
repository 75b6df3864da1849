package storage

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/geminga-mq/geminga/internal/stored"
)

// Rank is an entry's place in one order that all regions share, whatever order their logs have. An entry ranks
// above every entry that its writer held, even if clocks disagree. Other entries rank by the time of writing.
// Entries of one origin may have the same rank, and then go by their numbers.
type Rank struct {
	Stamp  int64
	Origin Origin
}

// Rank returns the entry's rank. That of an entry with no Stamp is only as good as its writer's clock.
func (e *Entry) Rank() Rank { return Rank{Stamp: cmp.Or(e.Stamp, e.Time), Origin: e.Origin} }

// Compare returns a negative number if r is the lower, and a positive one if it is the higher.
func (r Rank) Compare(other Rank) int {
	return cmp.Or(cmp.Compare(r.Stamp, other.Stamp), r.Origin.Compare(other.Origin))
}

// Compare orders origins by region and incarnation, which says nothing about their age.
func (o Origin) Compare(other Origin) int {
	return cmp.Or(cmp.Compare(o.Region, other.Region), cmp.Compare(o.Incarnation, other.Incarnation))
}

// Clock is the hybrid logical clock that stamps a log's own entries. The zero value has seen no entry.
type Clock struct {
	highest Rank
	// lead is how far, in milliseconds, another region's stamps have been seen to run ahead of this one's time.
	// To keep up with that ranks what is written here above what a lost region wrote earlier and had not sent.
	lead int64
}

// Receive observes a copy as it arrives, and reports whether it ranks below one that came before.
func (c *Clock) Receive(e *Entry, now time.Time) (late bool) {
	if e.Stamp == 0 {
		return false
	}
	c.Observe(e)
	c.lead = max(c.lead, e.Stamp-now.UnixMilli())
	return e.Rank() != c.highest
}

// Observe advances the clock to an entry that the log holds.
func (c *Clock) Observe(e *Entry) {
	if rank := e.Rank(); e.Stamp != 0 && rank.Compare(c.highest) > 0 {
		c.highest = rank
	}
}

// Stamp gives a new entry, which has its Time, a rank above those observed. own is the log's present origin.
func (c *Clock) Stamp(e *Entry, own Origin) {
	stamp := c.highest.Stamp
	if own != c.highest.Origin {
		stamp++
	}
	e.Stamp = max(stamp, e.Time+c.lead)
	c.highest = Rank{Stamp: e.Stamp, Origin: own}
}

// encode returns a snapshot's section: stamp | region | u64 incarnation | lead.
func (c *Clock) encode() []byte {
	if c.highest.Stamp == 0 {
		return nil
	}
	return stored.AppendInt(c.highest.Origin.append(stored.AppendInt(nil, c.highest.Stamp)), c.lead)
}

func (c *Clock) decode(section []byte) error {
	fields := stored.Read(section)
	if stamp := fields.Int(); stamp != 0 {
		*c = Clock{highest: Rank{Stamp: stamp, Origin: readOrigin(&fields)}, lead: fields.Int()}
	}
	return nil
}

// CausalStability tells which entries below a horizon are causally stable: no entry of a lower rank can be stored from the
// horizon on. A peer ranks all that it writes above what it holds. So an entry is stable once every peer holds
// it, and whatever they held by then lies below the horizon or is known to rank higher.
type CausalStability struct {
	// confirmed is, for each origin, the lowest mark among the peers that it is replicated to. An origin that is
	// replicated to none is left out.
	confirmed Marks
	// outstanding are the other origins of which this log or a peer has entries that are not below the horizon.
	outstanding []Origin
	// highest has ranks that those entries are not below.
	highest map[Origin]Rank
	// before has each origin's last entry below the horizon, and seen what its writer held, as far as that has been read.
	before Marks
	seen   map[Origin]Marks
}

// Stability returns what is known now of the entries below a horizon. Highest has the rank
// of the last of those entries, for any origins of which that is known.
func (rp *Replication) Stability(horizon int64, highest map[Origin]Rank) *CausalStability {
	rp.mu.Lock()
	defer rp.mu.Unlock()
	before := rp.summary.sequenceIndex.through(max(horizon, rp.chain.first))
	s := &CausalStability{confirmed: Marks{}, highest: highest, before: before, seen: map[Origin]Marks{}}
	await := func(marks Marks) {
		for origin, mark := range marks.All() {
			if mark > before.Of(origin) && origin != rp.origins.current() && rp.shouldReplicate(rp.origins.current().Region, origin) && !slices.Contains(s.outstanding, origin) {
				s.outstanding = append(s.outstanding, origin)
			}
		}
	}
	await(rp.summary.marks)
	for _, region := range rp.regions {
		theirs := rp.reports[region].Marks
		await(theirs)
		for origin := range rp.summary.marks.All() {
			if lowest, found := s.confirmed.Lookup(origin); rp.shouldReplicate(region, origin) && (!found || theirs.Of(origin) < lowest) {
				s.confirmed.Set(origin, theirs.Of(origin))
			}
		}
	}
	return s
}

// Stable reports whether an entry is stable. One that has no stamp outranks nothing, and so is.
func (s *CausalStability) Stable(e *Entry) bool {
	if e.Stamp == 0 {
		return true
	}
	if mark, owed := s.confirmed.Lookup(e.Origin); owed && mark < e.Sequence {
		return false
	}
	return !slices.ContainsFunc(s.outstanding, func(origin Origin) bool { return s.highest[origin].Compare(e.Rank()) < 0 })
}

// BeyondResend reports whether all that any peer wrote before it held an entry lies below the horizon. No region can
// then bring a part of the entry's message as a resend.
func (s *CausalStability) BeyondResend(ctx context.Context, log *Log, e *Entry) (bool, error) {
	if e.Producer == "" || e.Stamp == 0 || e.Local {
		return true, nil // no resend of it is recognised
	}
	if mark, owed := s.confirmed.Lookup(e.Origin); owed && mark < e.Sequence {
		return false, nil
	}
	for _, origin := range s.outstanding {
		if origin == e.Origin {
			continue
		}
		seen, known := s.seen[origin]
		if !known && s.before.Of(origin) > 0 {
			var err error
			seen, err = log.SeenBy(ctx, log.Sequences.IndexAfter(origin, s.before.Of(origin)-1))
			if err != nil {
				return false, err
			}
			s.seen[origin] = seen
		}
		if seen.Of(e.Origin) < e.Sequence {
			return false, nil
		}
	}
	return true, nil
}
