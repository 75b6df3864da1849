package e2e

import (
	"encoding/json"
	"strings"
	"testing"
)

func TestBench(t *testing.T) {
	t.Parallel()
	d := up(t, "--regions", "east,west", "--rtt", "40ms")
	east, west := d.in("east"), d.in("west")
	type flow struct {
		Messages      int
		LatencyMillis struct{ P50, Max float64 }
	}
	bench := func(words string) (got struct{ Published, Consumed flow }) {
		t.Helper()
		check(t, json.Unmarshal([]byte(east.command("bench --json "+words, "").succeeds()), &got))
		return got
	}

	got := bench("end-to-end --topics 3 --count 500 --warm-up 1ms")
	check(t, equal("messages", [2]int{got.Published.Messages, got.Consumed.Messages}, [2]int{500, 500}))
	got = bench("consume --count 700")
	check(t, equal("messages", [2]int{got.Published.Messages, got.Consumed.Messages}, [2]int{0, 700}))
	got = bench("cross-region --rate 1000 --duration 100ms --warm-up 0s --to-url " + west.HTTP)
	if got.Consumed.Messages != 100 || got.Consumed.LatencyMillis.P50 < 20 {
		t.Errorf("%+v cannot have crossed the link", got.Consumed)
	}
	if table := east.command("bench publish -n 5 --one-at-a-time --warm-up 0s", "").succeeds(); !strings.Contains(table, "published         5") {
		t.Errorf("got\n%s", table)
	}

	east.command("bench publish --size 6000000", "").fails(1, "too large for the server")
	east.command("bench publish --namespace public/absent", "").fails(1, "cannot create a topic in public/absent")
	east.command("bench cross-region --to-url "+east.HTTP, "").fails(2, "are both in east")
	east.command("bench cross-region --namespace public/default --to-url "+west.HTTP, "").fails(1, "is not replicated from east to west")

	for _, n := range []node{east, west} {
		eventually(t, func() error {
			listed := n.get("/admin/v2/persistent/public/default") + n.get("/admin/v2/persistent/public/global")
			return equal("topics left in "+n.Name, strings.Count(listed, "geminga-bench"), 0)
		})
	}
}
