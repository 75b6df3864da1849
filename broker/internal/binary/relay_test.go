package binary

import (
	"cmp"
	"testing"

	"google.golang.org/protobuf/proto"

	"github.com/geminga-mq/geminga/internal/wire"
	"github.com/geminga-mq/geminga/internal/wire/pb"
)

// A client whose SUBSCRIBE has timed out closes the consumer and subscribes again, and the owner answers in any order.
func TestALateAnswerDoesNotCloseARouteThatWasOpenedSince(t *testing.T) {
	const first, closing, second, last = 1, 2, 3, 4
	answers := map[uint64]pb.Kind{first: pb.Kind_ERROR, closing: pb.Kind_SUCCESS, second: pb.Kind_SUCCESS, last: pb.Kind_SUCCESS}
	for _, order := range [][]uint64{{first, closing, second}, {closing, second, first}, {first, second, closing}} {
		r, key := &relay{}, routeKey{7, true}
		r.start()
		defer r.stop()
		u := newUpstream(r, "owner")
		r.upstreams[u.node] = u
		subscribe := func(request uint64) {
			if err := cmp.Or(r.beginLocating(key, request, false), r.assign(&key, u, pb.Kind_SUBSCRIBE, request)); err != nil {
				t.Fatal(err)
			}
		}
		closeConsumer := func(request uint64) {
			body, _ := proto.Marshal(&pb.ClientRequest{Client: &key.id, Request: &request})
			r.upstreamFor(wire.Frame{Kind: pb.Kind_CLOSE_CONSUMER, Body: body})
		}
		answer := func(request uint64) {
			body, _ := proto.Marshal(&pb.Request{Request: &request})
			r.observe(u, wire.Frame{Kind: answers[request], Body: body})
		}
		subscribe(first)
		closeConsumer(closing)
		subscribe(second)
		for _, request := range order {
			answer(request)
		}
		if r.isIdle() {
			t.Errorf("after answers in the order %v, the relay takes the consumer for closed", order)
		}
		closeConsumer(last)
		answer(last)
		if !r.isIdle() {
			t.Errorf("after answers in the order %v and a close, the relay takes the consumer for open", order)
		}
	}
}
