package broker_test

import (
	"errors"
	"testing"

	"github.com/geminga-mq/geminga/internal/wire/pb"
)

// The conformance suite v5 has the real client.

func (c *raw) layout(lookup *pb.LayoutLookup) *pb.LayoutUpdate {
	c.t.Helper()
	var update pb.LayoutUpdate
	if lookup != nil {
		c.send(pb.Kind_SCALABLE_TOPIC_LOOKUP, lookup)
	}
	c.expect(pb.Kind_SCALABLE_TOPIC_UPDATE, &update)
	return &update
}

func topicsOf[S interface{ GetTopic() string }](segments []S) (all []string) {
	for _, s := range segments {
		all = append(all, s.GetTopic())
	}
	return all
}

func partitionsOfT(indexes ...string) (all []string) {
	for _, i := range indexes {
		all = append(all, "persistent://public/default/t-partition-"+i)
	}
	return all
}

func TestALayoutHasASegmentForEachPartition(t *testing.T) {
	r := startRegion(t)
	c := r.raw()
	plain := c.layout(&pb.LayoutLookup{Session: one, Topic: new("plain")})
	same(t, append(topicsOf(plain.GetLayout().GetSegments()), plain.GetTopic()), []string{"persistent://public/default/plain", "topic://public/default/plain"})

	r.answers("PUT", topics+"t/partitions", "2", 204, "")
	first := c.layout(&pb.LayoutLookup{Session: one, Topic: new("topic://public/default/t")}).GetLayout()
	same(t, topicsOf(first.GetSegments()), partitionsOfT("0", "1"))
	r.answers("POST", topics+"t/partitions", "3", 204, "")
	grown := c.layout(nil).GetLayout()
	same(t, topicsOf(grown.GetSegments()), partitionsOfT("0", "1", "2"))
	if grown.GetEpoch() <= first.GetEpoch() || grown.Segments[2].GetEnd() != 65535 {
		t.Errorf("after %v came %v", first, grown)
	}

	for topic, words := range map[string]string{"missing": "does not exist", "t-partition-0": "whole topics", "non-persistent://public/default/t": "non-persistent"} {
		refused(t, errors.New(c.layout(&pb.LayoutLookup{Session: one, Topic: &topic, MayCreate: new(false)}).GetReason()), words)
	}
}

func TestAGroupSharesPartitions(t *testing.T) {
	r := startRegion(t)
	r.answers("PUT", topics+"t/partitions", "2", 204, "")
	join := func(name string, want ...string) *raw {
		var joined pb.GroupJoined
		c := r.raw()
		c.send(pb.Kind_SCALABLE_TOPIC_SUBSCRIBE, &pb.JoinGroup{Request: one, Consumer: one, Topic: new("topic://public/default/t"), Group: new("g"), Name: &name})
		c.expect(pb.Kind_SCALABLE_TOPIC_SUBSCRIBE_RESPONSE, &joined)
		same(t, topicsOf(joined.GetAssignment().GetSegments()), partitionsOfT(want...))
		return c
	}
	a := join("a", "0", "1")
	expect := func(want ...string) {
		t.Helper()
		var update pb.AssignmentUpdate
		a.expect(pb.Kind_SCALABLE_TOPIC_ASSIGNMENT_UPDATE, &update)
		same(t, topicsOf(update.GetAssignment().GetSegments()), partitionsOfT(want...))
	}
	b := join("b", "1")
	expect("0")
	r.answers("POST", topics+"t/partitions", "3", 204, "")
	expect("0", "2")
	b.send(pb.Kind_SCALABLE_TOPIC_UNSUBSCRIBE, &pb.LeaveGroup{Request: one, Consumer: one})
	b.expect(pb.Kind_SUCCESS, nil)
	expect("0", "1", "2")
}

func TestPulsar5sWatchesAreRefusedByName(t *testing.T) {
	c := startRegion(t).raw()
	var scalable pb.ScalableTopicsRefused
	var coordinators pb.CoordinatorsRefused
	c.send(pb.Kind_WATCH_SCALABLE_TOPICS, &pb.Request{Request: one})
	c.expect(pb.Kind_WATCH_SCALABLE_TOPICS_UPDATE, &scalable)
	refused(t, errors.New(scalable.GetReason()), "WATCH_SCALABLE_TOPICS", "not supported")
	c.send(pb.Kind_WATCH_TC_ASSIGNMENTS, &pb.Request{Request: one})
	c.expect(pb.Kind_WATCH_TC_ASSIGNMENTS_UPDATE, &coordinators)
	refused(t, errors.New(coordinators.GetReason()), "WATCH_TC_ASSIGNMENTS", "transactions")
	c.send(pb.Kind_WATCH_SCALABLE_TOPICS_CLOSE, &pb.Request{Request: one})
	c.send(pb.Kind_WATCH_TC_ASSIGNMENTS_CLOSE, &pb.Request{Request: one})
	c.sync()
}
