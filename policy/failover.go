package policy

import (
	"cmp"
	"context"
	"maps"
	"strings"

	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/policy/internal/record"
)

const (
	// One field holds all of a namespace's moves, so that no merge can send clients round in a circle.
	failoverField = "failover"
	movesPrefix   = "moves/"

	// MaxMoves is where the count of moves stops. A higher one would put positions above portable message ids, which need no count.
	MaxMoves = 1<<9 - 1
)

// Move takes a namespace's clients from one region to another.
type Move struct {
	From string `json:"from"`
	To   string `json:"to"`
	// Back leaves From open, so that only the clients that came from To leave it.
	Back bool `json:"back,omitempty"`
}

// Failover says where a namespace's clients are sent.
type Failover struct {
	// Moved has, for each region that takes no clients, the region that it sends them to.
	Moved map[string]string `json:"moved,omitempty"`
	// Under is the move that has begun and not ended, if there is one.
	Under *Move `json:"under,omitempty"`
	// Forced says that the last move was made without the region that it left.
	Forced bool `json:"forced,omitempty"`
	// Into is the region that the last step gave the clients to, or left them in.
	Into string `json:"into,omitempty"`
	// Last tells of the latest move.
	Last *MoveReport `json:"last,omitempty"`

	// Counts has the number of the last move into each region. Its message ids carry that number, which
	// makes them higher than any that the clients who came with the move have seen.
	Counts map[string]int `json:"-"`
	// Term names the one region that serves, if the namespace has the policy autoFailover.
	Term Term `json:"-"`
}

// Home returns the region that serves the clients who ask for this one.
func (f Failover) Home(region string) string {
	if f.Term.Home != "" {
		return f.Term.Home
	}
	for range len(f.Moved) {
		if next, moved := f.Moved[region]; moved {
			region = next
		}
	}
	return region
}

// Leaving reports whether a region's clients are being moved out.
func (f Failover) Leaving(region string) bool { return f.Under != nil && f.Under.From == region }

// Unsettled reports whether a region's answer to a lookup is about to change.
func (f Failover) Unsettled(region string) bool {
	return f.Leaving(region) || f.Under != nil && f.Under.To == region && f.Moved[region] != ""
}

// Failover returns where a namespace's clients are sent.
func (c *Catalog) Failover(name names.Namespace) Failover {
	r, _ := c.findNamespace(name)
	return failoverOf(r)
}

func failoverOf(r record.Record) Failover {
	f := record.Value[Failover](r, failoverField)
	f.underTerm(termOf(r))
	for name, count := range r.Counts {
		if region, ok := strings.CutPrefix(name, movesPrefix); ok {
			if f.Counts == nil {
				f.Counts = map[string]int{}
			}
			f.Counts[region] = count
		}
	}
	// A step that lost to this one in a merge may have served the clients elsewhere first, under a count as high.
	own := f.Counts[f.Into]
	for region, count := range f.Counts {
		if f.Into != "" && region != f.Into && count >= own {
			f.Counts[f.Into] = max(f.Counts[f.Into], min(count+1, MaxMoves))
		}
	}
	return f
}

// BeginMove has a region take no more clients, while what they need is handed over.
func (c *Catalog) BeginMove(ctx context.Context, name names.Namespace, m Move, cause Cause) error {
	return c.changeFailover(ctx, name, func(f *Failover) error {
		if err := cmp.Or(f.checkTarget(name, m), f.requireOnly(name, m)); err != nil || f.Under != nil {
			return err
		}
		if f.Unfinished() == nil {
			f.Last = c.report(m, CatchingUp, cause)
		}
		f.Last = f.Last.at(HandingOver)
		f.Under, f.Forced, f.Into = &m, false, m.To
		f.count(m.To)
		return nil
	})
}

// FinishMove sends the clients on.
func (c *Catalog) FinishMove(ctx context.Context, name names.Namespace, m Move) error {
	return c.changeFailover(ctx, name, func(f *Failover) error {
		if f.Under == nil || *f.Under != m {
			return refuse(ErrInUse, "another admin has ended the move of namespace %s from %s to %s: run the command again", name, m.From, m.To)
		}
		f.arrive(m)
		f.Last = f.Last.at(Done)
		return nil
	})
}

// CancelMove lets a region keep the clients that it was about to send on.
func (c *Catalog) CancelMove(ctx context.Context, name names.Namespace, cause Cause) error {
	return c.changeFailover(ctx, name, func(f *Failover) error {
		if m := f.Unfinished(); m != nil {
			f.Last = c.report(*m, CalledOff, cause)
		}
		if f.Under != nil {
			f.Under, f.Into = nil, f.Under.From
		}
		return nil
	})
}

// ForceMove sends clients on with nothing handed over, in place of any move that is under way.
func (c *Catalog) ForceMove(ctx context.Context, name names.Namespace, m Move, cause Cause) error {
	return c.changeFailover(ctx, name, func(f *Failover) error {
		f.arrive(m)
		f.Last = c.report(m, Done, cause)
		f.Forced, f.Last.Forced, f.Term.Forced = true, true, true
		f.count(m.To)
		return f.checkTarget(name, m)
	})
}

func (f *Failover) arrive(m Move) {
	f.Under, f.Into = nil, m.To
	f.Term.Number, f.Term.Home, f.Term.Forced = f.Term.Number+1, m.To, false
	delete(f.Moved, m.To)
	if !m.Back {
		f.Moved[m.From] = m.To
	}
}

func (f *Failover) count(region string) {
	last := 0
	for _, count := range f.Counts {
		last = max(last, count)
	}
	f.Counts[region] = max(last, min(last+1, MaxMoves))
}

func (c *Catalog) changeFailover(ctx context.Context, name names.Namespace, change func(*Failover) error) error {
	return c.write(ctx, func() (record.Record, error) {
		r, err := c.findNamespace(name)
		if err != nil {
			return r, err
		}
		held := failoverOf(r)
		f := Failover{Moved: map[string]string{}, Under: held.Under, Forced: held.Forced, Into: held.Into, Last: held.Last, Counts: map[string]int{}, Term: held.Term}
		maps.Copy(f.Moved, held.Moved)
		maps.Copy(f.Counts, held.Counts)
		if err := change(&f); err != nil {
			return r, err
		}
		counts := map[string]int{}
		maps.Copy(counts, r.Counts)
		for region, count := range f.Counts {
			counts[movesPrefix+region] = count
		}
		r.Counts = counts
		if held.Term.Home != "" {
			f.Moved = nil // it follows from the term
			if f.Term.Number != held.Term.Number {
				r = c.withTerm(r, f.Term)
			}
		}
		// Brokers call a move off when they are cut off, so the clients may have been sent on without their knowing.
		// Stamped just after the step that it follows, that yields to every other step taken since.
		earliest := r.Fields[failoverField].Stamp.Next(c.region)
		c.records.Clock.Observe(earliest)
		if last := f.Last; last != nil && last.Stage == CalledOff && last.Automatic {
			return r.With(failoverField, f, earliest), nil
		}
		return c.set(r, fields{failoverField: f}), nil
	})
}
