package broker_test

import (
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/geminga-mq/geminga/internal/wire/pb"
	"github.com/geminga-mq/geminga/policy"
)

var tooLarge = strings.Repeat("x", 2000)

func TestCppProducerIsToldOfARefusalInAWayThatFailsTheSend(t *testing.T) {
	g := startPolicyBroker(t)
	g.setPolicies(policy.Policies{MaxMessageSize: new(1000)})
	c := g.rawAs("Pulsar-CPP-v4.1.0")
	c.produce("t", "p")
	publishedIn := func(d time.Duration) *pb.Metadata {
		return &pb.Metadata{PublishTime: new(time.Now().Add(d).UnixMilli())}
	}
	c.write(sendWith(0, tooLarge, publishedIn(time.Hour)), sendOf(1, "next"))
	refused(t, errors.New(c.sendError(0, pb.Code_CHECKSUM_ERROR)), "maxMessageSize")
	c.receipt(1)

	// This one may have timed out.
	c.write(sendWith(2, tooLarge, publishedIn(-time.Hour)), sendOf(3, "failed with it"))
	c.expectSuspension("p", pb.Code_PRODUCER_BLOCKED_QUOTA_EXCEEDED_EXCEPTION, "maxMessageSize")
	c.write(sendOf(4, "last"))
	c.receipt(4)
	same(t, g.stored("t"), []string{"next", "last"})
}

// expectSuspension is closed, is turned away once, and then has its producer of topic "t" back.
func (c *raw) expectSuspension(name string, code pb.Code, words string) {
	c.t.Helper()
	c.expect(pb.Kind_CLOSE_PRODUCER, nil)
	c.send(pb.Kind_PRODUCER, &pb.OpenProducer{Topic: new("t"), Producer: one, Request: one, Name: &name})
	c.expectRefusal(code, words)
	c.produce("t", name)
}

const pulsarReplicator = "pulsar.repl.pulsar-->test"

// copyOf is the SEND of Pulsar's replicator, which keeps the sequence id that the message had at its source.
func copyOf(position string, sequence uint64, payload string) []byte {
	return sendWith(sequence, payload, &pb.Metadata{
		ReplicatedFrom: new("pulsar"), Properties: []*pb.Property{{Key: new("__MSG_PROP_REPL_SOURCE_POSITION"), Value: &position}},
	})
}

func TestPulsarsReplicatorHasEachMessageStoredOnce(t *testing.T) {
	g := startPolicyBroker(t)
	g.setPolicies(policy.Policies{Deduplication: new(true)})
	var want []string
	replicate := func(count int) {
		c := g.rawAs("Pulsar-Java-v4.2.4")
		c.produce("t", pulsarReplicator)
		want = nil
		for i := range count {
			// Two producers send five each, the source's ledger rolls over, and a replicated subscription asks for snapshots.
			want = append(want, fmt.Sprint("producer ", i/5, " message ", i%5))
			c.write(copyOf(fmt.Sprintf("%d:%d", 3_000_000_000+i/7, i%7*2), uint64(i%5), want[i]),
				sendWith(0, "snapshot request", &pb.Metadata{Marker: new(int32(10)), ReplicatedFrom: new("pulsar")}))
			c.receipt(uint64(i % 5))
			c.receipt(0)
		}
		c.send(pb.Kind_CLOSE_PRODUCER, &pb.ClientRequest{Client: one, Request: one})
		c.expect(pb.Kind_SUCCESS, nil)
	}
	replicate(8)
	g.unload("t")
	replicate(10) // its cursor was rewound
	same(t, g.stored("t"), want)

	// An older Pulsar gives no position, and its sequence ids tell nothing.
	c := g.rawAs("Pulsar-Java-v2.10.6")
	c.produce("old", "pulsar.repl.pulsar")
	c.write(sendOf(0, "of one producer"), sendOf(0, "of another"))
	c.receipt(0)
	c.receipt(0)
	same(t, g.stored("old"), []string{"of one producer", "of another"})
}

func TestPulsarsReplicatorWaitsAtAMessageThatIsRefused(t *testing.T) {
	g := startPolicyBroker(t)
	g.setPolicies(policy.Policies{Deduplication: new(true), MaxMessageSize: new(1000)})
	c := g.rawAs("Pulsar-Java-v4.2.4")
	c.produce("t", pulsarReplicator)
	c.write(copyOf("1:0", 7, "first"), copyOf("1:1", 3, tooLarge), copyOf("1:2", 0, "last"))
	c.receipt(7)
	c.expectSuspension(pulsarReplicator, pb.Code_SERVICE_NOT_READY, "maxMessageSize")

	g.setPolicies(policy.Policies{Deduplication: new(true), MaxMessageSize: new(5000)}, "t")
	c.write(copyOf("1:1", 3, tooLarge), copyOf("1:2", 0, "last"))
	c.receipt(3)
	c.receipt(0)
	same(t, g.stored("t"), []string{"first", tooLarge, "last"})
}
