package failover

import (
	"slices"
	"strings"
	"testing"

	"github.com/geminga-mq/geminga/broker/internal/dispatch"
	"github.com/geminga-mq/geminga/broker/internal/topic"
	"github.com/geminga-mq/geminga/policy"
)

func TestEachCheckFindsItsFault(t *testing.T) {
	type pair struct {
		*view
		here, there *topic.Standing
	}
	for _, c := range []struct {
		check  string
		result Result
		words  string
		spoil  func(pair)
	}{
		{"", Passed, "", func(pair) {}},
		{"link", Failed, "no brokerServiceUrlTls", func(p pair) { p.regions[0].PulsarTLS = "pulsar+ssl://a" }},
		{"link", Failed, "no majority", func(p pair) { p.target.NoMajority = true }},
		{"backlog", Failed, "its disks are full", func(p pair) { p.here.Level, p.here.Waiting = false, "its disks are full" }},
		{"history", Failed, "no longer keeps", func(p pair) { p.there.Released = map[string]uint64{"a/1": 6} }},
		{"subscriptions", Failed, "a and c each have", func(p pair) { p.others = map[string]answer{"c": {Topics: map[string]topic.Standing{"t": *p.here}}} }},
		{"clients", Failed, "Exclusive consumer", func(p pair) {
			p.there.Clients = []topic.Attached{{Subscription: "s", Mode: dispatch.Exclusive, Sole: true}}
		}},
		{"clients", Failed, "would be fenced", func(p pair) { p.here.Clients[0].Sole, p.there.Legacy.Epoch = true, 2 }},
		{"clients", Warning, "1 reader will be closed", func(p pair) { p.here.Clients[1].Reader, p.older = true, true }},
		{"", Passed, "", func(p pair) { p.here.Clients[1].Reader, p.here.Terminated = true, true }},
		{"clients", Failed, "room for no further move", func(p pair) { p.moves, p.older = policy.MaxMoves, true }},
		{"", Passed, "", func(p pair) { p.moves = policy.MaxMoves }},
		{"permissions", Failed, "it takes no tokens", func(p pair) { p.target.Unwelcome = []string{"it takes no tokens"} }},
		{"permissions", Warning, "a key that b lacks", func(p pair) { p.source.KeyPrints, p.target.KeyPrints = []string{"x"}, []string{"y"} }},
		{"schemas", Failed, "lacks a schema", func(p pair) { p.here.Schemas = []int64{7} }},
		{"history", Warning, "not been compacted in b", func(p pair) { p.here.Compacted = true }},
		{"clients", Warning, "not terminated in b", func(p pair) { p.here.Terminated, p.older = true, true }},
		{"clients", Failed, "would be closed", func(p pair) { p.here.Terminated, p.there.Clients = true, []topic.Attached{{Producer: "native"}} }},
		{"receipts", Failed, "lower the policy", func(p pair) { p.here.RemoteAcks, p.here.Unconfirmed = 1, true }},
		{"receipts", Failed, "reaches 1 of the 2", func(p pair) { p.there.RemoteAcks, p.there.Reachable = 2, []string{"a"} }},
		{"receipts", Warning, "only while a is up", func(p pair) { p.there.RemoteAcks, p.there.Reachable = 1, []string{"a"} }},
		{"quotas", Failed, "takes 1 producers, and would have 2", func(p pair) {
			p.there.Room.Producers, p.there.Clients = 1, []topic.Attached{{Producer: "native"}}
		}},
	} {
		v := view{Move: policy.Move{From: "a", To: "b"}, regions: [2]policy.Region{{Pulsar: "pulsar://a"}, {Pulsar: "pulsar://b"}}}
		here := topic.Standing{
			Copied: true, Level: true, Clients: []topic.Attached{{Producer: "p"}, {Subscription: "s", Mode: dispatch.Shared}},
			Subscriptions: map[string]topic.SubscriptionStanding{"s": {Passed: map[string]uint64{"a/1": 5}}},
		}
		there := topic.Standing{Released: map[string]uint64{"a/1": 5}}
		c.spoil(pair{&v, &here, &there})
		v.source.Topics, v.target.Topics = map[string]topic.Standing{"t": here}, map[string]topic.Standing{"t": there}

		found := slices.DeleteFunc(v.checks(), func(c Check) bool { return c.Result == Passed })
		if c.result == Passed && len(found) == 0 {
			continue
		}
		if len(found) != 1 || found[0].Name != c.check || found[0].Result != c.result || !strings.Contains(found[0].Detail, c.words) {
			t.Errorf("got %v, want only %s %s with %q", found, c.check, c.result, c.words)
		}
	}
}
