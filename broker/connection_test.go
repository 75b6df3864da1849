package broker_test

import (
	"errors"
	"testing"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"
	pulsarlog "github.com/apache/pulsar-client-go/pulsar/log"
	"google.golang.org/protobuf/proto"

	"github.com/geminga-mq/geminga/broker"
	"github.com/geminga-mq/geminga/cluster/regiontest"
	"github.com/geminga-mq/geminga/internal/wire"
	"github.com/geminga-mq/geminga/internal/wire/pb"
)

func TestBadFrameClosesItsConnectionAndNothingElse(t *testing.T) {
	r := startRegion(t)
	bystander := r.raw()
	bystander.produce("t", "bystander")

	for name, frame := range map[string][]byte{
		"HTTP":             []byte("GET / HTTP/1.1\r\n\r\n"),
		"a command":        wire.AppendFrame(nil, pb.Kind_PING, nil, nil),
		"a huge handshake": {0, 0x10, 0, 0},
	} {
		c := r.dial()
		c.write(frame)
		c.expectClosed(name + " in place of CONNECT")
	}
	for name, frame := range map[string][]byte{
		"empty":               {0, 0, 0, 0},
		"command too long":    {0, 0, 0, 5, 0, 0, 0, 9, 8},
		"no protobuf":         {0, 0, 0, 6, 0, 0, 0, 2, 0xff, 0xff},
		"no body":             {0, 0, 0, 6, 0, 0, 0, 2, 8, 4},
		"a broken body":       {0, 0, 0, 9, 0, 0, 0, 5, 8, 4, 4<<3 | 2, 1, 0xff},
		"an unknown command":  wire.AppendFrame(nil, 999, nil, nil),
		"a broker's command":  wire.AppendFrame(nil, pb.Kind_MESSAGE, nil, nil),
		"a second CONNECT":    wire.AppendFrame(nil, pb.Kind_CONNECT, nil, nil),
		"an unknown producer": wire.AppendFrame(nil, pb.Kind_SEND, &pb.Send{Producer: new(uint64(9))}, nil),
		"no message":          sendFrame(0, nil),
		"metadata too long":   sendFrame(0, wire.AppendChecksummed(nil, []byte{0, 0, 1, 0, 8})),
		"a negative batch":    sendWith(0, "x", &pb.Metadata{BatchSize: new(int32(-1))}),
	} {
		c := r.raw()
		c.produce("t", name)
		c.write(frame)
		c.expectClosed(name)
	}

	bystander.write(sendOf(0, "still here"))
	bystander.receipt(0)
	same(t, r.stored("t"), []string{"still here"})
}

func TestOversizedFrameIsToldItsLimit(t *testing.T) {
	r := startRegion(t)
	wide := &pb.ID{Ledger: new(int64(1)), Entry: new(int64(0)), Remaining: make([]uint64, wire.MaxBatch/64+1)}
	for name, tried := range map[string]struct {
		frame []byte
		limit string
	}{
		"a size alone":  {[]byte{0, 0x50, 0x28, 1}, "5253120"},
		"negative size": {[]byte{0xff, 0xff, 0xff, 0xff}, "5253120"},
		"a whole frame": {sendFrame(0, make([]byte, 5<<20+wire.FrameOverhead)), "5253120"},
		"a batch":       {sendWith(0, "x", &pb.Metadata{BatchSize: new(int32(wire.MaxBatch + 1))}), "1048576"},
		"an ack":        {wire.AppendFrame(nil, pb.Kind_ACK, &pb.Ack{Consumer: one, Ids: []*pb.ID{wide}}, nil), "1048576"},
	} {
		var failure pb.Failure
		c := r.raw()
		c.produce("t", name)
		c.write(tried.frame)
		c.expect(pb.Kind_ERROR, &failure)
		refused(t, errors.New(failure.GetReason()), "the limit is "+tried.limit)
		c.expectClosed(name)
	}
}

