package e2e

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/apache/pulsar-client-go/pulsar"
	"github.com/apache/pulsar-client-go/pulsaradmin/pkg/utils"
)

// avroRecord is an Avro record with a number and, unless it is empty, one more field of that name.
type avroRecord string

// A shape with a name in capitals has no default for it, and so is incompatible with any other.
func (s avroRecord) text() string {
	field := ""
	if s != "" {
		field = `,{"name":"` + string(s) + `","type":"string"}`
	}
	if strings.ToLower(string(s)) == string(s) {
		field = strings.Replace(field, "}", `,"default":""}`, 1)
	}
	return `{"type":"record","name":"Order","fields":[{"name":"n","type":"int"}` + field + `]}`
}

func (s avroRecord) schema() pulsar.Schema { return pulsar.NewAvroSchema(s.text(), nil) }

func (s avroRecord) value(n int) map[string]any {
	if s == "" {
		return map[string]any{"n": n}
	}
	return map[string]any{"n": n, string(s): "set"}
}

func (n node) upload(topic string, s avroRecord) {
	n.t.Helper()
	check(n.t, n.admin().Schemas().CreateSchemaByPayload(topic, utils.PostSchemaPayload{SchemaType: "AVRO", Schema: s.text()}))
}

func (n node) publishTyped(topic string, s avroRecord, count int) {
	n.t.Helper()
	producer := n.producer(pulsar.ProducerOptions{Topic: topic, Schema: s.schema(), BatchingMaxMessages: 10})
	defer producer.Close()
	outcomes := make(chan error, count)
	for i := range count {
		producer.SendAsync(deadline(n.t), &pulsar.ProducerMessage{Value: s.value(i)}, func(_ pulsar.MessageID, _ *pulsar.ProducerMessage, err error) { outcomes <- err })
	}
	for range count {
		check(n.t, <-outcomes)
	}
}

// expectTyped checks that so many messages of each shape come, and that each decodes as it was written the
// moment that it does. The consumer has the first shape. It returns the versions that the messages named.
func (n node) expectTyped(topic string, count int, shapes ...avroRecord) (versions map[int64]bool) {
	n.t.Helper()
	consumer := n.consumer(pulsar.ConsumerOptions{
		Topic: topic, SubscriptionName: subscription, SubscriptionInitialPosition: pulsar.SubscriptionPositionEarliest, Schema: shapes[0].schema(),
	})
	defer consumer.Close()
	receive := firstDeliveries(n.t, consumer)
	var got, want []string
	versions = map[int64]bool{}
	for i := range count * len(shapes) {
		message, err := receive()
		check(n.t, err)
		var value map[string]any
		check(n.t, message.GetSchemaValue(&value))
		got, want = append(got, fmt.Sprint(value)), append(want, fmt.Sprint(shapes[i/count].value(i%count)))
		versions[int64(binary.BigEndian.Uint64(message.SchemaVersion()))] = true
	}
	check(n.t, sameSet("the messages in "+n.Name, got, want))
	return versions
}

// schemaVersions lists a topic's versions in their order.
func (n node) schemaVersions(topic string) (versions []int64, err error) {
	all, err := n.admin().Schemas().GetAllSchemas(topic)
	for _, s := range all {
		versions = append(versions, s.Version)
	}
	return versions, err
}

// awaitSchemas waits until the nodes list the same versions in the same order, and so many.
func awaitSchemas(topic string, count int, nodes ...node) (versions []int64) {
	nodes[0].t.Helper()
	eventually(nodes[0].t, func() (err error) {
		versions, err = nodes[0].schemaVersions(topic)
		for _, n := range nodes {
			theirs, problem := n.schemaVersions(topic)
			err = cmp.Or(err, problem, equal("versions in "+n.Name, len(theirs), count), equal("versions in "+n.Name, fmt.Sprint(theirs), fmt.Sprint(versions)))
		}
		return err
	})
	return versions
}

