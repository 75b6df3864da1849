package broker_test

import (
	"errors"
	"testing"

	"google.golang.org/protobuf/proto"

	"github.com/geminga-mq/geminga/broker"
	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/cluster/regiontest"
	"github.com/geminga-mq/geminga/internal/auth"
	"github.com/geminga-mq/geminga/internal/wire/pb"
	"github.com/geminga-mq/geminga/policy"
)

func withSingleAddress(o *broker.Options) { o.SingleAddress = []string{""} }

func TestAV5ConsumerAndItsStatsPassARelay(t *testing.T) {
	t.Parallel()
	const topic, scalable = "persistent://public/default/t", "topic://public/default/t"
	var brokers []*region
	for _, node := range regiontest.NewRegion(t, "", "", "").Nodes {
		brokers = append(brokers, startBroker(t, func(cluster.Member) *cluster.Node { return node }, withSingleAddress, func(o *broker.Options) {
			o.Auth = must(auth.New(auth.Settings{ClientCertificates: true, AnonymousRole: "alice"}, o.Logger))
			t.Cleanup(o.Auth.Close)
		}))
	}
	grant := func(actions ...policy.Action) {
		check(t, brokers[0].options.Catalog.Permissions.Grant(t.Context(), public, "alice", actions))
	}
	lookup := &pb.LayoutLookup{Session: one, Topic: new(scalable)}
	join := func(c *raw, reply proto.Message) {
		c.send(pb.Kind_SCALABLE_TOPIC_SUBSCRIBE, &pb.JoinGroup{Request: one, Consumer: one, Topic: new(scalable), Group: new("s"), Name: new("a")})
		c.expect(pb.Kind_SCALABLE_TOPIC_SUBSCRIBE_RESPONSE, reply)
	}
	var failure pb.Failure
	c := brokers[0].raw()
	refused(t, errors.New(c.layout(lookup).GetReason()), `"alice" may not produce to or consume from`)
	grant(policy.Produce)
	join(c, &failure)
	refused(t, errors.New(failure.GetReason()), `"alice" may not consume`)
	grant(policy.Produce, policy.Consume)
	c.produce(topic, "p")
	c.sendAll(topic, numbered(3))

	// At least two of the brokers relay.
	for i, b := range brokers {
		c := b.raw()
		same(t, topicsOf(c.layout(lookup).GetLayout().GetSegments()), []string{topic})
		var joined pb.GroupJoined
		join(c, &joined)
		same(t, topicsOf(joined.GetAssignment().GetSegments()), []string{topic})
		command := subscription(topic, pb.Subscribe_EXCLUSIVE)
		command.Consumer = new(uint64(7)) // unlike any request's id
		c.subscribe(command)
		var stats pb.ConsumerStatsReply
		c.send(pb.Kind_CONSUMER_STATS, &pb.ConsumerStats{Request: one, Consumer: command.Consumer})
		c.expect(pb.Kind_CONSUMER_STATS_RESPONSE, &stats)
		same(t, []any{stats.GetAddress(), stats.GetBacklog()}, []any{c.socket.LocalAddr().String(), uint64(3)})

		// Another connection learns nothing by naming the same id.
		other := b.raw()
		other.send(pb.Kind_CONSUMER_STATS, &pb.ConsumerStats{Request: one, Consumer: command.Consumer})
		other.expect(pb.Kind_CONSUMER_STATS_RESPONSE, &failure)
		refused(t, errors.New(failure.GetReason()), "not attached")

		c.send(pb.Kind_CLOSE_CONSUMER, &pb.ClientRequest{Client: command.Consumer, Request: one})
		c.expect(pb.Kind_SUCCESS, nil)
		if i == len(brokers)-1 {
			grant(policy.Produce)
			c.expectClosed("the member has lost its permission")
			return
		}
		c.send(pb.Kind_SCALABLE_TOPIC_UNSUBSCRIBE, &pb.LeaveGroup{Request: one, Consumer: one})
		c.expect(pb.Kind_SUCCESS, nil)
	}
}

// The client may have come through a port-forward, and be unable to reach any address that the region knows.
func TestBehindASingleAddressAGroupIsJoinedAtTheServiceURL(t *testing.T) {
	layout := startRegion(t, withSingleAddress).raw().layout(&pb.LayoutLookup{Session: one, Topic: new("t")}).GetLayout()
	same(t, []any{len(layout.GetSegments()), layout.GetUrl()}, []any{1, ""})
}

// The first SUBSCRIBE finds that the topic has no owner yet, and so is relayed, to this very node.
func TestAConsumerThatWasRelayedToItsOwnNodeCanSubscribeAgain(t *testing.T) {
	r := startRegion(t, withSingleAddress)
	c, command := r.raw(), subscription("t", pb.Subscribe_EXCLUSIVE)
	c.subscribe(command)
	r.answers("GET", "/metrics", "", 200, `geminga_relayed_connections{cluster="test"} 1`)
	r.publish("t", "only")
	c.subscribe(command)
	c.flow(1)
	c.delivery()
}
