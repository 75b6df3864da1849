package admin_test

import (
	"testing"

	"github.com/geminga-mq/geminga/internal/tier"
)

// The slow tests that are named here also run under -short.
func TestMain(m *testing.M) {
	tier.Run(m,
		TestClustersAndTenants,
		TestATopicsLife,
		TestAPartitionedTopicsLife,
		TestTheStockClientSetsEveryNamespacePolicy,
		TestTheNearestPolicyHolds,
		TestGrantsThroughAStockAdminClient,
		TestADeleteReachesARegionThatWasCutOff,
	)
}
