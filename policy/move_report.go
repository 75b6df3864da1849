package policy

import (
	"fmt"
	"time"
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

func newMoveReport(region string, m Move, stage MoveStage, cause MoveCause) *MoveReport {
	cause.Reason = shorten(cause.Reason)
	return &MoveReport{Move: m, MoveCause: cause, Stage: stage, Region: region, Time: time.Now().UTC()}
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
