package storage

import (
	"cmp"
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

func (*Clock) forget(horizon) {}
