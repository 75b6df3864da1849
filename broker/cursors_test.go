package broker_test

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"
	"github.com/apache/pulsar-client-go/pulsaradmin"
	"github.com/apache/pulsar-client-go/pulsaradmin/pkg/utils"

	"github.com/geminga-mq/geminga/cluster/regiontest"
	"github.com/geminga-mq/geminga/internal/wire/pb"
)

// answer makes a request that must get this status.
func (r *region) answer(status int, method, path, body string) (http.Header, string) {
	r.t.Helper()
	response, err := http.DefaultClient.Do(must(http.NewRequestWithContext(r.t.Context(), method, r.options.Node.Self().HTTP+path, strings.NewReader(body))))
	check(r.t, err)
	defer response.Body.Close()
	text := string(must(io.ReadAll(response.Body)))
	if response.StatusCode != status {
		r.t.Fatalf("%s %s: got %s %s, want %d", method, path, response.Status, text, status)
	}
	return response.Header, text
}

func idJSON(id pulsar.MessageID, more string) string {
	return fmt.Sprintf(`{"ledgerId": %d, "entryId": %d%s}`, id.LedgerID(), id.EntryID(), more)
}

func TestAdminReadsMessages(t *testing.T) {
	r := startRegion(t)
	admin, name := must(regiontest.NewStockClient(pulsaradmin.NewClient, &pulsaradmin.Config{WebServiceURL: r.options.Node.Self().HTTP})), *must(utils.GetTopicName("t"))
	consumer := r.consumer(pulsar.ConsumerOptions{Topic: "t", AckWithResponse: true})
	ids := r.publish("t", "a", "b", "c")
	const odd = "grüße 🛰\r\nX-Injected: 1\x00"
	must(r.producer(pulsar.ProducerOptions{Topic: "t", DisableBatching: true, CompressionType: pulsar.LZ4}).Send(t.Context(),
		&pulsar.ProducerMessage{Payload: []byte("<html>"), Key: odd, Properties: map[string]string{odd: odd}}))
	r.sendAll(r.producer(pulsar.ProducerOptions{Topic: "t", CompressionType: pulsar.ZSTD, BatchingMaxPublishDelay: time.Hour}), []string{"x", "y"})
	check(t, consumer.Ack(r.receive(consumer, 2)[1]))

	var payloads []string
	peeked := must(admin.Subscriptions().PeekMessages(name, "s", 5))
	for _, m := range peeked {
		payloads = append(payloads, string(m.Payload))
	}
	same(t, payloads, []string{"a", "c", "<html>", "x", "y"})
	header, _ := r.answer(200, "GET", topics+"t/examinemessage?messagePosition=2", "")
	if peeked[2].Properties[odd] != odd || header.Get("X-Injected") != "" || header.Get("Content-Type") != "application/octet-stream" ||
		header.Get("X-Pulsar-partition-key") != "grüße 🛰%0D%0AX-Injected: 1%00" {
		t.Errorf("got %q and %q", peeked[2].Properties, header)
	}
	_, second := r.answer(200, "GET", topics+"t/examinemessage?initialPosition=earliest&messagePosition=2", "")
	byID := must(admin.Subscriptions().GetMessagesByID(name, ids[2].LedgerID(), ids[2].EntryID()))
	same(t, []string{second, string(byID[0].Payload)}, []string{"b", "c"})
	same(t, []int64{must(admin.Topics().GetMessageID(name, 1)).EntryID, must(admin.Topics().GetLastMessageID(name)).EntryID}, []int64{0, 4})

	c := r.raw()
	c.produce("t", "liar")
	c.write(sendWith(0, "no batch", &pb.Metadata{BatchSize: new(int32(3))}))
	c.receipt(0)
	r.answer(204, "PUT", topics+"parts/partitions", "2")
	for path, status := range map[string]int{
		"t/subscription/s/position/6": 404, "t/subscription/none/position/2": 200, "t/subscription/s/position/0": 412,
		"t/ledger/1/entry/99": 404, "t/ledger/x/entry/0": 404, "t/examinemessage?messagePosition=7": 404, "t/examinemessage": 422,
		"t/examinemessage?initialPosition=middle": 412, "t/messageid/9000000000000": 404, "none/lastMessageId": 404, "parts/lastMessageId": 404,
	} {
		r.answer(status, "GET", topics+path, "")
	}
	same(t, must(admin.Subscriptions().List(name)), []string{"s"})
}

