package broker_test

import (
	"bytes"
	"math"
	"net/http"
	"testing"

	"github.com/apache/pulsar-client-go/pulsar"

	"github.com/geminga-mq/geminga/internal/wire/pb"
)

func (c *raw) ask(topic string, access pb.OpenProducer_Access, epoch *uint64) *raw {
	c.send(pb.Kind_PRODUCER, &pb.OpenProducer{Topic: &topic, Producer: one, Request: one, Access: &access, TopicEpoch: epoch})
	return c
}

// granted expects the topic at this epoch.
func (c *raw) granted(epoch uint64) *raw {
	c.t.Helper()
	var opened pb.ProducerOpened
	c.expect(pb.Kind_PRODUCER_SUCCESS, &opened)
	if !opened.GetReady() || opened.GetTopicEpoch() != epoch {
		c.t.Fatalf("got %v, want epoch %d", &opened, epoch)
	}
	return c
}

func (c *raw) queued() *raw {
	c.t.Helper()
	var opened pb.ProducerOpened
	c.expect(pb.Kind_PRODUCER_SUCCESS, &opened)
	if opened.GetReady() {
		c.t.Fatalf("got %v, want to wait", &opened)
	}
	return c
}

func (c *raw) expectTurnedAway(code pb.Code) {
	c.t.Helper()
	var failure pb.Failure
	c.expect(pb.Kind_ERROR, &failure)
	if failure.GetCode() != code {
		c.t.Fatalf("got %v, want %v", &failure, code)
	}
}

func TestAccessModes(t *testing.T) {
	r := startRegion(t)
	const exclusive, waits, fences = pb.OpenProducer_EXCLUSIVE, pb.OpenProducer_WAIT_FOR_EXCLUSIVE, pb.OpenProducer_EXCLUSIVE_WITH_FENCING

	// A stock holder keeps others out, and keeps the topic when that is unloaded.
	options := pulsar.ProducerOptions{Topic: "stock", ProducerAccessMode: pulsar.ProducerAccessModeExclusive}
	holder := r.producer(options)
	if stats := r.http(http.MethodGet, topics+"stock/stats"); !bytes.Contains(stats, []byte(`"accessMode":"Exclusive"`)) {
		t.Errorf("the stats do not show the holder's mode: %s", stats)
	}
	_, err := r.client.CreateProducer(options)
	refused(t, err, "ProducerFenced")
	_, err = r.client.CreateProducer(pulsar.ProducerOptions{Topic: "stock"})
	refused(t, err, "ProducerBusy", "exclusive")
	r.unload("stock")
	r.sendAll(holder, []string{"still mine"})
	r.raw().ask("stock", fences, nil).granted(2)
	_, err = holder.Send(t.Context(), &pulsar.ProducerMessage{Payload: []byte("too late")})
	if err == nil {
		t.Error("a fenced producer went on")
	}
	same(t, r.stored("stock"), []string{"still mine"})

	// Those who wait are served in order, unless they give up.
	first := r.raw().ask("line", waits, nil).granted(1)
	quitter, second, third := r.raw().ask("line", waits, nil).queued(), r.raw().ask("line", waits, nil).queued(), r.raw().ask("line", waits, nil).queued()
	quitter.socket.Close()
	first.write(sendOf(0, "first"))
	first.receipt(0)
	first.socket.Close()
	// The one that left may have had the topic for a moment, and an epoch.
	var opened pb.ProducerOpened
	second.expect(pb.Kind_PRODUCER_SUCCESS, &opened)
	epoch := opened.GetTopicEpoch()
	if !opened.GetReady() || epoch < 2 {
		t.Fatalf("got %v", &opened)
	}
	third.sync()

	// Fencing closes the holder and the line, and the epoch outlasts the topic's stay in memory.
	fencer := r.raw().ask("line", fences, nil).granted(epoch + 1)
	second.expect(pb.Kind_CLOSE_PRODUCER, nil)
	third.expectTurnedAway(pb.Code_PRODUCER_FENCED)
	last := r.raw().ask("line", waits, nil).queued()
	r.unload("line")
	fencer.expect(pb.Kind_CLOSE_PRODUCER, nil)
	last.expectTurnedAway(pb.Code_SERVICE_NOT_READY)
	for _, mode := range []pb.OpenProducer_Access{exclusive, waits, fences} {
		second.ask("line", mode, &epoch).expectTurnedAway(pb.Code_PRODUCER_FENCED)
	}
	second.ask("line", exclusive, new(uint64(math.MaxUint64))).expectTurnedAway(pb.Code_NOT_ALLOWED)
	fencer.ask("line", exclusive, new(epoch+1)).granted(epoch + 1)

	// Nothing that a fenced producer had in flight comes after its successor's messages.
	old := r.raw().ask("order", exclusive, nil).granted(1)
	for i := range uint64(200) {
		old.write(sendOf(i, "old"))
	}
	successor := r.raw().ask("order", fences, nil).granted(2)
	successor.write(sendOf(0, "new"))
	successor.receipt(0)
	old.write(sendOf(200, "old"))
	stored := r.stored("order")
	if stored[len(stored)-1] != "new" {
		t.Errorf("the log ends in %q", stored[len(stored)-1])
	}
}
