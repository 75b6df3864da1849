package broker_test

import (
	"context"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"net/http"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"

	"github.com/geminga-mq/geminga/cluster/regiontest"
	"github.com/geminga-mq/geminga/internal/batch"
	"github.com/geminga-mq/geminga/internal/wire"
	"github.com/geminga-mq/geminga/internal/wire/pb"
	"github.com/geminga-mq/geminga/policy"
	"github.com/geminga-mq/geminga/storage"
)

// put sends messages of the form "key=value", in one batch unless the options disable that. "key=" is a tombstone.
func (r *region) put(o pulsar.ProducerOptions, pairs ...string) []pulsar.MessageID {
	r.t.Helper()
	o.BatchingMaxPublishDelay = time.Hour
	producer := r.producer(o)
	defer producer.Close()
	ids, results := make([]pulsar.MessageID, len(pairs)), make(chan error, len(pairs))
	for i, pair := range pairs {
		key, value, _ := strings.Cut(pair, "=")
		message := &pulsar.ProducerMessage{Key: key}
		if value != "" {
			message.Payload = []byte(value)
		}
		producer.SendAsync(r.t.Context(), message, func(id pulsar.MessageID, _ *pulsar.ProducerMessage, err error) {
			ids[i] = id
			results <- err
		})
	}
	check(r.t, producer.FlushWithCtx(r.t.Context()))
	for range pairs {
		check(r.t, <-results)
	}
	return ids
}

func unbatched(topic string) pulsar.ProducerOptions {
	return pulsar.ProducerOptions{Topic: topic, DisableBatching: true}
}

func (r *region) compact(topic string) {
	r.t.Helper()
	r.http(http.MethodPut, topics+topic+"/compaction")
	regiontest.Eventually(r.t, "the compaction succeeds", func() bool {
		return strings.Contains(string(r.http(http.MethodGet, topics+topic+"/compaction")), `"SUCCESS"`)
	})
}

func (r *region) compactedReader(topic string) pulsar.Reader {
	reader := must(r.client.CreateReader(pulsar.ReaderOptions{
		Topic: topic, StartMessageID: pulsar.EarliestMessageID(), StartMessageIDInclusive: true, ReadCompacted: true, ReceiverQueueSize: 1,
	}))
	r.t.Cleanup(reader.Close)
	return reader
}

func (r *region) pairs(reader pulsar.Reader) (pairs []string, messages []pulsar.Message) {
	ctx, cancel := context.WithTimeout(r.t.Context(), patience)
	defer cancel()
	for reader.HasNext() {
		m := must(reader.Next(ctx))
		pairs, messages = append(pairs, m.Key()+"="+string(m.Payload())), append(messages, m)
	}
	return pairs, messages
}

func (r *region) expectCompacted(topic string, want ...string) []pulsar.Message {
	r.t.Helper()
	reader := r.compactedReader(topic)
	defer reader.Close()
	got, messages := r.pairs(reader)
	same(r.t, got, want)
	return messages
}

func (r *region) ledgersOf(component string) []storage.LedgerInfo {
	return slices.DeleteFunc(must(r.options.Storage.Ledgers(r.t.Context())), func(l storage.LedgerInfo) bool { return l.Metadata["component"] != component })
}

func TestCompactionKeepsTheLatestLiveValues(t *testing.T) {
	r := startRegion(t)

	// Go marks its tombstone as null. C++ and Python send an empty value, perhaps compressed.
	r.put(unbatched("single"), "k1=a", "k2=b", "k3=c", "k4=d", "=keyless", "k2=B", "k1=")
	c := r.raw()
	c.produce("single", "empty")
	metadata, _, err := wire.Parts(must((&batch.Draft{Producer: "empty", PublishTime: 1, Key: new("k4"), Payload: []byte("x")}).Encode()))
	check(t, err)
	c.write(sendFrame(0, wire.FromParts(append(slices.Clone(metadata), 9<<3, 0), nil)))
	c.receipt(0)
	r.compact("single")
	r.expectCompacted("single", "k3=c", "=keyless", "k2=B")

	ledger := r.ledgersOf("compacted-ledger")[0]
	to := must(pulsar.DeserializeMessageID(must(base64.StdEncoding.DecodeString(ledger.Metadata["pulsar/compactedTo"]))))
	if ledger.Entries != 3 || ledger.State != "CLOSED" || to.EntryID() != 7 || ledger.Metadata["pulsar/compactedTopic"] != "persistent://public/default/single" {
		t.Fatalf("the compacted ledger is %+v", ledger)
	}
	var stats struct {
		Compaction struct{ LastCompactionRemovedEventCount int }
	}
	check(t, json.Unmarshal(r.http(http.MethodGet, topics+"single/stats"), &stats))
	if stats.Compaction.LastCompactionRemovedEventCount != 5 {
		t.Fatalf("the stats are %+v", stats)
	}

	r.put(unbatched("single"), "k3=", "k2=")
	r.expectCompacted("single", "k3=c", "=keyless", "k2=B", "k3=", "k2=")
	if n := len(r.stored("single")); n < 9 {
		t.Fatalf("a reader of the whole topic gets only %d messages", n)
	}
	r.put(unbatched("gone"), "k=v", "k=")
	r.compact("gone")
	r.expectCompacted("gone")

	for _, codec := range []pulsar.CompressionType{pulsar.NoCompression, pulsar.LZ4, pulsar.ZLib, pulsar.ZSTD, pulsar.SNAPPY} {
		topic := fmt.Sprint("batches-", codec)
		o := pulsar.ProducerOptions{Topic: topic, CompressionType: codec}
		first := r.put(o, "dead=", "a=1", "b=1", "c=1")
		r.compact(topic)
		second := r.put(o, "b=2", "d=1", "d=2", "c=")
		r.compact(topic)
		for i, m := range r.expectCompacted(topic, "a=1", "b=2", "d=2") {
			want := []pulsar.MessageID{first[1], second[0], second[2]}[i]
			if id := m.ID(); id.LedgerID() != want.LedgerID() || id.EntryID() != want.EntryID() || id.BatchIdx() != want.BatchIdx() {
				t.Fatalf("%s: message %d has the id %v, index %d", topic, i, id, id.BatchIdx())
			}
		}
	}
	view := must(r.client.CreateTableView(pulsar.TableViewOptions{Topic: "batches-1", Schema: pulsar.NewBytesSchema(nil), SchemaValueType: reflect.TypeFor[[]byte]()}))
	defer view.Close()
	same(t, slices.Sorted(slices.Values(view.Keys())), []string{"a", "b", "d"})
}