func TestSchemasReachEveryRegion(t *testing.T) {
	t.Parallel()
	d := up(t)
	a, b, c := d.in(west), d.in(eu), d.in(south)
	for _, namespace := range []string{"public/global", "public/default"} {
		a.adminCommand("namespaces set-retention " + namespace + " --time -1 --size -1")
	}

	// Auto-update is off, and the first schema has no message to travel with.
	const orders = "public/global/orders"
	a.adminCommand("namespaces set-is-allow-auto-update-schema public/global --disable")
	a.upload(orders, "")
	awaitSchemas(orders, 1, a, b, c)
	a.upload(orders, "note")
	a.publishTyped(orders, "", 100)
	a.publishTyped(orders, "note", 100)
	for _, n := range []node{a, b, c} {
		for version := range n.expectTyped(orders, 100, "", "note") {
			check(t, equal("a message's version is listed", slices.Contains(awaitSchemas(orders, 2, a, b, c), version), true))
		}
		latest, err := n.admin().Schemas().GetSchemaInfo(orders)
		check(t, err)
		check(t, equal("the latest schema in "+n.Name, string(latest.Schema), avroRecord("note").text()))
	}
	eventually(t, func() error { return equal("the backlog", a.backlogTo(eu, orders)+a.backlogTo(south, orders), 0) })

	// Only Pulsar's parser takes this definition. An admin counts from 0, and SQL decodes its messages, in another region.
	const sloppy = "public/global/sloppy"
	loose := &pulsar.BytesSchema{SchemaInfo: pulsar.SchemaInfo{Type: pulsar.AVRO, Schema: `// used before it is defined
		{"type":"record","name":"R","fields":[{"name":"a","type":"E"},{"name":"b","type":{"type":"enum","name":"E","symbols":["X","Y"]}}]}`}}
	check(t, a.admin().Schemas().CreateSchemaByPayload(sloppy, utils.PostSchemaPayload{SchemaType: "AVRO", Schema: loose.Schema}))
	_, err := a.producer(pulsar.ProducerOptions{Topic: sloppy, Schema: loose}).Send(deadline(t), &pulsar.ProducerMessage{Payload: []byte{2, 0}})
	check(t, err)
	eventually(t, func() error {
		rows, _ := geminga(t, "sql", "--url", b.HTTP, "--csv", `SELECT (value->>'a') || (value->>'b') FROM "`+sloppy+`"`).CombinedOutput()
		return contains("the rows", string(rows), "YX")
	})
	check(t, contains("version 0", b.adminCommand("schemas get "+sloppy+" -v 0"), "before it is defined"))

	// Version 0 means another schema in each region until the topic is replicated, and one producer outlasts that.
	const late = "public/default/late"
	a.publishTyped(late, "west", 10)
	b.publishTyped(late, "eu", 10)
	stays := c.producer(pulsar.ProducerOptions{Topic: late, Schema: avroRecord("south").schema()})
	renewed := c.producer(pulsar.ProducerOptions{Topic: late + "r", Schema: pulsar.NewStringSchema(nil)})
	watcher := c.subscribe(late + "r")
	for _, n := range []node{a, b, c} {
		check(t, equal("the version in "+n.Name, awaitSchemas(late, 1, n)[0], 0))
	}
	check(t, a.admin().Namespaces().SetNamespaceReplicationClusters("public/default", regions))
	awaitSchemas(late, 3, a, b, c)
	for i := range 10 {
		_, err := stays.Send(deadline(t), &pulsar.ProducerMessage{Value: avroRecord("south").value(i)})
		check(t, err)
	}
	stays.Close()
	for _, n := range []node{a, b, c} {
		n.expectTyped(late, 10, "west", "eu", "south")
	}
	eventually(t, func() error {
		_, err := renewed.Send(deadline(t), &pulsar.ProducerMessage{Value: "text"})
		check(t, err)
		message, err := watcher.Receive(deadline(t))
		check(t, err)
		return equal("the old producer has a version for all regions", binary.BigEndian.Uint64(message.SchemaVersion()) >= 1<<52, true)
	})
	check(t, equal("conflicts", a.get("/geminga/v1/conflicts"), "[]"))

	// Two regions that cannot hear each other take schemas that do not fit.
	// One of them also keeps a topic that the other deletes.
	const split, kept = "public/global/split", "public/global/kept"
	b.upload(kept, "")
	b.subscribe(kept).Close()
	awaitSchemas(kept, 1, a, b, c)
	d.fault("isolate", west)
	a.publishTyped(kept, "", 10)
	_, err = b.request(http.MethodDelete, "/admin/v2/persistent/"+kept)
	check(t, err)
	a.upload(split, "WEST")
	b.upload(split, "EU")
	a.publishTyped(split, "WEST", 10)
	b.publishTyped(split, "EU", 10)
	d.fault("heal")
	a.expectTyped(split, 10, "WEST", "EU")
	b.expectTyped(split, 10, "EU", "WEST")
	awaitSchemas(split, 2, a, b, c)
	d.awaitConflicts("impossible persistent://"+split+" schema", "impossible persistent://"+kept+" delete")
	awaitSchemas(kept, 0, a, b, c)
	a.expectTyped(kept, 10, "")

	// A rebuilt region gets schemas and messages back, though the region that wrote them is gone.
	d.fault("kill", west)
	d.fault("kill", south)
	d.fault("wipe", south)
	d.fault("start", south)
	awaitSchemas(orders, 2, b, c)
	c.expectTyped(orders, 100, "", "note")

	check(t, b.admin().Schemas().DeleteSchema(orders))
	awaitSchemas(orders, 0, b, c)
}

