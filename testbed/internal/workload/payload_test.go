package workload

import (
	"slices"
	"testing"

	"github.com/geminga-mq/geminga/testbed/internal/judge"
)

func TestAPayloadThatIsChangedAnywhereIsNobodys(t *testing.T) {
	m := judge.Message{Producer: "us-west/steady", Number: 120}
	data := Payload(m)
	if got := identify(data); got != m {
		t.Fatalf("%v reads as %v", m, got)
	}
	for i := range data {
		flipped := slices.Clone(data)
		flipped[i] ^= 1
		if identify(flipped).Number != -1 || identify(data[:i]).Number != -1 {
			t.Errorf("damage at byte %d goes unseen", i)
		}
	}
}
