package replicator

import (
	"testing"

	"github.com/geminga-mq/geminga/internal/tier"
)

// The slow tests that are named here also run under -short.
func TestMain(m *testing.M) {
	tier.Run(m,
		TestExactThroughLossAndReloads,
		TestContentGoesOnlyToItsAudience,
		TestTopicMadeAgainIsRefilledAndHeard,
		TestSeekAndUnsubscribeSpareWhatWasNotSeen,
	)
}
