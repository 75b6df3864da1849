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
	CalledOff   MoveStage = "called off"
)

// Cause says who changed the course of a move, and why.
type Cause struct {
	// By is the role that asked. It is empty without authentication.
	By string `json:"by,omitempty"`
	// Automatic says that nobody asked, and Reason why the brokers acted.
	Automatic bool   `json:"automatic,omitempty"`
	Reason    string `json:"reason,omitempty"`
	// SkipChecks holds for each step of the move, whichever node takes it.
	SkipChecks bool `json:"skipChecks,omitempty"`
}

// MoveReport tells of a namespace's latest move. Its stage advances with no other change, so two regions
// that take the same step write the same value, and their writes do not conflict.
type MoveReport struct {
	Move
	Cause
	Stage  MoveStage `json:"stage"`
	Forced bool      `json:"forced,omitempty"`
	// Region and Time say where and when the move was asked for, decided or called off.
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

// Why names the cause in a few words.
func (r MoveReport) Why() string {
	why := r.Kind()
	if r.Stage == CalledOff && !r.Automatic {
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
	return fmt.Sprintf("from %s to %s, %s (%s)", r.From, r.To, r.Stage, r.Why())
}

func (c *Catalog) report(m Move, stage MoveStage, cause Cause) *MoveReport {
	if len(cause.Reason) > maxTextLength {
		cause.Reason = strings.ToValidUTF8(cause.Reason[:maxTextLength], "") + "…"
	}
	return &MoveReport{Move: m, Cause: cause, Stage: stage, Region: c.region, Time: time.Now().UTC()}
}

// at returns the report with another stage. A move that a node of version 1 has touched has no report.
func (r *MoveReport) at(stage MoveStage) *MoveReport {
	if r == nil {
		return nil
	}
	next := *r
	next.Stage = stage
	return &next
}

// Unfinished returns the move that has been asked for and has not ended, or nil.
func (f Failover) Unfinished() *Move {
	if f.Under == nil && f.Last != nil && f.Last.Stage == CatchingUp {
		return &f.Last.Move
	}
	return f.Under
}

// SentTo returns the other regions that send their clients to one, sorted.
func (f Failover) SentTo(region string) []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(f.Moved)), func(from string) bool { return f.Home(from) != region })
}

// AskMove notes a move that is to begin once its target has caught up, so that it outlasts its caller.
func (c *Catalog) AskMove(ctx context.Context, name names.Namespace, m Move, cause Cause) error {
	return c.changeFailover(ctx, name, func(f *Failover) error {
		if f.Unfinished() == nil {
			f.Last = c.report(m, CatchingUp, cause)
		}
		return f.requireOnly(name, m)
	})
}

// requireOnly refuses a move while another is unfinished.
func (f Failover) requireOnly(name names.Namespace, m Move) error {
	other := cmp.Or(f.Unfinished(), &m)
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
