package broker_test

import (
	"context"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/apache/pulsar-client-go/pulsar"

	"github.com/geminga-mq/geminga/broker"
	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/cluster/regiontest"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/wire/pb"
	"github.com/geminga-mq/geminga/policy"
	"github.com/geminga-mq/geminga/storage"
)

// These two tests publish with raw frames, because the Go client has a data race
// of its own when a producer reconnects while it is sending.

func TestUnloadingUnderLoadLosesAndRepeatsNothing(t *testing.T) {
	r := startRegion(t)
	c, payloads := r.raw(), numbered(3000)
	c.produce("t", "p")
	var unloads sync.WaitGroup
	for part := range slices.Chunk(payloads, 1000) {
		unloads.Go(func() { r.unload("t") })
		c.sendAll("t", part)
		unloads.Wait()
	}
	same(t, r.stored("t"), payloads)
}

func TestTopicReloadsAfterItsLogIsFenced(t *testing.T) {
	r := startRegion(t)
	c, consumer := r.raw(), r.consumer(pulsar.ConsumerOptions{Topic: "t", AckWithResponse: true})
	c.produce("t", "p")
	c.sendAll("t", []string{"before"})
	check(t, consumer.Ack(r.expect(consumer, "before")[0]))

	// This is what a node does that takes itself for the owner.
	rival := must(r.options.Storage.OpenLog(t.Context(), must(names.ParseTopic("t")).LogName(), storage.LogOptions{Guard: cluster.Guard{Key: "rival"}}))
	check(t, rival.Close(t.Context()))

	c.sendAll("t", []string{"after"})
	r.expect(consumer, "after")
}

func TestClientsThatArriveTogetherShareOneLog(t *testing.T) {
	r := startRegion(t)
	clients, payloads := make([]*raw, 20), numbered(20)
	for i := range clients {
		clients[i] = r.raw()
	}
	for _, c := range clients {
		c.send(pb.Kind_PRODUCER, &pb.OpenProducer{Topic: new("t"), Producer: one, Request: one})
	}
	for i, c := range clients {
		c.expect(pb.Kind_PRODUCER_SUCCESS, nil)
		c.write(sendOf(0, payloads[i]))
		c.receipt(0)
	}
	same(t, r.stored("t"), payloads)
}

func TestCloseAnswersWhatItStoredAndTopicsComeBackUnasked(t *testing.T) {
	r := startRegion(t)
	c, payloads := r.raw(), numbered(500)
	c.produce("t", "p")
	for i, payload := range payloads {
		c.write(sendOf(uint64(i), payload))
	}
	c.receipt(0)
	r.server.Close(context.Background())
	receipts := 1
	for ; must(c.frames.Next()).Kind != pb.Kind_CLOSE_PRODUCER; receipts++ {
	}

	r.options.Pulsar, r.options.HTTP = must(net.Listen("tcp", r.options.Pulsar.Addr().String())), must(net.Listen("tcp", r.options.HTTP.Addr().String()))
	r.server = must(broker.Start(t.Context(), r.options))
	regiontest.Eventually(t, "the topic is loaded", func() bool {
		return strings.Contains(string(r.http(http.MethodGet, "/metrics")), `pulsar_broker_topics_count{cluster="test"} 1`)
	})
	same(t, r.stored("t"), payloads[:receipts])
}

func TestPartitionsFollowTheCatalog(t *testing.T) {
	r := startRegion(t)
	check(t, r.options.Catalog.Partitions.Create(t.Context(), must(names.ParseTopic("wide")), 3))
	consumer := r.consumer(pulsar.ConsumerOptions{TopicsPattern: "persistent://public/default/wi.*"})
	r.publish("wide", numbered(9)...)
	partitions := map[string]bool{}
	for _, message := range r.receive(consumer, 9) {
		partitions[message.Topic()] = true
	}
	if len(partitions) != 3 {
		t.Errorf("messages came from %v", partitions)
	}

	c := r.raw()
	for name, want := range map[string]pb.Code{"wide": pb.Code_NOT_ALLOWED, "wide-partition-3": pb.Code_NOT_ALLOWED} {
		var failure pb.Failure
		c.send(pb.Kind_PRODUCER, &pb.OpenProducer{Topic: &name, Request: one})
		c.expect(pb.Kind_ERROR, &failure)
		if failure.GetCode() != want {
			t.Errorf("%s: got %v", name, &failure)
		}
	}
	var reply pb.PartitionsReply
	c.send(pb.Kind_PARTITIONED_METADATA, &pb.Partitions{Topic: new("missing"), Request: one, MayCreate: new(false)})
	c.expect(pb.Kind_PARTITIONED_METADATA_RESPONSE, &reply)
	if !reply.GetFailed() || reply.GetCode() != pb.Code_TOPIC_NOT_FOUND {
		t.Errorf("got %v", &reply)
	}
}

