package replicator

import (
	"testing"

	"github.com/geminga-mq/geminga/storage"
)

func TestADuplicateIsConfirmedByThePeersThatHoldItsOriginal(t *testing.T) {
	origin := storage.Origin{Region: "a", Incarnation: 1}
	at := func(number uint64) storage.Marks { return storage.MarkOf(origin, number) }
	for name, c := range map[string]struct {
		audience    []string
		a, c        peerMark
		held, never bool
	}{
		"its origin holds it":             {a: peerMark{allMarks: at(7)}, c: peerMark{allMarks: at(6)}, held: true},
		"its origin is away":              {a: peerMark{allMarks: at(7), linkDown: true}, c: peerMark{allMarks: at(6)}},
		"a third region holds it":         {a: peerMark{linkDown: true}, c: peerMark{allMarks: at(7)}, held: true},
		"the region on its list lacks it": {audience: []string{"c"}, a: peerMark{allMarks: at(7)}, c: peerMark{allMarks: at(6)}},
		"that one has passed over it":     {audience: []string{"c"}, a: peerMark{allMarks: at(9)}, c: peerMark{allMarks: at(9), allGapEnds: at(8)}, never: true},
	} {
		c.a.region, c.c.region = "a", "c"
		held, err := PeerMarks{c.a, c.c}.Confirm(PendingReceipt{Duplicate: true, ReplicateTo: c.audience, Copies: at(7)}, 1)
		if held != c.held || (err != nil) != c.never {
			t.Errorf("%s: got %v and %v", name, held, err)
		}
	}
}
