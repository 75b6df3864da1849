package broker_test

import (
	"encoding/json"
	"net/http"
	"testing"

	"github.com/geminga-mq/geminga/broker/adminapi"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/storage"
)

func TestLagIsUnknownWhileATopicHasNoOwner(t *testing.T) {
	a := startPolicyRegions(t, "a", "b")[0]
	// A log that no broker has loaded stands for one whose owner has died.
	log := must(a.options.Storage.OpenLog(t.Context(), must(names.ParseTopic("orphan")).LogName(), storage.LogOptions{Create: true}))
	check(t, log.Close(t.Context()))

	var regions []struct {
		adminapi.Lag
		adminapi.Exposure
		BacklogPartial bool
	}
	answer := a.http(http.MethodGet, "/geminga/v1/regions")
	check(t, json.Unmarshal(answer, &regions))
	if here, peer := regions[0], regions[1]; !here.BacklogPartial || here.OnlyHere != (adminapi.Unsent{}) || peer.Unsent != (adminapi.Unsent{}) || peer.IncomingBacklog != nil {
		t.Fatalf("got %s", answer)
	}
}
