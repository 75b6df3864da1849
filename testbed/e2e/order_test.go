package e2e

import (
	"fmt"
	"maps"
	"net/http"
	"reflect"
	"slices"
	"testing"

	"github.com/apache/pulsar-client-go/pulsar"
)

func keyAndValue(m pulsar.Message) string { return m.Key() + "=" + string(m.Payload()) }

func (n node) awaitEntries(topic string, count int64) {
	n.t.Helper()
	eventually(n.t, func() error {
		stats, err := n.admin().Topics().GetInternalStats(topicName(n.t, topic))
		if err != nil {
			return err
		}
		return equal("entries in "+n.Name, stats.NumberOfEntries, count)
	})
}

func TestAProducerIsInOrderInARegionThatWasAwayWhileItMoved(t *testing.T) {
	t.Parallel()
	d := up(t)
	const topic = "public/global/moved"
	d.retain(topic)
	d.fault("cut", west, south)
	d.fault("cut", eu, south)
	var values []string
	for _, region := range []string{west, eu, west, eu} {
		producer := d.in(region).producer(pulsar.ProducerOptions{Topic: topic, Name: "p", DisableBatching: true})
		for range 10 {
			values = append(values, fmt.Sprint(len(values)))
			_, err := producer.Send(deadline(t), &pulsar.ProducerMessage{Key: "k", Payload: []byte(values[len(values)-1])})
			check(t, err)
		}
		producer.Close()
		d.in(west).awaitEntries(topic, int64(len(values)))
		d.in(eu).awaitEntries(topic, int64(len(values)))
	}

	// The region that it wrote in first is gone, so the other has to relay.
	d.fault("kill", west)
	d.fault("heal")
	d.in(south).expect(topic, values...)
	d.in(south).compactsTo(topic, keyAndValue, "k=39")
}

func (n node) tableView(topic string) pulsar.TableView {
	n.t.Helper()
	view, err := n.client().CreateTableView(pulsar.TableViewOptions{
		Topic: topic, Schema: pulsar.NewBytesSchema(nil), SchemaValueType: reflect.TypeFor[[]byte](),
	})
	check(n.t, err)
	n.t.Cleanup(view.Close)
	return view
}

func tableIs(what string, view pulsar.TableView, want ...string) error {
	var got []string
	for _, key := range slices.Sorted(slices.Values(view.Keys())) {
		got = append(got, fmt.Sprintf("%s=%s", key, view.Get(key)))
	}
	return sameSet(what, got, want)
}

func TestRegionsAgreeOnKeysThatTheyWroteAtOnce(t *testing.T) {
	t.Parallel()
	d := up(t)
	const topic = "public/global/keys"
	d.retain(topic)
	views := map[string]pulsar.TableView{west: d.in(west).tableView(topic), eu: d.in(eu).tableView(topic)}
	d.fault("cut", eu, west)
	d.fault("cut", eu, south)
	d.in(eu).put(topic, true, "both=eu", "deleted=eu", "eu=eu", "revived=")
	d.in(eu).put(topic, false, "last=eu")
	d.in(west).put(topic, false, "both=west", "deleted=", "revived=west", "last=west")
	for _, region := range []string{eu, west} {
		const path = "/admin/v2/persistent/" + topic + "/compaction"
		_, err := d.in(region).request(http.MethodPut, path)
		check(t, err)
		eventually(t, func() error { return contains("the compaction", d.in(region).get(path), "SUCCESS") })
	}
	d.fault("heal")

	want := []string{"both=west", "eu=eu", "revived=west", "last=west"}
	for _, region := range []string{west, eu, south} {
		d.in(region).awaitEntries(topic, 6)
	}
	// In us-west the log now ends with a message that is outranked, for which a new view must not wait.
	check(t, tableIs("a new table view", d.in(west).tableView(topic), want...))
	d.in(eu).put(topic, false, "end=eu")
	want = append(want, "end=eu")
	for _, region := range slices.Sorted(maps.Keys(views)) {
		eventually(t, func() error { return tableIs("the table view in "+region, views[region], want...) })
	}
	for _, region := range []string{west, eu, south} {
		d.in(region).compactsTo(topic, keyAndValue, want...)
	}
}

func TestACompactedReaderThatMovesEndsOnTheLaterValue(t *testing.T) {
	t.Parallel()
	d := up(t)
	const topic = "public/global/table"
	d.retain(topic)
	d.fault("cut", eu, west)
	d.fault("cut", eu, south)
	d.in(eu).put(topic, false, "k=earlier")
	d.in(west).put(topic, false, "k=later")
	saved, err := d.in(west).producer(pulsar.ProducerOptions{Topic: topic}).Send(deadline(t), &pulsar.ProducerMessage{Key: "other", Payload: []byte("1")})
	check(t, err)
	d.fault("heal")
	d.in(eu).awaitEntries(topic, 3)

	// It has had the later value in one region. The other has the earlier one before that.
	reader, err := d.in(eu).client().CreateReader(pulsar.ReaderOptions{Topic: topic, StartMessageID: saved, ReadCompacted: true})
	check(t, err)
	defer reader.Close()
	d.in(eu).put(topic, false, "end=1")
	for table := map[string]string{"k": "later"}; table["end"] == ""; {
		message, err := reader.Next(deadline(t))
		check(t, err)
		table[message.Key()] = string(message.Payload())
		if message.Key() == "end" {
			check(t, equal("the last value", table["k"], "later"))
		}
	}
}
