package binary

import (
	"github.com/geminga-mq/geminga/broker/internal/stats"
	"github.com/geminga-mq/geminga/internal/wire/pb"
)

// consumerStats answers CONSUMER_STATS.
func (ks *consumerTable) consumerStats(command *pb.ConsumerStats) {
	k := ks.attached(command.GetConsumer())
	if k == nil {
		ks.conn.errorReplier(pb.Kind_CONSUMER_STATS_RESPONSE, command.GetRequest())(errNoConsumer)
		return
	}
	c, sub := stats.OfConsumer(k.attached)
	ks.conn.out.send(pb.Kind_CONSUMER_STATS_RESPONSE, &pb.ConsumerStatsReply{
		Request: new(command.GetRequest()), Name: &c.ConsumerName, Address: &c.Address, Since: &c.ConnectedSince,
		MessageRate: &c.MsgRateOut, ByteRate: &c.MsgThroughputOut, RedeliveryRate: &c.MsgRateRedeliver, AckRate: &c.MessageAckRate,
		// A batch can take more permits than there were.
		Permits: new(uint64(max(c.AvailablePermits, 0))), Unacked: new(uint64(c.UnackedMessages)), Blocked: &c.BlockedConsumerOnUnackedMsgs,
		Type: &sub.Type, Backlog: new(uint64(sub.MsgBacklog)), ExpiryRate: &sub.MsgRateExpired,
	})
}
