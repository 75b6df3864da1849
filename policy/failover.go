package policy

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/policy/internal/record"
)

const (
	// One field holds all of a namespace's redirects, so that no merge can combine them into a cycle.
	failoverField = "failover"
	epochPrefix   = "moves/"

	// MaxFailoverEpoch is the highest failover epoch. A higher one would make ledger ids overlap the range of portable
	// message ids, which do not carry an epoch.
	MaxFailoverEpoch = 1<<9 - 1
)

// Move takes a namespace's clients from one region to another.
type Move struct {
	From string `json:"from"`
	To   string `json:"to"`
	// Back marks an undo. From goes on serving, and only the clients that came from To return there.
	Back bool `json:"back,omitempty"`
}

// Failover says where a namespace's clients are sent.
type Failover struct {
	// Redirects maps each region that takes no clients to the region that it sends them to.
	Redirects map[string]string `json:"moved,omitempty"`
	// Handover is the move whose clients are waiting to be handed over, if there is one.
	Handover *Move `json:"under,omitempty"`
	// Forced says that the last move was made without the region that it left.
	Forced bool `json:"forced,omitempty"`
	// LastTarget is the region that the last step gave the clients to, or left them in.
	LastTarget string      `json:"into,omitempty"`
	LastMove   *MoveReport `json:"last,omitempty"`

	// Epochs has each region's failover epoch: the number of the last move into it. The region's message ids carry its
	// epoch, so they are higher than any id that the arriving clients have seen.
	Epochs map[string]int `json:"-"`
	// Term names the one region that serves, if the namespace has the policy autoFailover.
	Term Term `json:"-"`
}

// Home returns the region that serves the clients who ask for this one.
func (f Failover) Home(region string) string {
	if f.Term.Home != "" {
		return f.Term.Home
	}
	for range len(f.Redirects) {
		if next, moved := f.Redirects[region]; moved {
			region = next
		}
	}
	return region
}

func (f Failover) Leaving(region string) bool { return f.Handover != nil && f.Handover.From == region }

// RedirectPending reports whether a region's answer to a lookup is about to change.
func (f Failover) RedirectPending(region string) bool {
	return f.Leaving(region) || f.Handover != nil && f.Handover.To == region && f.Redirects[region] != ""
}

// UnfinishedMove returns the move that has been asked for and has not ended, or nil.
func (f Failover) UnfinishedMove() *Move {
	if f.Handover == nil && f.LastMove != nil && f.LastMove.Stage == CatchingUp {
		return &f.LastMove.Move
	}
	return f.Handover
}

// RegionsRedirectedTo returns the other regions that send their clients to the given one, sorted.
func (f Failover) RegionsRedirectedTo(region string) []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(f.Redirects)), func(from string) bool { return f.Home(from) != region })
}

func (f Failover) requireNoOtherMove(name names.Namespace, m Move) error {
	other := cmp.Or(f.UnfinishedMove(), &m)
	return require(*other == m, "namespace %s is being moved from %s to %s: finish or undo that first", name, other.From, other.To)
}

// Failovers keeps, for each namespace, where its clients are sent and how far its latest move has come. Each step of a
// move is one write, which any node of any region may make.
type Failovers struct {
	store *store
	terms *Terms
}

func (fs *Failovers) Get(name names.Namespace) Failover {
	r, _ := fs.store.find(namespacePath(name))
	return failoverOf(r)
}

// All returns the state of each namespace that has had a move.
func (fs *Failovers) All() map[names.Namespace]Failover {
	all := map[names.Namespace]Failover{}
	for name, r := range fs.store.namespacesWith(failoverField) {
		all[name] = failoverOf(r)
	}
	return all
}

func failoverOf(r record.Record) Failover {
	f := record.Value[Failover](r, failoverField)
	f.applyTerm(termOf(r))
	f.Epochs = countsUnder(r, epochPrefix)
	// A concurrent step that lost the merge may have served the clients in another region, under an epoch as high as
	// this one. So the target's epoch is raised above all others.
	own := f.Epochs[f.LastTarget]
	for region, epoch := range f.Epochs {
		if f.LastTarget != "" && region != f.LastTarget && epoch >= own {
			f.Epochs[f.LastTarget] = max(f.Epochs[f.LastTarget], min(epoch+1, MaxFailoverEpoch))
		}
	}
	return f
}

// RequestMove records a move that is to begin once its target has caught up, so that it goes on if its caller does
// not.
func (fs *Failovers) RequestMove(ctx context.Context, name names.Namespace, m Move, cause MoveCause) error {
	return fs.change(ctx, name, func(f *Failover) error {
		if f.UnfinishedMove() == nil {
			f.LastMove = newMoveReport(fs.store.region, m, CatchingUp, cause)
		}
		return f.requireNoOtherMove(name, m)
	})
}

// BeginMove starts the hand-over: the source takes no more clients while their state is copied to the target.
func (fs *Failovers) BeginMove(ctx context.Context, name names.Namespace, m Move, cause MoveCause) error {
	return fs.change(ctx, name, func(f *Failover) error {
		if err := cmp.Or(f.checkTarget(name, m), f.requireNoOtherMove(name, m)); err != nil || f.Handover != nil {
			return err
		}
		if f.UnfinishedMove() == nil {
			f.LastMove = newMoveReport(fs.store.region, m, CatchingUp, cause)
		}
		f.setStage(HandingOver)
		f.Handover = &m
		f.Forced = false
		f.LastTarget = m.To
		f.raiseEpoch(m.To)
		return nil
	})
}

