package broker_test

import (
	"errors"
	"testing"

	"github.com/apache/pulsar-client-go/pulsar"

	"github.com/geminga-mq/geminga/broker/internal/stats"
	"github.com/geminga-mq/geminga/internal/wire/pb"
)

func TestAnInvalidMessageIDIsRefusedAndMovesNothing(t *testing.T) {
	r := startRegion(t)
	ledger := r.publish("t", "a", "b")[0].LedgerID()
	c := r.raw()
	c.subscribe(subscription("t", pb.Subscribe_EXCLUSIVE))
	c.flow(1)
	c.delivery()
	for words, id := range map[string]*pb.ID{
		"not a message id":     {Ledger: new(int64(-2)), Entry: new(int64(0))},
		"below -1":             {Ledger: &ledger, Entry: new(int64(-7))},
		"not from region test": {Ledger: new(ledger ^ 1), Entry: new(int64(0))},
	} {
		var failure pb.Failure
		c.send(pb.Kind_SEEK, &pb.Seek{Consumer: one, Request: one, Id: id})
		c.expect(pb.Kind_ERROR, &failure)
		refused(t, errors.New(failure.String()), "NOT_ALLOWED", words)

		reader := subscription("t", pb.Subscribe_EXCLUSIVE)
		reader.Subscription, reader.Durable, reader.Start = new("reader"), new(false), id
		r.raw().refusedWith(reader, pb.Code_NOT_ALLOWED, words)
	}
	c.flow(1)
	if entry := c.delivery().Id.GetEntry(); entry != 1 {
		t.Errorf("entry %d came next", entry)
	}
}

func TestASeekByTimeIsNotMisledByLateCopies(t *testing.T) {
	regions := startPolicyRegions(t, "a", "b")
	a, b := regions[0], regions[1]
	for _, g := range regions {
		g.idleSubscription("t")
	}
	a.setTopicPolicy("t", "replication", `["a"]`)
	a.publish("t", numbered(9)...)
	since := moment(t)
	b.publish("t", "first")
	a.setTopicPolicy("t", "replication", `["a", "b"]`)
	b.await("the copies are there", "t", func(s stats.Topic) bool { return s.Subscriptions["s"].MsgBacklog == 10 })
	b.publish("t", "last")

	consumer := b.consumer(pulsar.ConsumerOptions{Topic: "t", ReceiverQueueSize: 1})
	b.expect(consumer, "first", "000000")
	check(t, consumer.SeekByTime(since))
	b.expect(consumer, "first")
}
