package failover

import (
	"cmp"
	"maps"
	"slices"

	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/policy"
)

type action int

const (
	actionMove    action = iota // the clients have to move
	actionCancel                // the move has begun, but no client has left
	actionConfirm               // they are where they were asked to be
)

// plan is what a request comes to, given where the clients are.
type plan struct {
	action action
	move   policy.Move
}

// planFor works out which clients a request is about, from where they are now.
func planFor(n policy.Namespace, state policy.Failover, r Request) (plan, error) {
	if r.Undo {
		r.From, r.To = moveToUndo(state, r.From, r.To)
	}
	// Under autoFailover, an operator may force a term on the current home too, so that it serves without a majority.
	forcesTerm := r.Force && state.Term.Home != ""
	switch {
	case r.From == "" && r.Undo:
		return plan{}, errcode.Invalid.Errorf("namespace %s has %d moves to undo: name the region whose clients are to come back, with --from", n.Name, len(state.Redirects))
	case r.From == "" || r.To == "" && !r.Undo:
		return plan{}, errcode.Invalid.Errorf("name the two regions, with --from and --to")
	case r.From == r.To && !forcesTerm:
		return plan{}, errcode.Invalid.Errorf("the clients of %.255s cannot move to the same region", r.From)
	}
	for _, region := range []string{r.From, cmp.Or(r.To, r.From)} {
		if !n.ServedIn(region) {
			return plan{}, errcode.Invalid.Errorf("namespace %s is not served in region %.255q", n.Name, region)
		}
	}

	home, unfinished := state.Home(r.From), state.UnfinishedMove()
	p := plan{move: policy.Move{From: home, To: r.To}}
	switch {
	case forcesTerm && (r.Undo && home == r.From || !r.Undo && home == r.To):
		return plan{actionMove, policy.Move{From: home, To: home}}, nil
	case r.Undo && unfinished != nil && unfinished.From == r.From && !unfinished.Back:
		return plan{actionCancel, policy.Move{From: unfinished.To, To: r.From}}, nil
	case r.Undo && home == r.From:
		return plan{actionConfirm, policy.Move{From: r.To, To: r.From}}, nil
	case r.Undo:
		p.move = policy.Move{From: home, To: r.From, Back: true}
	case home == r.To && unfinished != nil && *unfinished == policy.Move{From: home, To: r.From, Back: true}:
		return plan{actionCancel, policy.Move{From: r.From, To: r.To}}, nil
	case home == r.To:
		return plan{actionConfirm, policy.Move{From: r.From, To: r.To}}, nil
	case home != r.From:
		return plan{}, errcode.Invalid.Errorf("the clients of %s are in %s now: move them from there", r.From, home)
	}
	if unfinished != nil && *unfinished != p.move && !r.Force {
		return plan{}, errcode.Invalid.Errorf("namespace %s is being moved from %s to %s: finish or undo that first", n.Name, unfinished.From, unfinished.To)
	}
	if term := state.Term; term.Home != "" && !slices.Contains(term.Regions, p.move.To) {
		return plan{}, errcode.Invalid.Errorf("the policy autoFailover of namespace %s names %v: add %s to it first", n.Name, term.Regions, p.move.To)
	}
	return p, nil
}

// moveToUndo returns the regions of the move that an undo means. It may name them either way round, or not at all.
func moveToUndo(state policy.Failover, from, to string) (string, string) {
	moves := maps.Clone(state.Redirects)
	if unfinished := state.UnfinishedMove(); unfinished != nil && !unfinished.Back {
		moves = map[string]string{unfinished.From: unfinished.To}
	} else if state.Term.Home != "" {
		// However many moves it took, the way back leads to the policy's first region.
		return cmp.Or(from, state.Term.Regions[0]), to
	}
	switch {
	case from == "" && to == "" && len(moves) == 1:
		from = slices.Collect(maps.Keys(moves))[0]
		return from, moves[from]
	case moves[from] == "" && moves[to] != "" && (from == "" || moves[to] == from):
		return to, moves[to]
	}
	return from, to
}
