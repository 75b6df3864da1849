package broker_test

import (
	"slices"
	"strings"
	"testing"

	"github.com/geminga-mq/geminga/internal/wire"
	"github.com/geminga-mq/geminga/internal/wire/pb"
)

func TestAMaskIsKeptNoWiderThanItsBatch(t *testing.T) {
	const words = 20
	r := startRegion(t)
	mask := slices.Repeat([]uint64{5}, wire.MaxBatch/64)
	for topic, apply := range map[string]func(*raw, *pb.ID){
		"single":     func(c *raw, id *pb.ID) { c.ack(false, id); c.ack(false, id) },
		"cumulative": func(c *raw, id *pb.ID) { c.ack(true, id) },
		"seek": func(c *raw, id *pb.ID) {
			c.send(pb.Kind_SEEK, &pb.Seek{Consumer: one, Request: one, Id: id})
			c.expect(pb.Kind_CLOSE_CONSUMER, nil)
			c.expect(pb.Kind_SUCCESS, nil)
		},
	} {
		c := r.raw()
		c.subscribe(subscription(topic, pb.Subscribe_EXCLUSIVE))
		c.produce(topic, "p")
		c.write(sendWith(0, strings.Repeat("x", 8*64*words), &pb.Metadata{BatchSize: new(int32(64*words - 1))}))
		id := c.receipt(0)
		id.Remaining = mask
		apply(c, id)

		c.subscribe(subscription(topic, pb.Subscribe_EXCLUSIVE))
		c.flow(1)
		if kept := c.delivery().GetRemaining(); !slices.Equal(kept, mask[:words]) {
			t.Errorf("%s: the mask has %d words, want %d", topic, len(kept), words)
		}
	}
}
