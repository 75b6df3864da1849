package memory

import (
	"testing"

	"pgregory.net/rapid"
)

func TestBuffersAndSharesTogetherFitTheBudget(t *testing.T) {
	const budget = Budget(1 << 30)
	t.Cleanup(func() { budget.Balance(budget.Shares(), 0) })
	rapid.Check(t, func(t *rapid.T) {
		shares, held := budget.Shares(), int64(0)
		for _, share := range shares.All() {
			share.Add("t", rapid.Int64Range(0, share.Limit()).Draw(t, share.Name()))
			held += share.Used()
		}
		budget.Balance(shares, 0)
		if total := held + budget.Links() + Scaled(budget.buffers()); total > int64(budget)/5*4 {
			t.Fatalf("tenants hold %d bytes, and %d may be in use", held, total)
		}
		if Weight(Scaled(budget.Reading())) > budget.Reading() || Scaled(budget.Reading()) < budget.Reading()/8 {
			t.Fatalf("a buffer of %d bytes has shrunk to %d", budget.Reading(), Scaled(budget.Reading()))
		}
	})
	budget.Balance(budget.Shares(), 0)
	if Scaled(1000) != 1000 || Weight(1000) != 1000 || Short() {
		t.Error("the buffers of an empty node do not have their full size")
	}
	budget.Balance(budget.Shares(), int64(budget))
	if Scaled(1000) != 125 || !Short() {
		t.Error("the buffers of a node that is short are not at their smallest")
	}
}
