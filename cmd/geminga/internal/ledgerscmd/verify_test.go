package ledgerscmd

import (
	"strings"
	"testing"
)

func TestVerifyNamesNoRepairForANodeThatIsOnlyDown(t *testing.T) {
	down := unchecked("us-west-1", "it is down")
	if got := adviceOn([]finding{down}); !strings.Contains(got, "geminga status") {
		t.Errorf("a node is down: %s", got)
	}
	if got := adviceOn([]finding{down, {Kind: "missing", Ledger: 7}}); !strings.Contains(got, "repair") {
		t.Errorf("a copy is missing too: %s", got)
	}
}
