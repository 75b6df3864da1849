package broker_test

import (
	"strings"
	"testing"

	"github.com/geminga-mq/geminga/internal/wire/pb"
)

func TestAnAckThatIsNotAppliedGetsNoReceipt(t *testing.T) {
	r := startRegion(t)
	for name, c := range map[string]struct {
		mode       pb.Subscribe_Mode
		cumulative bool
		ids        func(first, second *pb.ID) []*pb.ID
		words      string
	}{
		"shared": {pb.Subscribe_SHARED, true, func(first, _ *pb.ID) []*pb.ID { return []*pb.ID{first} }, "cumulative"},
		"two":    {pb.Subscribe_EXCLUSIVE, true, func(first, second *pb.ID) []*pb.ID { return []*pb.ID{first, second} }, "one message id"},
		"none":   {pb.Subscribe_EXCLUSIVE, true, func(_, _ *pb.ID) []*pb.ID { return nil }, "one message id"},
		"ahead": {pb.Subscribe_EXCLUSIVE, false, func(first, _ *pb.ID) []*pb.ID {
			return []*pb.ID{{Ledger: first.Ledger, Entry: new(int64(7))}}
		}, "no message"},
		"foreign": {pb.Subscribe_EXCLUSIVE, true, func(first, _ *pb.ID) []*pb.ID {
			return []*pb.ID{{Ledger: new(first.GetLedger() + 1), Entry: first.Entry}}
		}, "no message"},
	} {
		client := r.raw()
		client.subscribe(subscription(name, c.mode))
		client.produce(name, "p")
		client.write(sendOf(0, "a"), sendOf(1, "b"))
		first, second := client.receipt(0), client.receipt(1)

		var reply pb.AckReply
		client.send(pb.Kind_ACK, &pb.Ack{Consumer: one, Request: one, Cumulative: &c.cumulative, Ids: c.ids(first, second)})
		client.expect(pb.Kind_ACK_RESPONSE, &reply)
		if reply.GetCode() != pb.Code_NOT_ALLOWED || !strings.Contains(reply.GetReason(), c.words) {
			t.Errorf("%s: got %v, want a refusal with %q", name, &reply, c.words)
		}
		same(t, []int64{r.stats(name).Subscriptions["s"].MsgBacklog}, []int64{2})
	}
}

// So a client acks what lies before a batch that it has begun, if that is a ledger's first entry.
func TestACumulativeAckOfEntryMinusOneCoversTheLedgersBefore(t *testing.T) {
	r := startRegion(t)
	r.publish("t", "a", "b")
	r.unload("t")
	next := r.publish("t", "c")[0]
	c := r.raw()
	c.subscribe(subscription("t", pb.Subscribe_EXCLUSIVE))
	c.ack(true, &pb.ID{Ledger: new(next.LedgerID()), Entry: new(int64(-1))})
	same(t, []int64{r.stats("t").Subscriptions["s"].MsgBacklog}, []int64{1})
}