func TestSilentClientsAreDropped(t *testing.T) {
	r := startRegion(t, func(o *broker.Options) { o.KeepAlive = time.Second })
	mute, c := r.dial(), r.raw()
	for range 2 {
		c.expect(pb.Kind_PING, nil)
		c.send(pb.Kind_PONG, nil)
	}
	c.expect(pb.Kind_PING, nil)
	c.expectClosed("after an unanswered ping")
	mute.expectClosed("with no CONNECT")
}

func TestWhatIsNotBuiltIsRefusedByName(t *testing.T) {
	r := startRegion(t)
	for url, words := range map[string]string{r.options.Node.Self().Pulsar: "NotAllowedError", r.options.Node.Self().HTTP: "transactions are not supported"} {
		_, err := regiontest.NewStockClient(pulsar.NewClient, pulsar.ClientOptions{URL: url, EnableTransaction: true, Logger: pulsarlog.DefaultNopLogger()})
		refused(t, err, words)
	}

	c := r.raw()
	for _, x := range []struct {
		ask, answer pb.Kind
		body        proto.Message
		word        string
	}{
		{pb.Kind_NEW_TXN, pb.Kind_ERROR, &pb.Request{Request: one}, "transactions"},
	} {
		var failure pb.Failure
		c.send(x.ask, x.body)
		c.expect(x.answer, &failure)
		if failure.GetCode() != pb.Code_NOT_ALLOWED || failure.GetRequest() != 1 {
			t.Errorf("%v: got %v", x.ask, &failure)
		}
		refused(t, errors.New(failure.GetReason()), x.word, "not supported")
	}
}

func TestBadNamesGetASentence(t *testing.T) {
	c := startRegion(t).raw()
	for name, want := range map[string]struct {
		code pb.Code
		word string
	}{
		"two/parts":        {pb.Code_INVALID_TOPIC_NAME, "two/parts"},
		"ftp://a/b/c":      {pb.Code_INVALID_TOPIC_NAME, "persistent://"},
		"":                 {pb.Code_INVALID_TOPIC_NAME, "empty"},
		"public/nowhere/t": {pb.Code_TOPIC_NOT_FOUND, "namespace public/nowhere does not exist"},
	} {
		var reply pb.LookupReply
		c.send(pb.Kind_LOOKUP, &pb.Lookup{Topic: &name, Request: one})
		c.expect(pb.Kind_LOOKUP_RESPONSE, &reply)
		if reply.GetOutcome() != pb.LookupReply_FAILED || reply.GetCode() != want.code {
			t.Errorf("%q: got %v", name, &reply)
		}
		refused(t, errors.New(reply.GetReason()), want.word)
	}

	var failure pb.Failure
	command := subscription("t", pb.Subscribe_SHARED)
	command.Subscription = new("")
	c.send(pb.Kind_SUBSCRIBE, command)
	c.expect(pb.Kind_ERROR, &failure)
	refused(t, errors.New(failure.GetReason()), "subscription", "empty")
}

func TestRepeatedAndStrayCommandsAreHarmless(t *testing.T) {
	r := startRegion(t)
	c := r.raw()
	if first, again := c.produce("t", ""), c.produce("t", ""); first.GetName() == "" || !proto.Equal(first, again) || first.SchemaVersion == nil {
		t.Errorf("got %v and then %v", first, again)
	}
	c.flow(1) // for no consumer
	for _, kind := range []pb.Kind{pb.Kind_CLOSE_PRODUCER, pb.Kind_CLOSE_CONSUMER} {
		c.send(kind, &pb.ClientRequest{Client: new(uint64(9)), Request: one})
		c.expect(pb.Kind_SUCCESS, nil)
	}
	c.subscribe(subscription("t", pb.Subscribe_EXCLUSIVE))
	c.subscribe(subscription("t", pb.Subscribe_EXCLUSIVE))
	if stats := r.stats("t"); len(stats.Publishers) != 1 || len(stats.Subscriptions["s"].Consumers) != 1 {
		t.Errorf("got %+v", stats)
	}
}
