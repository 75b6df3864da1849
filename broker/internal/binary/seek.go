package binary

import (
	"context"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/topic"
	"github.com/geminga-mq/geminga/internal/wire"
	"github.com/geminga-mq/geminga/internal/wire/pb"
)

// SEEK and GET_LAST_MESSAGE_ID.

func (c *conn) seek(command *pb.Seek) {
	k := c.consumer(command.GetConsumer())
	if k == nil {
		c.fail(command.GetRequest(), errNoConsumer)
		return
	}
	// The Go client has emptied its application's channel by now, and may pass on whatever still comes.
	k.seeks.Add(1)
	c.runAsync(k.permission, func(err error) {
		k.seeks.Add(-1)
		k.attached.Drained()
		c.fail(command.GetRequest(), err)
	}, func(ctx context.Context) error {
		var to topic.StartPosition
		switch {
		case command.Id != nil:
			to.Position, to.BatchSize = positionOf(command.Id), batchSizeOf(command.Id)
		case command.PublishTime != nil:
			to.Time = time.UnixMilli(max(0, command.GetPublishTime()))
		default:
			return notAllowed("a seek needs a message id or a time")
		}
		if err := k.attached.Seek(ctx, to, command.GetId().GetRemaining()); err != nil {
			return err
		}
		c.succeed(command.GetRequest())
		return nil
	})
}

// batchSizeOf reads a field that only a seek needs, so that every other id can do without it.
func batchSizeOf(id *pb.ID) (size int32) {
	const batchSize = 6
	wire.EachField(id.ProtoReflect().GetUnknown(), func(f wire.Field) {
		if f.Number == batchSize {
			size = int32(f.Value)
		}
	})
	return size
}

func (c *conn) lastMessageID(command *pb.ClientRequest) {
	c.withConsumer(command.GetClient(), command.GetRequest(), func(ctx context.Context, k *consumer) error {
		k.noteReading()
		p, err := k.attached.Progress(ctx)
		if err != nil {
			return err
		}
		c.out.send(pb.Kind_GET_LAST_MESSAGE_ID_RESPONSE, &pb.LastIDReply{
			Request:      new(command.GetRequest()),
			Last:         &pb.ID{Ledger: &p.Last.Ledger, Entry: &p.Last.Entry, Partition: &k.partition, BatchIndex: &p.BatchIndex},
			AckedThrough: &pb.ID{Ledger: &p.AckedThrough.Ledger, Entry: &p.AckedThrough.Entry},
		})
		return nil
	})
}
