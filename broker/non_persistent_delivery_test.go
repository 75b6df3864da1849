package broker_test

import (
	"encoding/json"
	"net/http"
	"strings"
	"testing"

	"github.com/apache/pulsar-client-go/pulsar"

	"github.com/geminga-mq/geminga/cluster/regiontest"
	"github.com/geminga-mq/geminga/internal/wire/pb"
)

func TestChunksOfANonPersistentMessageReachOneConsumer(t *testing.T) {
	r := startRegion(t)
	inbox := make(chan pulsar.ConsumerMessage, 2)
	options := pulsar.ConsumerOptions{Topic: nonPersistent + "t", Type: pulsar.Shared, MessageChannel: inbox}
	first := r.consumer(options)
	r.consumer(options)
	regiontest.Eventually(t, "both have permits", func() bool {
		return strings.Count(string(r.http(http.MethodGet, nonPersistentTopics+"/t/stats")), `"availablePermits":1000`) == 2
	})
	large := strings.Repeat("large", 200)
	r.put(pulsar.ProducerOptions{Topic: nonPersistent + "t", DisableBatching: true, EnableChunking: true, ChunkMaxMessageSize: 100}, "="+large, "="+large)
	r.expect(first, large, large)
}

func TestWhatANonPersistentSubscriptionMissesIsCounted(t *testing.T) {
	r := startRegion(t)
	c := r.raw()
	c.subscribe(subscription(nonPersistent+"t", pb.Subscribe_SHARED))
	c.flow(1)
	r.publish(nonPersistent+"t", "taken", "missed", "missed")
	c.delivery()
	regiontest.Eventually(t, "the two are dropped", func() bool {
		var stats struct {
			Subscriptions map[string]struct{ TotalMsgDropped, MsgBacklog int }
		}
		check(t, json.Unmarshal(r.http(http.MethodGet, nonPersistentTopics+"/t/stats"), &stats))
		return stats.Subscriptions["s"].TotalMsgDropped == 2 && stats.Subscriptions["s"].MsgBacklog == 0
	})
}
