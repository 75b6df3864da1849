package broker_test

import (
	"fmt"
	"slices"
	"testing"

	"github.com/geminga-mq/geminga/broker"
	"github.com/geminga-mq/geminga/policy"
)

// The SENDs of one read are kept back to be stored together, so each way in which the read loop waits must send them first.
func TestSendsOfOneReadAreStoredBeforeAnyWait(t *testing.T) {
	const count = 40
	for name, test := range map[string]struct {
		publishBuffer int64
		policies      policy.Policies
	}{
		"for the rest of a frame": {publishBuffer: 1 << 20},
		"for the publish buffer":  {publishBuffer: 4 << 10},
		"for deduplication":       {1 << 20, policy.Policies{Deduplication: new(true)}},
	} {
		t.Run(name, func(t *testing.T) {
			r := startRegion(t, func(o *broker.Options) { o.PublishBuffer = test.publishBuffer })
			check(t, r.options.Catalog.Namespaces.SetPolicies(t.Context(), public, test.policies.Values()))
			c := r.raw()
			c.produce("t", "p")
			c.write(sendOf(0, "opens a ledger"))
			c.receipt(0)
			var burst []byte
			for i := range uint64(count) {
				burst = append(burst, sendOf(i+1, fmt.Sprint(i))...)
			}
			last := sendOf(count+1, "last")
			c.write(slices.Concat(burst, last[:10]))
			for i := range uint64(count) {
				c.receipt(i + 1)
			}
			c.write(last[10:])
			c.receipt(count + 1)
		})
	}
}
