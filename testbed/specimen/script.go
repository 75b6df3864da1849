package main

import (
	"cmp"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"

	"github.com/geminga-mq/geminga/testbed/internal/specimen"
)

const (
	namespace  = "acme/shop"
	tenantPath = "/admin/v2/tenants/acme"
	shop       = "/admin/v2/namespaces/" + namespace
	topics     = "/admin/v2/persistent/" + namespace + "/"
	both       = `["eu-central","us-west"]`
)

var unbatched = pulsar.ProducerOptions{DisableBatching: true}

// write has two rounds. The first ends in a clean stop, which seals volumes and closes ledgers and cursors.
// The second ends in a kill, which leaves them open, and leaves messages that east has yet to get.
func (w *writer) write() {
	w.catalog()
	w.round("first")
	w.compact()
	w.topicPolicies()
	w.fault("stop", west, east)
	w.fault("start", west, east)

	w.round("second")
	w.call(west, http.MethodPost, topics+"plain/maxConsumers", "22")
	w.expect(topics+"plain/maxConsumers", "22", west)
	w.fault("cut", west, east)
	w.publish(place{west, "replicated"}, unbatched, texts("uncopied", 3)...)
	w.fault("kill", west, east)

	for _, at := range slices.SortedFunc(maps.Keys(w.logs), func(a, b place) int { return cmp.Compare(a.topic+a.region, b.topic+b.region) }) {
		w.contents.Streams = append(w.contents.Streams, specimen.Stream{Region: at.region, Topic: at.fullName(), Messages: w.logs[at]})
	}
	for _, stream := range w.streams {
		w.contents.Streams = append(w.contents.Streams, stream())
	}
}

func (w *writer) catalog() {
	w.set(http.MethodPut, tenantPath, `{"adminRoles":["acme-admin"],"allowedClusters":`+both+`}`)
	w.set(http.MethodPost, "/geminga/v1/tenants/acme/storageQuota", "1000000000")
	w.set(http.MethodPut, shop, `{"replication_clusters":`+both+`}`)
	w.set(http.MethodPost, shop+"/retention", `{"retentionTimeInMinutes":-1,"retentionSizeInMB":-1}`)
	w.set(http.MethodPost, shop+"/deduplication", "true")
	w.call(west, http.MethodPost, shop+"/permissions/billing", `["consume"]`)
	w.expect(shop+"/permissions", `{"billing":["consume"]}`, west, east)
	w.call(west, http.MethodPost, topics+"plain/permissions/till", `["produce"]`)
	w.expect(topics+"plain/permissions", `{"till":["produce"]}`, west, east)

	w.call(west, http.MethodPut, "/admin/v2/namespaces/acme/deleted", "")
	w.call(west, http.MethodDelete, "/admin/v2/namespaces/acme/deleted", "")
	w.expect("/admin/v2/namespaces/acme", `["`+namespace+`"]`, west, east)
	w.call(west, http.MethodPut, topics+"partitioned/partitions", "2")
	w.expect(topics+"partitioned/partitions", `{"partitions":2}`, west, east)
	w.await(east, topics+"partitioned/partitions", `"partitions":2`)
}

func (w *writer) topicPolicies() {
	w.call(west, http.MethodPost, topics+"plain/maxProducers", "11")
	w.expect(topics+"plain/maxProducers", "11", west)
	w.expect(topics+"plain/maxProducers", "null", east)
	global := topics + "plain/maxSubscriptionsPerTopic?isGlobal=true"
	w.set(http.MethodPost, global, "33")
	w.await(east, global, "33")
}

func texts(prefix string, count int) (messages []*pulsar.ProducerMessage) {
	for n := range count {
		text := fmt.Sprint(prefix, "-", n)
		messages = append(messages, &pulsar.ProducerMessage{Key: fmt.Sprint("key-", n), Payload: []byte(text), Properties: map[string]string{"of": text}})
	}
	return messages
}