func TestAdminMovesSubscriptions(t *testing.T) {
	r := startRegion(t)
	const s = topics + "t/subscription/s/"
	r.answer(204, "PUT", topics+"t/subscription/s", "")
	r.answer(204, "PUT", topics+"t/subscription/other", "")
	ids := r.publish("t", numbered(8)...)
	r.sendAll(r.producer(pulsar.ProducerOptions{Topic: "t", BatchingMaxPublishDelay: time.Hour}), []string{"x", "y", "z"})
	backlog := func(topic, subscription string, want int64) {
		t.Helper()
		if got := r.stats(topic).Subscriptions[subscription].MsgBacklog; got != want {
			t.Fatalf("the backlog of %s is %d, want %d", subscription, got, want)
		}
	}
	for _, step := range []struct {
		path, body string
		left       int64
	}{
		{"skip/2", "", 7},
		{"expireMessages/3600", "", 7},
		{"expireMessages", idJSON(ids[4], `, "excluded": true`), 5},
		{"expireMessages", idJSON(ids[4], ""), 4},
		{"skip/100", "", 0},
		{"resetcursor/0", "", 9},
		{"expireMessages/0", "", 0},
		{"resetcursor", idJSON(ids[6], `, "excluded": true`), 2},
		{"skip_all", "", 0},
		{"resetcursor", idJSON(ids[6], ""), 3},
	} {
		r.answer(204, "POST", s+step.path, step.body)
		backlog("t", "s", step.left)
	}
	backlog("t", "other", 9)

	// A consumer that is attached follows, even into a batch.
	consumer := r.consumer(pulsar.ConsumerOptions{Topic: "t", EnableBatchIndexAcknowledgment: true})
	last := r.expect(consumer, "000006", "000007", "x", "y", "z")[4]
	r.answer(204, "POST", s+"resetcursor", idJSON(last.ID(), `, "batchIndex": 1`))
	r.expect(consumer, "y", "z")
	for path, status := range map[string]int{"s/resetcursor": 412, "s/skip/-1": 412, "s/expireMessages/soon": 404, "none/skip/1": 404, "none/skip_all": 404} {
		r.answer(status, "POST", topics+"t/subscription/"+path, "")
	}

	const namespace = "/admin/v2/namespaces/public/default/"
	r.answer(204, "PUT", topics+"parts/partitions", "2")
	r.answer(204, "PUT", topics+"parts/subscription/other", "")
	r.publish("parts-partition-1", "a", "b")
	r.answer(405, "POST", topics+"parts/subscription/other/resetcursor", idJSON(ids[0], ""))
	r.answer(204, "POST", topics+"parts/all_subscription/expireMessages/0", "")
	backlog("parts-partition-1", "other", 0)
	r.answer(204, "POST", topics+"parts/subscription/other/resetcursor", `{"ledgerId": -1, "entryId": -1}`)
	backlog("parts-partition-1", "other", 2)
	r.answer(204, "POST", namespace+"clearBacklog/other", "")
	backlog("parts-partition-1", "other", 0)
	backlog("t", "other", 0)
	backlog("t", "s", 1)
	_, bundle := r.answer(200, "GET", "/lookup/v2/topic/persistent/public/default/t/bundle", "")
	r.answer(204, "POST", namespace+bundle+"/clearBacklog", "")
	backlog("t", "s", 0)
	r.answer(204, "POST", namespace+"unsubscribe/other", "")
	_, left := r.answer(200, "GET", topics+"t/subscriptions", "")
	same(t, []string{left}, []string{`["s"]`})

	r.answer(204, "DELETE", topics+"t/truncate", "")
	r.publish("t", "after")
	same(t, r.stored("t"), []string{"after"})
}

func TestTerminate(t *testing.T) {
	r := startRegion(t)
	stock := r.consumer(pulsar.ConsumerOptions{Topic: "t", SubscriptionName: "stock", AckWithResponse: true})
	producer := r.producer(pulsar.ProducerOptions{Topic: "t", DisableBatching: true})
	r.sendAll(producer, []string{"a", "b"})
	var last utils.MessageID
	_, body := r.answer(200, "POST", topics+"t/terminate", "")
	check(t, json.Unmarshal([]byte(body), &last))
	if last.EntryID != 1 {
		t.Errorf("got %s", body)
	}
	if _, err := producer.Send(t.Context(), &pulsar.ProducerMessage{}); !errors.Is(err, pulsar.ErrTopicTerminated) && !errors.Is(err, pulsar.ErrProducerClosed) {
		t.Errorf("got %v", err)
	}
	for _, m := range r.expect(stock, "a", "b") {
		check(t, stock.Ack(m))
	}
	r.unload("t")
	_, err := r.client.CreateProducer(pulsar.ProducerOptions{Topic: "t"})
	refused(t, err, "TopicTerminatedError")

	for version, told := range map[string]bool{"Pulsar-Java-v4.2.4": true, "Pulsar-CPP-v4.0.1": false} {
		c, command := r.dial(), subscription("t", pb.Subscribe_EXCLUSIVE)
		c.send(pb.Kind_CONNECT, &pb.Connect{ClientVersion: &version, Protocol: new(int32(21))})
		c.expect(pb.Kind_CONNECTED, nil)
		command.Subscription = &version
		c.subscribe(command)
		c.flow(10)
		first, second := c.delivery().Id, c.delivery().Id
		c.ack(false, first)
		c.send(pb.Kind_ACK, &pb.Ack{Consumer: one, Ids: []*pb.ID{second}})
		if told {
			c.expect(pb.Kind_REACHED_END_OF_TOPIC, nil)
		}
		c.sync()
	}

	r.answer(204, "PUT", topics+"parts/partitions", "2")
	r.answer(405, "POST", topics+"parts/terminate", "")
	_, body = r.answer(200, "POST", topics+"parts/terminate/partitions", "")
	refused(t, errors.New(body), `"1":{"ledgerId":-1,"entryId":-1,"partitionIndex":1`)
	_, err = r.client.CreateProducer(pulsar.ProducerOptions{Topic: "parts"})
	refused(t, err, "TopicTerminatedError")
}
