package failover

import (
	"slices"
	"strings"
	"testing"

	"github.com/geminga-mq/geminga/broker/adminapi"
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
		result adminapi.CheckResult
		words  string
		spoil  func(pair)
	}{
		{"", adminapi.Passed, "", func(pair) {}},
		{"link", adminapi.Failed, "no brokerServiceUrlTls", func(p pair) { p.regions[0].PulsarTLS = "pulsar+ssl://a" }},
		{"link", adminapi.Failed, "no majority", func(p pair) { p.target.NoMajority = true }},
		{"backlog", adminapi.Failed, "its disks are full", func(p pair) { p.here.CaughtUp, p.here.Waiting = false, "its disks are full" }},
		{"history", adminapi.Failed, "no longer keeps", func(p pair) { p.there.Released = map[string]uint64{"a/1": 6} }},
		{"subscriptions", adminapi.Failed, "a and c each have", func(p pair) {
			p.others = map[string]regionState{"c": {Topics: map[string]topicStatus{"t": *p.here}}}
		}},
		{"clients", adminapi.Failed, "Exclusive consumer", func(p pair) {
			p.there.Clients = []attachedClient{{Subscription: "s", Mode: dispatch.Exclusive, Exclusive: true}}
		}},
		{"clients", adminapi.Failed, "would be fenced", func(p pair) { p.here.Clients[0].Exclusive, p.there.ProducerState.Epoch = true, 2 }},
		{"clients", adminapi.Warning, "1 reader will be closed", func(p pair) { p.here.Clients[1].Reader, p.hasVersion1 = true, true }},
		{"", adminapi.Passed, "", func(p pair) { p.here.Clients[1].Reader, p.here.Terminated = true, true }},
		{"clients", adminapi.Failed, "room for no further move", func(p pair) { p.sourceEpoch, p.hasVersion1 = policy.MaxFailoverEpoch, true }},
		{"", adminapi.Passed, "", func(p pair) { p.sourceEpoch = policy.MaxFailoverEpoch }},
		{"permissions", adminapi.Failed, "it takes no tokens", func(p pair) { p.target.Unauthorized = []string{"it takes no tokens"} }},
		{"permissions", adminapi.Warning, "a key that b lacks", func(p pair) { p.source.KeyFingerprints, p.target.KeyFingerprints = []string{"x"}, []string{"y"} }},
		{"schemas", adminapi.Failed, "lacks a schema", func(p pair) { p.here.Schemas = []int64{7} }},
		{"history", adminapi.Warning, "not been compacted in b", func(p pair) { p.here.Compacted = true }},
		{"clients", adminapi.Warning, "not terminated in b", func(p pair) { p.here.Terminated, p.hasVersion1 = true, true }},
		{"clients", adminapi.Failed, "would be closed", func(p pair) { p.here.Terminated, p.there.Clients = true, []attachedClient{{Producer: "native"}} }},
		{"receipts", adminapi.Failed, "lower the policy", func(p pair) { p.here.RemoteAcks, p.here.Unconfirmed = 1, true }},
		{"receipts", adminapi.Failed, "reaches 1 of the 2", func(p pair) { p.there.RemoteAcks, p.there.Reachable = 2, []string{"a"} }},
		{"receipts", adminapi.Warning, "only while a is up", func(p pair) { p.there.RemoteAcks, p.there.Reachable = 1, []string{"a"} }},
		{"quotas", adminapi.Failed, "takes 1 producer, and would have 2", func(p pair) {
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

		found := slices.DeleteFunc(v.checks(), func(c adminapi.Check) bool { return c.Result == adminapi.Passed })
		if c.result == adminapi.Passed && len(found) == 0 {
			continue
		}
		if len(found) != 1 || found[0].Name != c.check || found[0].Result != c.result || !strings.Contains(found[0].Detail, c.words) {
			t.Errorf("got %v, want only %s %s with %q", found, c.check, c.result, c.words)
		}
	}
}
