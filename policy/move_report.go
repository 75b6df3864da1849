package policy

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/geminga-mq/geminga/internal/names"
)

// MoveStage says how far a move has come.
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

// DescribeCause names the cause in a few words.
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

func (c *Catalog) newMoveReport(m Move, stage MoveStage, cause MoveCause) *MoveReport {
	if len(cause.Reason) > maxTextLength {
		cause.Reason = strings.ToValidUTF8(cause.Reason[:maxTextLength], "") + "…"
	}
	return &MoveReport{Move: m, MoveCause: cause, Stage: stage, Region: c.region, Time: time.Now().UTC()}
}

// withStage returns the report with another stage. A move that a node of version 1 has touched has no report.
func (r *MoveReport) withStage(stage MoveStage) *MoveReport {
	if r == nil {
		return nil
	}
	next := *r
	next.Stage = stage
	return &next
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

// RequestMove records a move that is to begin once its target has caught up, so that it goes on if its caller does
// not.
func (c *Catalog) RequestMove(ctx context.Context, name names.Namespace, m Move, cause MoveCause) error {
	return c.changeFailover(ctx, name, func(f *Failover) error {
		if f.UnfinishedMove() == nil {
			f.LastMove = c.newMoveReport(m, CatchingUp, cause)
		}
		return f.requireNoOtherMove(name, m)
	})
}

// requireNoOtherMove refuses a move while another is unfinished.
func (f Failover) requireNoOtherMove(name names.Namespace, m Move) error {
	other := cmp.Or(f.UnfinishedMove(), &m)
	return require(*other == m, "namespace %s is being moved from %s to %s: finish or undo that first", name, other.From, other.To)
}

// Failovers returns the state of each namespace that has had a move.
func (c *Catalog) Failovers() map[names.Namespace]Failover {
	all := map[names.Namespace]Failover{}
	for _, tenant := range c.Tenants() {
		for _, name := range c.Namespaces(tenant) {
			if r, _ := c.findNamespace(name); r.Fields[failoverField].Value != nil {
				all[name] = failoverOf(r)
			}
		}
	}
	return all
}
