package broker_test

import (
	"context"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"testing"

	"github.com/apache/pulsar-client-go/pulsar"
	"github.com/coder/websocket"
	"github.com/coder/websocket/wsjson"

	"github.com/geminga-mq/geminga/broker"
	"github.com/geminga-mq/geminga/cluster/regiontest"
	"github.com/geminga-mq/geminga/internal/names"
)

type fields = map[string]any

// frame is anything that a socket is sent.
type frame struct {
	Result, ErrorMsg, Context, MessageID, Key, PublishTime string
	Payload                                                []byte
	Properties                                             map[string]string
	RedeliveryCount                                        int
	EndOfTopic                                             *bool
}

type socket struct {
	t    *testing.T
	ctx  context.Context
	conn *websocket.Conn
}

// upgrade returns a socket, or else the status and the body of the refusal.
func (r *region) upgrade(path string, header http.Header) (*socket, string) {
	ctx, cancel := context.WithTimeout(r.t.Context(), 2*patience)
	r.t.Cleanup(cancel)
	conn, response, err := websocket.Dial(ctx, r.options.Node.Self().HTTP+path, &websocket.DialOptions{HTTPHeader: header})
	if err != nil {
		defer response.Body.Close()
		return nil, fmt.Sprint(response.StatusCode, " ", string(must(io.ReadAll(response.Body))))
	}
	conn.SetReadLimit(-1)
	r.t.Cleanup(func() { _ = conn.CloseNow() })
	return &socket{r.t, ctx, conn}, ""
}

func socketPath(role, rest string) string {
	return "/ws/v2/" + role + "/persistent/public/default/" + rest
}

func (r *region) socket(role, rest string) *socket {
	r.t.Helper()
	s, refusal := r.upgrade(socketPath(role, rest), nil)
	if s == nil {
		r.t.Fatalf("%s %s: %s", role, rest, refusal)
	}
	return s
}

func (s *socket) send(value any) {
	s.t.Helper()
	check(s.t, wsjson.Write(s.ctx, s.conn, value))
}

func (s *socket) next() (f frame) {
	s.t.Helper()
	check(s.t, wsjson.Read(s.ctx, s.conn, &f))
	return f
}

func (s *socket) publish(payloads ...string) (ids []string) {
	s.t.Helper()
	for _, payload := range payloads {
		s.send(fields{"payload": []byte(payload)})
		receipt := s.next()
		ids = append(ids, receipt.MessageID)
		if receipt.Result != "ok" {
			s.t.Fatalf("got %+v", receipt)
		}
	}
	return ids
}

func (s *socket) expect(payloads ...string) (frames []frame) {
	s.t.Helper()
	for _, want := range payloads {
		f := s.next()
		frames = append(frames, f)
		if string(f.Payload) != want {
			s.t.Fatalf("got %.200v with %.40q, want %.40q", f.MessageID, f.Payload, want)
		}
	}
	return frames
}

func (s *socket) ack(frames ...frame) {
	for _, f := range frames {
		s.send(fields{"messageId": f.MessageID})
	}
}

// atEnd also shows that no message was sent before the answer.
func (s *socket) atEnd() bool {
	s.t.Helper()
	s.send(fields{"type": "isEndOfTopic"})
	f := s.next()
	if f.EndOfTopic == nil {
		s.t.Fatalf("got the message %q, want none", f.Payload)
	}
	return *f.EndOfTopic
}

func (s *socket) expectClose(code websocket.StatusCode) {
	s.t.Helper()
	if _, frame, err := s.conn.Read(s.ctx); websocket.CloseStatus(err) != code {
		s.t.Fatalf("got %.100q and %v, want the socket closed with %d", frame, err, code)
	}
}

func (r *region) awaitBacklog(topic string, want int64) {
	r.t.Helper()
	regiontest.Eventually(r.t, fmt.Sprint("the backlog is ", want), func() bool { return r.stats(topic).Subscriptions["s"].MsgBacklog == want })
}

