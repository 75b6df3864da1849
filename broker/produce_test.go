package broker_test

import (
	"crypto/rand"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"

	"github.com/geminga-mq/geminga/broker"
	"github.com/geminga-mq/geminga/cluster/regiontest"
	"github.com/geminga-mq/geminga/internal/wire/pb"
	"github.com/geminga-mq/geminga/policy"
)

func TestMessageArrivesAsSent(t *testing.T) {
	r := startRegion(t)
	for scheme, client := range map[string]pulsar.Client{"pulsar": r.client, "http": r.connect(r.options.Node.Self().HTTP)} {
		r.client = client // the second looks topics up over HTTP
		consumer, when := r.consumer(pulsar.ConsumerOptions{Topic: scheme}), time.UnixMilli(1_700_000_000_000)
		id := must(r.producer(pulsar.ProducerOptions{Topic: "persistent://public/default/" + scheme}).Send(t.Context(), &pulsar.ProducerMessage{
			Payload: []byte("grüße"), Key: "k", EventTime: when, Properties: map[string]string{"a": "b"},
		}))
		m := r.expect(consumer, "grüße")[0]
		if m.Key() != "k" || !m.EventTime().Equal(when) || m.Properties()["a"] != "b" || m.IsReplicated() ||
			m.ID().LedgerID() != id.LedgerID() || m.ID().EntryID() != id.EntryID() {
			t.Errorf("over %s, sent %v and got %+v", scheme, id, m)
		}
	}
}

func TestEveryCodecPassesThrough(t *testing.T) {
	r := startRegion(t)
	payloads := numbered(2000)
	for name, codec := range map[string]pulsar.CompressionType{
		"none": pulsar.NoCompression, "lz4": pulsar.LZ4, "zlib": pulsar.ZLib, "zstd": pulsar.ZSTD, "snappy": pulsar.SNAPPY,
	} {
		for _, single := range []bool{false, true} {
			topic := fmt.Sprint(name, single)
			consumer := r.consumer(pulsar.ConsumerOptions{Topic: topic, ReceiverQueueSize: 10})
			r.sendAll(r.producer(pulsar.ProducerOptions{Topic: topic, CompressionType: codec, DisableBatching: single, BatchingMaxMessages: 70}), payloads)
			r.expect(consumer, payloads...)
		}
	}
}

func TestSmallPublishBufferSlowsButLosesNothing(t *testing.T) {
	r := startRegion(t, func(o *broker.Options) { o.PublishBuffer = 64 << 10 })
	payloads := append(numbered(1000), strings.Repeat("x", 5<<20-1000), "last")
	r.sendAll(r.producer(pulsar.ProducerOptions{Topic: "t", DisableBatching: true}), payloads)
	r.expect(r.consumer(pulsar.ConsumerOptions{Topic: "t"}), payloads...)
}

func TestChunksOfAMessageReachOneSharedConsumer(t *testing.T) {
	r := startRegion(t, func(o *broker.Options) { o.MaxMessageSize = 4096 })
	check(t, r.options.Catalog.Namespaces.SetPolicies(t.Context(), public, policy.Policies{Deduplication: new(true)}.Values()))
	inbox := make(chan pulsar.ConsumerMessage, 10)
	options := pulsar.ConsumerOptions{Topic: "t", Type: pulsar.Shared, MessageChannel: inbox}
	r.consumer(options)
	consumer := r.consumer(options)
	large := strings.Repeat(rand.Text(), 1000)
	r.sendAll(r.producer(pulsar.ProducerOptions{Topic: "t", DisableBatching: true, EnableChunking: true}), []string{large, large, large})
	r.expect(consumer, large, large, large)
}

func TestProducerNameIsTakenOnlyWhileItsClientLives(t *testing.T) {
	r := startRegion(t, func(o *broker.Options) { o.KeepAlive = time.Hour })
	r.producer(pulsar.ProducerOptions{Topic: "t", Name: "live"})
	_, err := r.client.CreateProducer(pulsar.ProducerOptions{Topic: "t", Name: "live"})
	refused(t, err, "ProducerBusy", `"live"`)

	silent := r.raw()
	silent.produce("t", "dead")
	r.producer(pulsar.ProducerOptions{Topic: "t", Name: "dead"})
	silent.expectClosed("after the probe")
}

