package broker_test

import (
	"errors"
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/apache/pulsar-client-go/pulsar"

	"github.com/geminga-mq/geminga/internal/batch"
	"github.com/geminga-mq/geminga/internal/wire/pb"
)

func TestSocketsMeetTheRulesOfTheirTopics(t *testing.T) {
	g := startPolicyBroker(t)

	g.producer(pulsar.ProducerOptions{Topic: "typed", Schema: pulsar.NewStringSchema(nil)})
	g.socket("producer", "typed").publish("unchecked")
	g.setTopicPolicy("typed", "schemaValidationEnforced", "true")
	_, refusal := g.upgrade(socketPath("producer", "typed"), nil)
	refused(t, errors.New(refusal), "400", "schemaValidationEnforced")

	producer := g.socket("producer", "secret")
	g.setTopicPolicy("secret", "encryptionRequired", "true")
	producer.send(fields{"payload": []byte("plain")})
	refused(t, fmt.Errorf("%+v", producer.next()), "send-error:8", "ncrypt")

	var sockets []*socket
	for _, path := range []string{"producer/%s", "reader/%s", "consumer/%s/s?replicateSubscriptionState=true"} {
		s, refusal := g.upgrade("/ws/v2/"+fmt.Sprintf(path, "non-persistent/public/default/live"), nil)
		sockets = append(sockets, s)
		if s == nil {
			t.Fatal(refusal)
		}
	}
	sockets[0].publish("now")
	sockets[1].expect("now")
	sockets[2].expect("now")
}

func TestASocketAcksOnANewPartitionWhileAnotherIsBusy(t *testing.T) {
	g := startPolicyBroker(t)
	g.answer(http.StatusNoContent, http.MethodPut, topics+"t/partitions", "1")
	consumer := g.socket("consumer", "t/s")
	g.answer(http.StatusNoContent, http.MethodPost, topics+"t/partitions", "3")
	// If the socket is there first, this is refused, and there is only less to see.
	g.raw().send(pb.Kind_SUBSCRIBE, subscription("t-partition-2", pb.Subscribe_EXCLUSIVE))
	g.publish("t-partition-1", "early")
	consumer.ack(consumer.expect("early")...)
	consumer.atEnd()
	g.awaitBacklog("t-partition-1", 0)
}

func TestAMessageTooLargeForASocketStaysInTheBacklog(t *testing.T) {
	r := startRegion(t)
	r.put(pulsar.ProducerOptions{Topic: "t", DisableBatching: true, CompressionType: pulsar.LZ4}, "="+strings.Repeat("x", batch.MaxSize+1), "=small")
	consumer := r.socket("consumer", "t/s?subscriptionInitialPosition=Earliest")
	if large := consumer.next(); large.MessageID == "" || large.Payload != nil {
		t.Fatalf("got %.100v, want the id of the large message and no payload", large)
	}
	consumer.ack(consumer.expect("small")...)
	consumer.send(fields{"type": "permit"})
	consumer.expectClose(4003) // by then its acks have arrived
	r.awaitBacklog("t", 1)
}
