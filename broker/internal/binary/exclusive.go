package binary

import (
	"context"

	"github.com/geminga-mq/geminga/broker/internal/topic"
	"github.com/geminga-mq/geminga/internal/wire/pb"
)

// The access modes of PRODUCER.

var accessModes = map[pb.OpenProducer_Access]topic.Access{
	pb.OpenProducer_SHARED:                 topic.Shared,
	pb.OpenProducer_EXCLUSIVE:              topic.Exclusive,
	pb.OpenProducer_WAIT_FOR_EXCLUSIVE:     topic.WaitForExclusive,
	pb.OpenProducer_EXCLUSIVE_WITH_FENCING: topic.ExclusiveWithFencing,
}

// awaitExclusiveAccess tells the client that it is in line, after which it has no deadline. The request
// still counts as under way, which bounds how many wait.
func (p *producer) awaitExclusiveAccess(request uint64, waiting *topic.Producer) error {
	c := p.conn
	ctx, cancel := context.WithCancel(c.ctx)
	defer cancel()
	c.mu.Lock()
	p.cancelWait = cancel
	if c.producers[p.id] != p {
		cancel()
	}
	c.mu.Unlock()
	c.out.send(pb.Kind_PRODUCER_SUCCESS, &pb.ProducerOpened{
		Request: &request, Name: &waiting.Name, LastSequence: new(int64(-1)), SchemaVersion: []byte{}, Ready: new(false),
	})
	return waiting.Await(ctx)
}
