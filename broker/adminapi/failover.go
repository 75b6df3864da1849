package adminapi

import (
	"fmt"

	"github.com/geminga-mq/geminga/policy"
)

type MoveRequest struct {
	From string `json:"from"`
	To   string `json:"to"`
	// Undo brings back the clients of From. It needs no regions if the namespace has one move to undo.
	Undo bool `json:"undo"`
	// Force moves the clients without the region that has them.
	Force      bool `json:"force"`
	DryRun     bool `json:"dryRun"`
	SkipChecks bool `json:"skipChecks"`
	// Follow asks for the progress of a move that an earlier step began, and never begins a new one. From and To are
	// those of that step's MoveProgress.
	Follow bool `json:"follow,omitempty"`
	// By is the caller's role.
	By string `json:"-"`
}

type MoveStage string

// A move in CatchingUp or HandingOver goes on when the caller asks again. The other stages are final.
const (
	Refused     MoveStage = "refused"
	Ready       MoveStage = "ready" // in a dry run
	CatchingUp  MoveStage = "catching up"
	HandingOver MoveStage = "handing over"
	Done        MoveStage = "done"
)

// MoveProgress is the outcome of one step.
type MoveProgress struct {
	// The clients go from one to the other, so an undo has them the other way round.
	From   string    `json:"from,omitempty"`
	To     string    `json:"to,omitempty"`
	Stage  MoveStage `json:"stage"`
	Detail string    `json:"detail"`
	Checks []Check   `json:"checks,omitempty"`
	// Unfinished says that the move goes on by itself, and that the next request should only follow it.
	Unfinished bool `json:"unfinished,omitempty"`
}

// Check is one thing that is looked at before clients are moved.
type Check struct {
	Name   string      `json:"name"`
	Result CheckResult `json:"result"`
	Detail string      `json:"detail"`
}

type CheckResult string

// Only a check that has failed stops a move.
const (
	Passed  CheckResult = "ok"
	Warning CheckResult = "warning"
	Failed  CheckResult = "failed"
)

// FailoverSummary tells an operator where a namespace's clients are, and why.
type FailoverSummary struct {
	Namespace string `json:"namespace"`
	// Home is the region that serves the clients who ask this one.
	Home string             `json:"home"`
	Last *policy.MoveReport `json:"last,omitempty"`
	// Why is the cause of the last move, in words.
	Why     string `json:"why,omitempty"`
	Waiting bool   `json:"waiting,omitempty"` // the clients are being handed over

	// Automatic says that the namespace has the policy autoFailover, which the rest is about.
	Automatic    bool `json:"automatic,omitempty"`
	MajorityLost bool `json:"majorityLost,omitempty"`
	HomeSilent   bool `json:"homeSilent,omitempty"`
	Unprotected  bool `json:"unprotected,omitempty"` // no region could take over from the home

	Problems []string `json:"-"`
}

func (s *FailoverSummary) AddProblem(format string, args ...any) {
	s.Problems = append(s.Problems, fmt.Sprintf(format, args...))
}
