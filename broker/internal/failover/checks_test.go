package failover

import (
	"slices"
	"strings"
	"testing"

	"github.com/geminga-mq/geminga/broker/internal/dispatch"
	"github.com/geminga-mq/geminga/policy"
)

func TestEachCheckFindsItsFault(t *testing.T) {
	type pair struct {
		*preflight
		here, there *topicStatus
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
		{"backlog", Failed, "its disks are full", func(p pair) { p.here.CaughtUp, p.here.Waiting = false, "its disks are full" }},
		{"history", Failed, "no longer keeps", func(p pair) { p.there.Released = map[string]uint64{"a/1": 6} }},
		{"subscriptions", Failed, "a and c each have", func(p pair) {
			p.others = map[string]regionState{"c": {Topics: map[string]topicStatus{"t": *p.here}}}
		}},
		{"clients", Failed, "Exclusive consumer", func(p pair) {
			p.there.Clients = []attachedClient{{Subscription: "s", Mode: dispatch.Exclusive, Exclusive: true}}
		}},
		{"clients", Failed, "would be fenced", func(p pair) { p.here.Clients[0].Exclusive, p.there.ProducerState.Epoch = true, 2 }},
		{"clients", Warning, "1 reader will be closed", func(p pair) { p.here.Clients[1].Reader, p.hasVersion1 = true, true }},
		{"", Passed, "", func(p pair) { p.here.Clients[1].Reader, p.here.Terminated = true, true }},
		{"clients", Failed, "room for no further move", func(p pair) { p.sourceEpoch, p.hasVersion1 = policy.MaxFailoverEpoch, true }},
		{"", Passed, "", func(p pair) { p.sourceEpoch = policy.MaxFailoverEpoch }},
		{"permissions", Failed, "it takes no tokens", func(p pair) { p.target.Unauthorized = []string{"it takes no tokens"} }},
		{"permissions", Warning, "a key that b lacks", func(p pair) { p.source.KeyFingerprints, p.target.KeyFingerprints = []string{"x"}, []string{"y"} }},
		{"schemas", Failed, "lacks a schema", func(p pair) { p.here.Schemas = []int64{7} }},
		{"history", Warning, "not been compacted in b", func(p pair) { p.here.Compacted = true }},
		{"clients", Warning, "not terminated in b", func(p pair) { p.here.Terminated, p.hasVersion1 = true, true }},
		{"clients", Failed, "would be closed", func(p pair) { p.here.Terminated, p.there.Clients = true, []attachedClient{{Producer: "native"}} }},
		{"receipts", Failed, "lower the policy", func(p pair) { p.here.RemoteAcks, p.here.Unconfirmed = 1, true }},
		{"receipts", Failed, "reaches 1 of the 2", func(p pair) { p.there.RemoteAcks, p.there.Reachable = 2, []string{"a"} }},
		{"receipts", Warning, "only while a is up", func(p pair) { p.there.RemoteAcks, p.there.Reachable = 1, []string{"a"} }},
		{"quotas", Failed, "takes 1 producers, and would have 2", func(p pair) {
			p.there.Limits.Producers, p.there.Clients = 1, []attachedClient{{Producer: "native"}}
		}},
	} {
		v := preflight{Move: policy.Move{From: "a", To: "b"}, regions: [2]policy.Region{{Pulsar: "pulsar://a"}, {Pulsar: "pulsar://b"}}}
		here := topicStatus{
			Replicated: true, CaughtUp: true, Clients: []attachedClient{{Producer: "p"}, {Subscription: "s", Mode: dispatch.Shared}},
			Subscriptions: map[string]subscriptionStatus{"s": {Passed: map[string]uint64{"a/1": 5}}},
		}
		there := topicStatus{Released: map[string]uint64{"a/1": 5}}
		c.spoil(pair{&v, &here, &there})
		v.source.Topics, v.target.Topics = map[string]topicStatus{"t": here}, map[string]topicStatus{"t": there}

		found := slices.DeleteFunc(v.checks(), func(c Check) bool { return c.Result == Passed })
		if c.result == Passed && len(found) == 0 {
			continue
		}
		if len(found) != 1 || found[0].Name != c.check || found[0].Result != c.result || !strings.Contains(found[0].Detail, c.words) {
			t.Errorf("got %v, want only %s %s with %q", found, c.check, c.result, c.words)
		}
	}
}