func TestDeduplicationFollowsThePolicy(t *testing.T) {
	r := startRegion(t)
	c := r.raw()
	c.produce("t", "p")
	c.write(sendOf(0, "off"), sendOf(0, "off"))
	c.receipt(0)
	c.receipt(0)

	check(t, r.options.Catalog.Namespaces.SetPolicies(t.Context(), public, policy.Policies{Deduplication: new(true)}.Values()))
	regiontest.Eventually(t, "deduplication is on", func() bool { return r.stats("t").DeDuplicationStatus == "Enabled" })
	c.write(sendOf(5, "on"), sendOf(5, "again"), sendOf(6, "next"))
	if first, again := c.receipt(5), c.receipt(5); first.GetEntry() < 0 || again.GetLedger() != -1 || again.GetEntry() != -1 {
		t.Errorf("got receipts %v and %v", first, again)
	}
	c.receipt(6)

	r.unload("t")
	c.expect(pb.Kind_CLOSE_PRODUCER, nil)
	if last := c.produce("t", "p").GetLastSequence(); last != 6 {
		t.Errorf("the last sequence id is %d", last)
	}
	same(t, r.stored("t"), []string{"off", "off", "on", "next"})
}

func TestWrongChecksumIsAnsweredInOrderAndMayBeResent(t *testing.T) {
	r := startRegion(t)
	c := r.raw()
	c.produce("t", "p")
	c.write(sendOf(0, "a"), corrupted(sendOf(1, "b")))
	c.receipt(0)
	c.sendError(1, pb.Code_CHECKSUM_ERROR)
	c.write(sendOf(1, "b"), sendFrame(2, bareMessage(2, "no checksum", nil)))
	c.receipt(1)
	c.receipt(2)
	same(t, r.stored("t"), []string{"a", "b", "no checksum"})
}

func TestNothingOvertakesACorruptMessage(t *testing.T) {
	r := startRegion(t)
	c := r.raw()
	c.produce("t", "p")
	c.write(sendOf(0, "a"), corrupted(sendOf(1, "b")), sendOf(2, "c"), sendOf(3, "d"))
	c.receipt(0)
	c.sendError(1, pb.Code_CHECKSUM_ERROR)
	c.expect(pb.Kind_CLOSE_PRODUCER, nil)
	c.write(sendOf(4, "sent before the client knew"))

	c.produce("t", "p")
	c.write(sendOf(1, "b"), sendOf(2, "c"))
	c.receipt(1)
	c.receipt(2)
	same(t, r.stored("t"), []string{"a", "b", "c"})
}

func TestRefusedMessageLeavesTheOthersAlone(t *testing.T) {
	r := startRegion(t, func(o *broker.Options) { o.MaxMessageSize = 1000 })
	c := r.raw()
	c.produce("t", "p")
	c.write(
		sendOf(0, "a"),
		sendWith(1, "marker", &pb.Metadata{Marker: new(int32(1))}),
		sendOf(2, strings.Repeat("x", 11_000)), // a frame that fits, but would not on its way out
		sendOf(3, "b"),
	)
	c.send(pb.Kind_CLOSE_PRODUCER, &pb.ClientRequest{Client: one, Request: one})
	c.receipt(0)
	refused(t, errors.New(c.sendError(1, pb.Code_NOT_ALLOWED)), "marker messages")
	refused(t, errors.New(c.sendError(2, pb.Code_NOT_ALLOWED)), "limit is 1000")
	c.receipt(3)
	c.expect(pb.Kind_SUCCESS, nil)
	same(t, r.stored("t"), []string{"a", "b"})
}

func TestAGoReaderHasNothingNextAfterAChunkedMessageThatIsTheLast(t *testing.T) {
	r := startRegion(t, func(o *broker.Options) { o.MaxMessageSize = 4096 })
	producer := r.producer(pulsar.ProducerOptions{Topic: "t", DisableBatching: true, EnableChunking: true})
	reader, err := r.client.CreateReader(pulsar.ReaderOptions{Topic: "t", StartMessageID: pulsar.EarliestMessageID()})
	check(t, err)
	defer reader.Close()
	for range 2 {
		r.sendAll(producer, []string{strings.Repeat(rand.Text(), 1000)})
		if !reader.HasNext() {
			t.Fatal("the reader is told of no message")
		}
		_, err = reader.Next(t.Context())
		check(t, err)
		if reader.HasNext() {
			t.Fatal("the reader is told of a message that it has read")
		}
	}
}