func TestSocketsAndStockClientsUnderstandEachOther(t *testing.T) {
	r := startRegion(t, func(o *broker.Options) { o.MaxMessageSize = 100_000 })

	stock := r.consumer(pulsar.ConsumerOptions{Topic: "out"})
	for _, codec := range []string{"NONE", "LZ4", "ZLIB", "ZSTD", "SNAPPY"} {
		producer := r.socket("producer", "out?compressionType="+codec)
		producer.send(fields{"payload": []byte(codec), "key": "k", "properties": fields{"a": "b"}, "context": "7", "eventTime": "2020-01-01T00:00:00Z"})
		receipt, m := producer.next(), r.expect(stock, codec)[0]
		id := must(pulsar.DeserializeMessageID(must(base64.StdEncoding.DecodeString(receipt.MessageID))))
		if receipt.Context != "7" || id.EntryID() != m.ID().EntryID() || m.Key() != "k" || m.Properties()["a"] != "b" || m.EventTime().UTC().Year() != 2020 {
			t.Fatalf("got %+v for %+v", m, receipt)
		}
	}

	r.put(pulsar.ProducerOptions{Topic: "in", CompressionType: pulsar.ZSTD}, "a=1", "b=2", "c=3")
	large := strings.Repeat("large", 50_000)
	r.put(pulsar.ProducerOptions{Topic: "in", DisableBatching: true, EnableChunking: true}, "d="+large)
	const durable = "in/s?subscriptionInitialPosition=Earliest"
	consumer := r.socket("consumer", durable)
	frames := consumer.expect("1", "2", "3", large)
	consumer.ack(frames[1], frames[3])
	r.awaitBacklog("in", 1)
	check(t, consumer.conn.Close(websocket.StatusNormalClosure, ""))
	consumer = r.socket("consumer", durable)
	consumer.ack(consumer.expect("1", "3")...)
	r.awaitBacklog("in", 0)
	r.socket("reader", "in?messageId="+url.QueryEscape(frames[0].MessageID)).expect("2", "3", large)

	if consumer.atEnd() {
		t.Fatal("the topic has ended early")
	}
	r.http(http.MethodPost, topics+"in/terminate")
	regiontest.Eventually(t, "the topic ends", consumer.atEnd)
	consumer.send(fields{"type": "unsubscribe"})
	consumer.expectClose(websocket.StatusNormalClosure)
	if _, left := r.stats("in").Subscriptions["s"]; left {
		t.Fatal("the subscription is still there")
	}

	r.put(pulsar.ProducerOptions{Topic: "state"}, "a=1", "b=1", "a=2")
	r.compact("state")
	r.socket("reader", "state?messageId=earliest&readCompacted=true").expect("1", "2")

	older, refusal := r.upgrade("/ws/producer/persistent/public/global/default/out", nil)
	if older == nil {
		t.Fatal(refusal)
	}
	older.publish("older")
	r.expect(stock, "older")
}

func TestASocketIsSentOnlyWhatItHasRoomFor(t *testing.T) {
	r := startRegion(t)
	push, pull := r.socket("consumer", "paced/s?receiverQueueSize=2"), r.socket("consumer", "paced/pull?pullMode=true")
	reader := r.socket("reader", "paced?receiverQueueSize=2")
	r.put(pulsar.ProducerOptions{Topic: "paced"}, "=1", "=2", "=3", "=4")
	for _, s := range []*socket{push, reader} {
		frames := s.expect("1", "2")
		s.atEnd()
		s.ack(frames[0])
		s.expect("3")
		s.atEnd()
	}
	pull.atEnd()
	pull.send(fields{"type": "permit", "permitMessages": 3})
	pull.expect("1", "2", "3")
	pull.atEnd()

	// What is turned down, or not acked in time, comes again, and then goes to the dead letters.
	dead := r.consumer(pulsar.ConsumerOptions{Topic: "jobs-s-DLQ"})
	picky := r.socket("consumer", "jobs/s?subscriptionType=Shared&negativeAckRedeliveryDelay=1&maxRedeliverCount=1")
	slow := r.socket("consumer", "jobs/slow?ackTimeoutMillis=50")
	r.socket("producer", "jobs").publish("job")
	for count := range 2 {
		f := picky.expect("job")[0]
		same(t, []int{f.RedeliveryCount}, []int{count})
		picky.send(fields{"type": "negativeAcknowledge", "messageId": f.MessageID})
	}
	same(t, []string{r.expect(dead, "job")[0].Properties()["REAL_TOPIC"]}, []string{"persistent://public/default/jobs"})
	r.awaitBacklog("jobs", 0)
	slow.expect("job", "job")
}

