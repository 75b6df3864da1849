package broker_test

import (
	"encoding/json"
	"fmt"
	"net/http"
	"testing"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"

	"github.com/geminga-mq/geminga/broker/internal/topic"
	"github.com/geminga-mq/geminga/internal/wire/pb"
)

func TestASearchByTimeIsNotMisledByPublishTimesOutOfOrder(t *testing.T) {
	r := startRegion(t)
	since := time.Now().Add(-time.Hour)
	c := r.raw()
	c.produce("t", "p")
	for i, m := range []struct {
		payload string
		after   time.Duration
	}{{"before", -time.Hour}, {"first", time.Minute * 30}, {"early", -time.Hour}, {"earlier", -2 * time.Hour}, {"second", time.Hour}} {
		c.write(sendWith(uint64(i), m.payload, &pb.Metadata{PublishTime: new(since.Add(m.after).UnixMilli())}))
		c.receipt(uint64(i))
	}
	want := []string{"first", "early", "earlier", "second"}

	for _, prepare := range []func(string){func(string) {}, r.unload, r.compact} {
		prepare("t")
		var id topic.MessageID
		check(t, json.Unmarshal(r.http(http.MethodGet, fmt.Sprint(topics, "t/messageid/", since.UnixMilli())), &id))
		if id.Entry != 1 {
			t.Errorf("the id is %+v", id)
		}

		reader := r.compactedReader("t")
		check(t, reader.SeekByTime(since))
		same(t, r.rest(reader), want)
		reader.Close()

		options := pulsar.ConsumerOptions{Topic: "t"}
		r.consumer(options).Close()
		r.http(http.MethodPost, fmt.Sprint(topics, "t/subscription/s/resetcursor/", since.UnixMilli()))
		// A message's age is by the broker's clock, so none is as old as it claims.
		r.http(http.MethodPost, topics+"t/subscription/s/expireMessages/1800")
		consumer := r.consumer(options)
		r.expect(consumer, want...)
		consumer.Close()

		rolledBack, command := r.raw(), subscription("t", pb.Subscribe_EXCLUSIVE)
		command.Subscription, command.Durable, command.FromEarliest, command.RollbackSeconds = new("reader"), new(false), nil, new(uint64(3600))
		rolledBack.subscribe(command)
		rolledBack.flow(1)
		if rolledBack.delivery().Id.GetEntry() != 1 {
			t.Error("a reader that starts an hour ago skips the first message since then")
		}
		rolledBack.socket.Close()
	}
}