func TestSchemasOfPartitionsOnManyNodes(t *testing.T) {
	t.Parallel()
	_, here, there := upTwoOfThree(t)
	const topic = "public/global/orders"
	check(t, here[0].admin().Topics().Create(topicName(t, topic), 12))
	there[0].awaitPartitions(topic, 12)
	// The first schema comes from a consumer in one region, on every node at once.
	there.any().consumer(pulsar.ConsumerOptions{Topic: topic, SubscriptionName: "first", Schema: avroRecord("").schema()}).Close()
	shapes := []avroRecord{"", "a", "b", "c"}
	inParallel(t, len(shapes), len(shapes), func(i int) error {
		producer, err := whenReady(func() (pulsar.Producer, error) {
			return here[i%len(here)].client().CreateProducer(pulsar.ProducerOptions{Topic: topic, Schema: shapes[i].schema()})
		})
		for n := 0; n < 12 && err == nil; n++ {
			_, err = producer.Send(deadline(t), &pulsar.ProducerMessage{Key: fmt.Sprint(n), Value: shapes[i].value(n)})
		}
		return err
	})
	check(t, equal("versions in use", len(there.any().expectTyped(topic, 12, shapes...)), len(shapes)))
	awaitSchemas(topic, len(shapes), append(here, there...)...)
	for _, n := range []node{here[0], there[0]} {
		eventually(t, func() error {
			ledgers := n.schemaLedgers(topic)
			for _, l := range ledgers {
				if l.State != "CLOSED" || len(l.Members) != 3 || l.UnderReplicated || l.Metadata["component"] != "schema" || l.Metadata["application"] != "pulsar" {
					return fmt.Errorf("a schema's ledger is %+v", l)
				}
			}
			return equal("schema ledgers in "+n.Name, len(ledgers), len(shapes))
		})
	}
}

func (n node) schemaLedgers(topic string) (ledgers []ledgerInfo) {
	n.t.Helper()
	var all []ledgerInfo
	n.read("/geminga/v1/ledgers", &all)
	for _, l := range all {
		if l.Metadata["pulsar/schemaId"] == topic {
			ledgers = append(ledgers, l)
		}
	}
	return ledgers
}
