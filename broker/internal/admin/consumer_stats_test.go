package admin_test

import (
	"testing"

	"github.com/geminga-mq/geminga/internal/auth"
	"github.com/geminga-mq/geminga/internal/wire/pb"
)

func TestConsumerStatsHaveEveryField(t *testing.T) {
	t.Parallel()
	g := startGuarded(t, 1, 0)
	must(t, g.publish(g.client("user"), guardedOrders))
	l, subscribe := g.dial(), subscribing(guardedOrders, "audit")
	subscribe.Name = new("clerk")
	l.send(pb.Kind_CONNECT, connectWith(auth.Token, g.token("user")))
	l.expect("CONNECTED")
	l.send(pb.Kind_SUBSCRIBE, subscribe)
	l.expect("SUCCESS")
	l.send(pb.Kind_FLOW, &pb.Flow{Consumer: sole, Permits: new(uint32(10))})
	l.expect("MESSAGE")

	l.send(pb.Kind_CONSUMER_STATS, &pb.ConsumerStats{Consumer: sole, Request: new(uint64(7))})
	var s pb.ConsumerStatsReply
	frame, err := l.frames.Next()
	must(t, err)
	must(t, frame.Decode(&s))
	if s.GetRequest() != 7 || s.GetName() != "clerk" || s.GetType() != "Shared" || s.GetPermits() != 9 || s.GetUnacked() != 1 || s.GetBacklog() != 1 ||
		s.GetMessageRate() <= 0 || s.GetByteRate() <= s.GetMessageRate() || s.GetAddress() != l.socket.LocalAddr().String() {
		t.Errorf("got %v", &s)
	}
	fields := s.ProtoReflect().Descriptor().Fields()
	for i := range fields.Len() {
		if !s.ProtoReflect().Has(fields.Get(i)) {
			t.Errorf("%s is not set", fields.Get(i).Name())
		}
	}
}