func TestSocketsOutliveAnUnloadOfTheirPartitions(t *testing.T) {
	r := startRegion(t)
	check(t, r.options.Catalog.Partitions.Create(t.Context(), names.Topic{Persistent: true, Namespace: public, Local: "wide"}, 3))
	producer, consumer, reader := r.socket("producer", "wide"), r.socket("consumer", "wide/s"), r.socket("reader", "wide")
	r.unload("wide")
	const count = 60
	for i := range count {
		producer.send(fields{"payload": fmt.Append(nil, i), "key": fmt.Sprint("key", i%6)})
		if i == count/2 {
			r.unload("wide")
		}
	}
	for range count {
		same(t, []string{producer.next().Result}, []string{"ok"})
	}
	for _, s := range []*socket{consumer, reader} {
		for seen, ids := map[string]bool{}, map[string]bool{}; len(seen) < count; {
			f := s.next()
			if s == reader && ids[f.MessageID] {
				t.Fatalf("the reader got %q again", f.Payload)
			}
			seen[string(f.Payload)], ids[f.MessageID] = true, true
			s.ack(f)
		}
	}

	// A key goes where a stock client sends it.
	r.put(unbatched("wide"), "key0=stock", "key1=stock", "key2=stock")
	for partition := range 3 {
		reader := must(r.client.CreateReader(pulsar.ReaderOptions{Topic: fmt.Sprint("wide-partition-", partition), StartMessageID: pulsar.EarliestMessageID()}))
		pairs, _ := r.pairs(reader)
		reader.Close()
		for i := range 3 {
			if slices.Contains(pairs, fmt.Sprintf("key%d=stock", i)) != slices.Contains(pairs, fmt.Sprintf("key%d=%d", i, i)) {
				t.Fatalf("partition %d has %v", partition, pairs)
			}
		}
	}
}

func TestBadInputOnASocketGetsItsCode(t *testing.T) {
	r := startRegion(t, func(o *broker.Options) { o.MaxMessageSize = 1000 })
	producer, holder := r.socket("producer", "strict"), r.socket("consumer", "strict/s")
	for input, want := range map[string]string{
		`{"payload": `:                       "send-error:3",
		`{"payload": "", "properties": [1]}`: "send-error:3",
		`{"context": "1"}`:                   "send-error:7",
		`{"payload": "not base64!"}`:         "send-error:7",
		string(must(json.Marshal(fields{"payload": make([]byte, 20_000)}))): "send-error:8",
	} {
		check(t, producer.conn.Write(producer.ctx, websocket.MessageText, []byte(input)))
		if got := producer.next(); got.Result != want || got.ErrorMsg == "" {
			t.Errorf("%.40s: got %+v, want %s", input, got, want)
		}
	}
	producer.publish("fine")
	holder.expect("fine")
	producer.send(fields{"payload": make([]byte, 60_000)})
	producer.expectClose(websocket.StatusMessageTooBig)

	for i, command := range []any{"text", fields{}, fields{"messageId": "AAAA"}, fields{"type": "permit"}} {
		consumer := r.socket("consumer", fmt.Sprint("strict/bad", i))
		consumer.send(command)
		consumer.expectClose(4003)
	}
	for path, want := range map[string]string{
		socketPath("consumer", "strict/s"):                                            "409",
		socketPath("consumer", "strict/t?subscriptionType=Any"):                       "400",
		socketPath("consumer", "strict/t?subscriptionType=Shared&readCompacted=true"): "400",
		socketPath("reader", "strict?messageId=first"):                                "400",
		socketPath("producer", "strict?sendTimeoutMillis=soon"):                       "400",
		"/ws/v2/producer/persistent/public/missing/strict":                            "404",
	} {
		if _, got := r.upgrade(path, nil); !strings.HasPrefix(got, want+` {"reason"`) {
			t.Errorf("%s: got %q, want %s", path, got, want)
		}
	}
	for origin, trusted := range map[string]bool{"https://elsewhere.example": false, "null": false, "http://localhost:3000": true, r.options.Node.Self().HTTP: true} {
		if s, refusal := r.upgrade(socketPath("reader", "strict"), http.Header{"Origin": {origin}}); (s != nil) != trusted {
			t.Errorf("a page from %s got %q", origin, refusal)
		}
	}
}
