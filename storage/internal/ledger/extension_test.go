package ledger

import (
	"errors"
	"fmt"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/geminga-mq/geminga/storage/internal/bookie"
)

// Extending keeps every member, adds only fit and allowed bookies of other nodes, takes all it may, and then rests.
func TestExtendingALedger(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		copies := rapid.SampledFrom([]int{1, 3, 5}).Draw(t, "copies")
		s, l := bookieSnapshot{quorum: Quorum{Write: copies, Ack: copies/2 + 1}}, Ledger{State: Closed, Members: []bookie.ID{"gone/disk"}}
		barred, spare := map[string]bool{}, map[bookie.ID]bool{}
		for i := range rapid.IntRange(1, 7).Draw(t, "bookies") {
			node := fmt.Sprint("node-", i)
			c := bookieStatus{registration: registration{ID: bookie.ID(node + "/disk"), Rack: rapid.SampledFrom([]string{"a", "b"}).Draw(t, "rack")}}
			switch rapid.SampledFrom([]string{"spare", "member", "wiped member", "unfit", "barred"}).Draw(t, node) {
			case "spare":
				spare[c.ID] = true
			case "member":
				l.Members = append(l.Members, c.ID)
			case "wiped member":
				l.Members = append(l.Members, bookie.ID(node+"/former"))
			case "unfit":
				c.problem = errors.New("it is down")
			case "barred":
				barred[node] = true
			}
			s.bookies = append(s.bookies, c)
		}
		s = s.withPolicy(Placement{AckQuorum: rapid.IntRange(0, 3).Draw(t, "policy"), Bookies: func(node string) bool { return !barred[node] }})
		wanted := func(l Ledger) int {
			if l.Copies > 0 {
				return l.Copies
			}
			return copies
		}

		had := len(l.Members)
		got, _ := s.extend(l, wanted(l))
		if !slices.Equal(got.Members[:had], l.Members) || len(got.Members) != max(had, min(s.quorum.Write, had+len(spare))) {
			t.Fatalf("%v became %v, with %d wanted and %d spare", l.Members, got.Members, s.quorum.Write, len(spare))
		}
		for _, added := range got.Members[had:] {
			if !spare[added] {
				t.Fatalf("%s was added", added)
			}
			delete(spare, added)
		}
		if short := len(got.Members) < s.quorum.Write; short != (len(got.Members) < wanted(got)) {
			t.Fatalf("%+v misleads other nodes, with %d wanted", got, s.quorum.Write)
		}
		if again, changed := s.extend(got, wanted(got)); changed {
			t.Fatalf("%+v was changed again, to %+v", got, again)
		}
	})
}
