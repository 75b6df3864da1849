package broker_test

import (
	"testing"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"
	pulsarlog "github.com/apache/pulsar-client-go/pulsar/log"

	"github.com/geminga-mq/geminga/cluster/regiontest"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/wire/pb"
	"github.com/geminga-mq/geminga/policy"
)

func TestLookupThatMayPassLeavesTheConnectionAlone(t *testing.T) {
	r := startRegion(t)
	const unreachable = "persistent://acme/far/pinned/t"
	catalog := r.options.Catalog
	check(t, catalog.Regions.Create(t.Context(), policy.Region{Name: "far"}))
	check(t, catalog.Tenants.Create(t.Context(), policy.Tenant{Name: "acme", Regions: []string{"test", "far"}}))
	check(t, catalog.Namespaces.Create(t.Context(), policy.Namespace{Name: must(names.ParseNamespace("acme/far/pinned"))}))

	java := r.rawAs("Pulsar-Java-v4.2.4")
	var reply pb.PartitionsReply
	java.send(pb.Kind_PARTITIONED_METADATA, &pb.Partitions{Topic: new(unreachable), Request: one})
	java.expect(pb.Kind_PARTITIONED_METADATA_RESPONSE, &reply)
	if reply.GetCode() != pb.Code_METADATA_ERROR {
		t.Errorf("got %v, on which the Java and C++ clients drop their connection or give up", &reply)
	}

	client := must(regiontest.NewStockClient(pulsar.NewClient, pulsar.ClientOptions{
		URL: r.options.Node.Self().Pulsar, Logger: pulsarlog.DefaultNopLogger(), OperationTimeout: 3 * time.Second,
	}))
	defer client.Close()
	r.publish("t", "held")
	consumer, err := client.Subscribe(pulsar.ConsumerOptions{Topic: "t", SubscriptionName: "s", SubscriptionInitialPosition: pulsar.SubscriptionPositionEarliest})
	check(t, err)
	defer consumer.Close()
	r.expect(consumer, "held")
	_, err = client.CreateProducer(pulsar.ProducerOptions{Topic: unreachable})
	r.publish("t", "next")
	r.expect(consumer, "next")
	refused(t, err, "ServiceNotReady", "region far")
}
