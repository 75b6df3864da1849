package broker_test

import (
	"testing"

	"github.com/geminga-mq/geminga/internal/tier"
)

// The slow tests that are named here also run under -short.
func TestMain(m *testing.M) {
	tier.Run(m,
		TestMessageArrivesAsSent,
		TestAcksAndTheirHolesOutliveTheTopic,
		TestSharedDealsOutAndTakesBack,
		TestAKeyThatMovesWaitsForItsAcks,
		TestSeekByIDAndByTime,
		TestAccessModes,
		TestMessagesThatAreBatchedAnewAreStoredOnce,
		TestCompactionKeepsTheLatestLiveValues,
		TestBacklogQuotaStopsProducersUntilThereIsRoom,
		TestSchemaPolicies,
		TestNonPersistentTopics,
		TestBadFrameClosesItsConnectionAndNothingElse,
		TestUnloadingUnderLoadLosesAndRepeatsNothing,
		TestStatsAndMetricsSpeakPulsar,
		TestSocketsAndStockClientsUnderstandEachOther,
		TestEveryIDIsReadFromInEveryRegionWithNothingRepeated,
		TestAFailoverDropsNothingForASameNameProducersSequenceID,
	)
}