// FinishMove ends the hand-over, and redirects the source's clients to the target.
func (fs *Failovers) FinishMove(ctx context.Context, name names.Namespace, m Move) error {
	return fs.change(ctx, name, func(f *Failover) error {
		if f.Handover == nil || *f.Handover != m {
			return errcode.Conflict.Errorf("another admin has ended the move of namespace %s from %s to %s: run the command again", name, m.From, m.To)
		}
		f.completeMove(m)
		f.setStage(Done)
		return nil
	})
}

// CancelMove cancels an unfinished move, so the source keeps its clients.
func (fs *Failovers) CancelMove(ctx context.Context, name names.Namespace, cause MoveCause) error {
	return fs.change(ctx, name, func(f *Failover) error {
		if m := f.UnfinishedMove(); m != nil {
			f.LastMove = newMoveReport(fs.store.region, *m, Cancelled, cause)
		}
		if f.Handover != nil {
			f.LastTarget = f.Handover.From
			f.Handover = nil
		}
		return nil
	})
}

// ForceMove redirects the clients without a hand-over. It replaces any unfinished move.
func (fs *Failovers) ForceMove(ctx context.Context, name names.Namespace, m Move, cause MoveCause) error {
	return fs.change(ctx, name, func(f *Failover) error {
		f.completeMove(m)
		f.LastMove = newMoveReport(fs.store.region, m, Done, cause)
		f.Forced = true
		f.LastMove.Forced = true
		f.Term.Forced = true
		f.raiseEpoch(m.To)
		return f.checkTarget(name, m)
	})
}

func (f *Failover) completeMove(m Move) {
	f.Handover = nil
	f.LastTarget = m.To
	f.Term.Number++
	f.Term.Home = m.To
	f.Term.Forced = false
	delete(f.Redirects, m.To)
	if !m.Back {
		f.Redirects = record.WithEntry(f.Redirects, m.From, m.To)
	}
}

func (f *Failover) raiseEpoch(region string) {
	last := highest(f.Epochs)
	f.Epochs = record.WithEntry(f.Epochs, region, max(last, min(last+1, MaxFailoverEpoch)))
}

func (fs *Failovers) change(ctx context.Context, name names.Namespace, change func(*Failover) error) error {
	return fs.store.update(ctx, namespacePath(name), func(r record.Record) (record.Record, error) {
		f := failoverOf(r)
		before := f.Term
		if err := change(&f); err != nil {
			return r, err
		}
		for region, epoch := range f.Epochs {
			r = withCount(r, epochPrefix+region, epoch)
		}
		if before.Home != "" {
			f.Redirects = nil // it follows from the term
			if f.Term.Number != before.Number {
				r = fs.terms.withTerm(r, f.Term)
			}
		}
		// Brokers cancel a move when they are cut off, so another region may have finished it without their knowing.
		// The cancellation is therefore stamped just after the step that it follows, and loses the merge to any step
		// taken since.
		earliest := r.Fields[failoverField].Stamp.Next(fs.store.region)
		fs.store.Clock.Observe(earliest)
		if last := f.LastMove; last != nil && last.Stage == Cancelled && last.Automatic {
			return r.With(failoverField, f, earliest), nil
		}
		return fs.store.setFields(r, fields{failoverField: f}), nil
	})
}

type MoveStage string

// Clients wait only while they are being handed over. The last two stages are ends.
const (
	CatchingUp  MoveStage = "catching up"
	HandingOver MoveStage = "handing over"
	Done        MoveStage = "done"
	Cancelled   MoveStage = "called off"
)

// MoveCause says who changed the course of a move, and why.
type MoveCause struct {
	// By is the role that asked. It is empty without authentication.
	By string `json:"by,omitempty"`
	// Automatic says that nobody asked, and Reason why the brokers acted.
	Automatic bool   `json:"automatic,omitempty"`
	Reason    string `json:"reason,omitempty"`
	// SkipChecks holds for each step of the move, whichever node takes it.
	SkipChecks bool `json:"skipChecks,omitempty"`
}

// MoveReport describes a namespace's latest move. A step changes only its stage, so two regions that take the same
// step write the same value, and their writes do not conflict.
type MoveReport struct {
	Move
	MoveCause
	Stage  MoveStage `json:"stage"`
	Forced bool      `json:"forced,omitempty"`
	// Region and Time say where and when the move was requested, decided or cancelled.
	Region string    `json:"region"`
	Time   time.Time `json:"time"`
}

// Kind is "automatic", "forced" or "planned".
func (r MoveReport) Kind() string {
	switch {
	case r.Automatic:
		return "automatic"
	case r.Forced:
		return "forced"
	}
	return "planned"
}

func (r MoveReport) DescribeCause() string {
	why := r.Kind()
	if r.Stage == Cancelled && !r.Automatic {
		why = "asked for"
	}
	if r.By != "" {
		why += " by " + r.By
	}
	if r.Reason != "" {
		why += ": " + r.Reason
	}
	return why
}

func (r MoveReport) String() string {
	return fmt.Sprintf("from %s to %s, %s (%s)", r.From, r.To, r.Stage, r.DescribeCause())
}

func newMoveReport(region string, m Move, stage MoveStage, cause MoveCause) *MoveReport {
	cause.Reason = shorten(cause.Reason)
	return &MoveReport{Move: m, MoveCause: cause, Stage: stage, Region: region, Time: time.Now().UTC()}
}

// setStage updates the report. A move that a node of version 1 has touched has none.
func (f *Failover) setStage(stage MoveStage) {
	if f.LastMove != nil {
		f.LastMove.Stage = stage
	}
}