func TestNamespaceTakenAwayClosesClientsAndKeepsMessages(t *testing.T) {
	r := startRegion(t)
	ctx, catalog := t.Context(), r.options.Catalog
	check(t, catalog.Regions.Create(ctx, policy.Region{Name: "other"}))
	check(t, catalog.Tenants.Update(ctx, policy.Tenant{Name: "public", Regions: []string{"test", "other"}}))
	check(t, catalog.Namespaces.SetRegions(ctx, public, []string{"test", "other"}))
	check(t, catalog.Namespaces.SetReplication(ctx, public, []string{"other"}))
	r.publish("t", "kept")
	p, c := r.raw(), r.raw()
	p.produce("t", "p")
	c.subscribe(subscription("t", pb.Subscribe_SHARED))

	check(t, catalog.Namespaces.SetRegions(ctx, public, []string{"other"}))
	p.expect(pb.Kind_CLOSE_PRODUCER, nil)
	c.expect(pb.Kind_CLOSE_CONSUMER, nil)
	_, err := r.client.CreateProducer(pulsar.ProducerOptions{Topic: "t"})
	refused(t, err, "NotAllowedError")

	check(t, catalog.Namespaces.SetRegions(ctx, public, []string{"test", "other"}))
	r.expect(r.consumer(pulsar.ConsumerOptions{Topic: "t"}), "kept")
}

func TestOnlyMessagesForAPeerAreItsBacklog(t *testing.T) {
	r := startRegion(t)
	ctx, catalog, both := t.Context(), r.options.Catalog, []string{"other", "test"}
	producer := r.producer(pulsar.ProducerOptions{Topic: "t", DisableBatching: true})
	check(t, catalog.Regions.Create(ctx, policy.Region{Name: "other"}))
	check(t, catalog.Tenants.Update(ctx, policy.Tenant{Name: "public", Regions: both}))
	check(t, catalog.Namespaces.SetRegions(ctx, public, both))
	check(t, catalog.Namespaces.SetReplication(ctx, public, both))
	regiontest.Eventually(t, "the topic has a peer", func() bool { return len(r.stats("t").Replication) == 1 })
	for _, message := range []*pulsar.ProducerMessage{{}, {DisableReplication: true}, {ReplicationClusters: []string{"test"}}, {ReplicationClusters: both}} {
		message.Payload = []byte("x")
		must(producer.Send(ctx, message))
	}
	regiontest.Eventually(t, "two messages wait for the peer", func() bool { return r.stats("t").Replication["other"].ReplicationBacklog == 2 })
	if metrics := string(r.http(http.MethodGet, "/metrics")); !strings.Contains(metrics,
		`pulsar_replication_backlog{cluster="test",namespace="public/default",remote_cluster="other",topic="persistent://public/default/t"} 2`) {
		t.Errorf("the backlog is not among the metrics:\n%s", metrics)
	}
}

func TestDeletedTopicStartsAfresh(t *testing.T) {
	r := startRegion(t)
	r.publish("t", "old")
	c := r.raw()
	c.subscribe(subscription("t", pb.Subscribe_EXCLUSIVE))
	r.http(http.MethodDelete, topics+"t?force=true")
	c.expect(pb.Kind_CLOSE_CONSUMER, nil)
	r.publish("t", "new")
	if subscriptions := r.stats("t").Subscriptions; len(subscriptions) > 0 {
		t.Errorf("got %v", subscriptions)
	}
	same(t, r.stored("t"), []string{"new"})
}

func TestStatsAndMetricsSpeakPulsar(t *testing.T) {
	r := startRegion(t)
	consumer := r.consumer(pulsar.ConsumerOptions{Topic: "t", Name: "c", AckWithResponse: true, Properties: map[string]string{"team": "x"}})
	r.sendAll(r.producer(pulsar.ProducerOptions{Topic: "t", Name: "p", DisableBatching: true}), numbered(3))
	check(t, consumer.Ack(r.receive(consumer, 3)[0]))

	stats := r.stats("t")
	s := stats.Subscriptions["s"]
	if stats.MsgCounterIn != 3 || stats.MsgCounterOut != 3 || stats.StorageSize == 0 || stats.BacklogSize == 0 ||
		stats.Publishers[0].ProducerName != "p" || !strings.HasPrefix(stats.Publishers[0].ClientVersion, "Pulsar-Go") ||
		s.MsgBacklog != 2 || s.SubType != "Exclusive" || !s.IsDurable || s.ActiveConsumerName != "c" || s.Consumers[0].Metadata["team"] != "x" {
		t.Errorf("got %+v", stats)
	}
	metrics := string(r.http(http.MethodGet, "/metrics"))
	for _, line := range []string{
		`pulsar_in_messages_total{cluster="test",namespace="public/default",topic="persistent://public/default/t"} 3`,
		`pulsar_subscription_back_log{cluster="test",namespace="public/default",subscription="s",topic="persistent://public/default/t"} 2`,
		`pulsar_broker_consumers_count{cluster="test"} 1`,
	} {
		if !strings.Contains(metrics, line) {
			t.Errorf("no line %s", line)
		}
	}
}
