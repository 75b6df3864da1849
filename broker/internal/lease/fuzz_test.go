package lease

import (
	"testing"
	"time"

	"github.com/geminga-mq/geminga/internal/fuzztest"
	"github.com/geminga-mq/geminga/policy"
)

// Whatever one region sends, it makes no majority for a broker that is alone, and does not stop it.
func FuzzMessage(f *testing.F) {
	own := newClaims([]Claim{{Namespace: ns, Term: 1, Lease: after}})
	f.Add(Message{Request: &Request{Round: Round{7, 1}, Digest: own.digest, Claims: own.list, Regions: []string{"a", "b", "c"}}}.Encode())
	f.Add(Message{Reply: &Reply{Round: Round{1, 0}, Digest: own.digest, Refused: []int{-1, 9}, Silent: map[string]time.Duration{"a": after}}}.Encode())
	f.Add([]byte(`{"version":2}`))
	f.Fuzz(func(t *testing.T, data []byte) {
		message, ok := fuzztest.Decode(t, data, Decode)
		if !ok {
			return
		}
		m := New(Address{"a", "a0"}, 1, 0)
		m.Read(0, 0, &View{Terms: map[string]policy.Term{ns: {Number: 1, Home: "a", After: after}}, Regions: []string{"a", "b", "c"}})
		m.Tick(0)
		m.Receive(1, Address{"b", "b0"}, message)
		for name := range m.Leases(2) {
			t.Errorf("it serves %s", name)
		}
		if decisions := m.Decisions(2); len(decisions) > 0 {
			t.Errorf("it has decided %v", decisions)
		}
	})
}
