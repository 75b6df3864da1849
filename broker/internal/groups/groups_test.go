package groups

import (
	"log/slog"
	"testing"
	"time"

	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/cluster/regiontest"
)

func start(t *testing.T, node *cluster.Node, grace time.Duration) *Coordinator {
	c, err := Start(t.Context(), node, grace, slog.New(slog.DiscardHandler))
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(c.Close)
	return c
}

type consumer struct {
	*Member
	t      *testing.T
	shares chan Share
}

func join(t *testing.T, c *Coordinator, group, name string) consumer {
	shares := make(chan Share, 100)
	m, err := c.Join(Group{Topic: "t", Name: group}, name, func(s Share) { shares <- s })
	if err != nil {
		t.Fatal(err)
	}
	return consumer{m, t, shares}
}

func (c consumer) gets(want Share) consumer {
	c.t.Helper()
	select {
	case got := <-c.shares:
		if got != want {
			c.t.Fatalf("%s gets %+v, want %+v", c.record.Member, got, want)
		}
	case <-time.After(time.Minute):
		c.t.Fatalf("%s never gets %+v", c.record.Member, want)
	}
	return c
}

func TestMembersShareAndKeepTheirPlaces(t *testing.T) {
	c := start(t, regiontest.Node(t), time.Hour)
	b := join(t, c, "g", "b").gets(Share{0, 1})
	join(t, c, "another", "a").gets(Share{0, 1})
	a := join(t, c, "g", "a").gets(Share{0, 2})
	b.gets(Share{1, 2})

	// Neither a break nor a second connection moves the other's share.
	a.Disconnect()
	a = join(t, c, "g", "a").gets(Share{0, 2})
	join(t, c, "g", "a").gets(Share{0, 2})
	a.gets(Share{})
	last := join(t, c, "g", "c").gets(Share{2, 3})
	b.gets(Share{1, 3})
	last.Leave()
	b.gets(Share{1, 2})
}

func TestMembersThatDoNotComeBackLoseTheirShares(t *testing.T) {
	node := regiontest.Node(t)
	c := start(t, node, 10*time.Millisecond)
	a := join(t, c, "g", "a").gets(Share{0, 1})
	for key, of := range map[string]string{"before-a-restart": node.Self().Name, "removed": "no-such-node"} {
		left := cluster.Record{Key: prefix + key, Value: format.Marshal(record{Group: Group{Topic: "t", Name: "old"}, Member: key, Node: of})}
		if _, err := node.Store().Commit(t.Context(), cluster.Change{Puts: []cluster.Record{left}}); err != nil {
			t.Fatal(err)
		}
	}
	b := join(t, c, "g", "b").gets(Share{1, 2})
	a.Disconnect()
	b.gets(Share{0, 1}).Leave()
	for deadline := time.Now().Add(time.Minute); ; time.Sleep(10 * time.Millisecond) {
		if left, err := node.Store().List(t.Context(), prefix); err == nil && len(left) == 0 {
			return
		} else if time.Now().After(deadline) {
			t.Fatalf("%d records are left: %v", len(left), err)
		}
	}
}

func TestTheMembersOfADeadNodeHaveNoShare(t *testing.T) {
	shares := sharesOf(map[string]record{"1": {Member: "a", Node: "dead"}, "2": {Member: "b", Node: "up"}}, func(node string) bool { return node == "dead" })
	if len(shares) != 1 || shares["2"] != (Share{0, 1}) {
		t.Errorf("got %v", shares)
	}
}