func (w *writer) round(name string) {
	// The large ones fill a ledger, so that the log has several.
	plain := place{west, "plain"}
	w.publish(plain, unbatched, slices.Concat(texts(name+strings.Repeat(".", 24<<10), 3), texts(name, 7))...)
	w.consume(plain, name+"-holes", func(n int) bool { return n < 2 || n%3 == 0 }, west)

	batched := place{west, "batched"}
	w.publish(batched, pulsar.ProducerOptions{}, texts(name, 5)...)
	w.publish(batched, pulsar.ProducerOptions{CompressionType: pulsar.ZSTD}, texts(name+"-compressed", 5)...)
	w.consume(batched, name+"-part-of-a-batch", func(n int) bool { return n%2 == 1 }, west)

	for partition := range 2 {
		w.publish(place{west, fmt.Sprint("partitioned-partition-", partition)}, unbatched, texts(fmt.Sprint(name, "-", partition), 2)...)
	}
	w.publish(place{west, "compacted"}, pulsar.ProducerOptions{}, texts(name, 4)...)
	w.replicated(name)
	w.delayed(name)
	w.typed(name)
}

// replicated has two origins, a local message and a stub, and a subscription that is acked here and resumed there.
func (w *writer) replicated(name string) {
	here, there := place{west, "replicated"}, place{east, "replicated"}
	messages := texts(name+"-west", 6)
	messages[1].DisableReplication, messages[3].ReplicationClusters = true, []string{west}
	w.publish(here, unbatched, messages...)
	w.consume(there, name+"-unacked", func(int) bool { return false }, east) // so west's come first in east too
	w.publish(there, pulsar.ProducerOptions{}, texts(name+"-east", 3)...)
	w.consume(here, name+"-replicated", func(n int) bool { return n%2 == 0 }, east)
	// The acks must be on east's disk before it is stopped.
	for w.ctx.Err() == nil {
		if stats, err := w.request(west, http.MethodGet, topics+"replicated/stats", ""); err == nil &&
			strings.Contains(stats, `"synced":true`) && !strings.Contains(stats, `"synced":false`) {
			return
		}
		time.Sleep(50 * time.Millisecond)
	}
	must(w.ctx.Err())
}

// delayed has a message that is due, and one that is not. Only a Shared subscription holds it back.
func (w *writer) delayed(name string) {
	at, messages := place{west, "delayed"}, texts(name, 2)
	messages[0].DeliverAt, messages[1].DeliverAt = time.Date(2200, 1, 1, 0, 0, 0, 0, time.UTC), time.Now().Add(time.Second)
	w.publish(at, unbatched, messages...)
	w.consume(at, name, func(int) bool { return false }, west)
	w.streams[len(w.streams)-1] = func() specimen.Stream {
		due := slices.DeleteFunc(slices.Clone(w.logs[at]), func(m specimen.Message) bool { return m.Key == messages[0].Key })
		return specimen.Stream{Region: west, Topic: at.fullName(), Subscription: name, Shared: true, Messages: due}
	}
}

// typed adds a version of a schema, with a field that is named after the round.
func (w *writer) typed(name string) {
	schema := fmt.Sprintf(`{"type":"record","name":"Order","fields":[{"name":%q,"type":"string","default":""}]}`, name)
	w.publish(place{west, "typed"}, pulsar.ProducerOptions{Schema: pulsar.NewAvroSchema(schema, nil)}, &pulsar.ProducerMessage{Value: map[string]any{name: "order"}})
}

// compact leaves a thinned batch: one key of the first round is replaced, and one deleted.
func (w *writer) compact() {
	at := place{west, "compacted"}
	w.publish(at, unbatched, &pulsar.ProducerMessage{Key: "key-1", Payload: []byte("newer")}, &pulsar.ProducerMessage{Key: "key-2"})
	w.call(west, http.MethodPut, topics+"compacted/compaction", "")
	w.await(west, topics+"compacted/compaction", "SUCCESS")
	w.later(func() specimen.Stream {
		all := w.logs[at]
		return specimen.Stream{Region: west, Topic: at.fullName(), Compacted: true, Messages: slices.Concat(all[:1], all[3:5], all[6:])}
	})
}
