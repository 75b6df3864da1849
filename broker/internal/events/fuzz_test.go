package events

import (
	"testing"

	"github.com/geminga-mq/geminga/internal/fuzztest"
	"github.com/geminga-mq/geminga/internal/hlc"
	"github.com/geminga-mq/geminga/internal/wire"
	"github.com/geminga-mq/geminga/policy"
	"github.com/geminga-mq/geminga/storage"
)

// An event or a snapshot that is replayed twice changes nothing the second time.
func FuzzEntry(f *testing.F) {
	change := policySet{Topic: "t", Global: true, Fields: map[string]policyField{
		"retention": {Value: []byte(`{"retentionTimeInMinutes":1}`), Stamp: hlc.Stamp{Millis: 2, Region: "eu"}, Seen: map[string]hlc.Stamp{"us": {Millis: 1, Region: "us"}}},
	}}
	f.Add(eventFormat.Marshal(event{Change: change}))
	f.Add(snapshotFormat.Marshal(snapshotPart{Sets: []policySet{change, {Topic: "t", Hides: hlc.Stamp{Millis: 3}}}, End: &snapshotEnd{From: 4}}))
	f.Fuzz(func(t *testing.T, data []byte) {
		for _, entry := range []storage.Entry{{Kind: storage.ControlEntry, Data: data}, {Data: wire.FromParts(nil, data)}} {
			sets, _ := fuzztest.Decode(t, data, func([]byte) ([]policySet, error) { return setsIn(&entry) })
			var h topicSets
			for _, s := range sets {
				h, _, _ = h.with(s)
			}
			h.topicPolicies(policy.Generations{}).Policies()
			for _, s := range sets {
				if _, changed, _ := h.with(s); changed {
					t.Fatalf("%+v is still news to %+v", s, h)
				}
			}
		}
	})
}