func TestTheCompactedViewOutlivesTheLog(t *testing.T) {
	r := startRegion(t)
	check(t, r.options.Catalog.Namespaces.SetPolicies(t.Context(), public, policy.Policies{Retention: &policy.Retention{}, CompactionThreshold: new(int64(1 << 30))}.Values()))
	r.http(http.MethodPut, topics+"state")
	r.http(http.MethodPut, topics+"state/subscription/all")
	ids := r.put(unbatched("state"), "a=1", "b=1", "c=1", "a=2")
	early := time.Now()
	regiontest.Eventually(t, "the clock moves", func() bool { return time.Since(early) > 2*time.Millisecond })
	between := time.Now()
	r.put(pulsar.ProducerOptions{Topic: "state"}, "d=1", "e=1", "e=")
	r.http(http.MethodPost, topics+"state/subscription/all/skip_all")
	r.unload("state")

	check(t, r.options.Catalog.Namespaces.SetPolicies(t.Context(), public, policy.Policies{CompactionThreshold: new(int64(1))}.Values()))
	regiontest.Eventually(t, "the threshold has the topic compacted, and then trimmed", func() bool {
		return !slices.ContainsFunc(r.ledgersOf("managed-ledger"), func(l storage.LedgerInfo) bool { return l.ID == ids[0].LedgerID() })
	})
	r.unload("state")
	same(t, r.stored("state"), nil)

	reader := r.compactedReader("state")
	for _, step := range []struct {
		seek func() error
		want []string
	}{
		{func() error { return nil }, []string{"b=1", "c=1", "a=2", "d=1"}},
		{func() error { return reader.Seek(ids[2]) }, []string{"c=1", "a=2", "d=1"}},
		{func() error { return reader.Seek(ids[0]) }, []string{"b=1", "c=1", "a=2", "d=1"}},
		{func() error { return reader.SeekByTime(between) }, []string{"d=1"}},
	} {
		check(t, step.seek())
		got, _ := r.pairs(reader)
		same(t, got, step.want)
	}
	reader.Close()

	// A durable subscription keeps its place among entries that the log no longer has.
	options := pulsar.ConsumerOptions{Topic: "state", ReadCompacted: true, AckWithResponse: true, EnableBatchIndexAcknowledgment: true}
	consumer := r.consumer(options)
	check(t, consumer.Ack(r.expect(consumer, "1")[0]))
	consumer.Close()
	r.unload("state")
	consumer = r.consumer(options)
	for _, m := range r.expect(consumer, "1", "2", "1") {
		check(t, consumer.Ack(m))
	}
	regiontest.Eventually(t, "the backlog is empty", func() bool { return r.stats("state").Subscriptions["s"].MsgBacklog == 0 })
	consumer.Close()

	r.http(http.MethodDelete, topics+"state")
	if left := r.ledgersOf("compacted-ledger"); len(left) > 0 {
		t.Fatalf("the deleted topic has left %v", left)
	}
}

func TestAReaderThatHasAValueGetsItsTombstone(t *testing.T) {
	r := startRegion(t)
	r.put(unbatched("racing"), "a=1", "b=1", "c=1")
	r.compact("racing")
	c := r.raw()
	command := subscription("racing", pb.Subscribe_EXCLUSIVE)
	command.Compacted, command.Durable = new(true), new(false)
	c.subscribe(command)
	c.flow(1)
	c.delivery()
	r.put(unbatched("racing"), "a=", "b=2")
	r.compact("racing")
	c.flow(10)
	var entries []int64
	for range 3 {
		entries = append(entries, c.delivery().Id.GetEntry())
	}
	same(t, entries, []int64{2, 3, 4})
}
