package broker_test

import (
	"encoding/binary"
	"encoding/json"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/apache/pulsar-client-go/pulsar"
)

const (
	schemasOfPublic = "/admin/v2/schemas/public/default/"
	publicPolicies  = "/admin/v2/namespaces/public/default/"

	idField, optionalNote, requiredNote = `{"name":"id","type":"int"}`, `,{"name":"note","type":"string","default":""}`, `,{"name":"note","type":"string"}`
)

func orderText(fields string) string {
	return `{"type":"record","name":"Order","namespace":"shop","fields":[` + fields + `]}`
}

func orderSchema(fields string) pulsar.Schema { return pulsar.NewAvroSchema(orderText(fields), nil) }

func schemaBody(kind, text string, properties map[string]string) string {
	return string(must(json.Marshal(map[string]any{"type": kind, "schema": text, "properties": properties})))
}

// answers checks a request's status, and that its answer has some words.
func (r *region) answers(method, path, body string, status int, words string) {
	r.t.Helper()
	response, err := http.DefaultClient.Do(must(http.NewRequestWithContext(r.t.Context(), method, r.options.Node.Self().HTTP+path, strings.NewReader(body))))
	if err != nil {
		r.t.Fatal(err)
	}
	defer response.Body.Close()
	if got := string(must(io.ReadAll(response.Body))); response.StatusCode != status || !strings.Contains(got, words) {
		r.t.Fatalf("%s %s: got %d %.500s, want %d with %s", method, path, response.StatusCode, got, status, words)
	}
}

func (r *region) uploads(topic, fields string, status int, words string) {
	r.t.Helper()
	r.answers("POST", schemasOfPublic+topic+"/schema", schemaBody("AVRO", orderText(fields), nil), status, words)
}

func (r *region) produces(topic string, s pulsar.Schema) error {
	producer, err := r.client.CreateProducer(pulsar.ProducerOptions{Topic: topic, Schema: s})
	if err == nil {
		producer.Close()
	}
	return err
}

func (r *region) consumes(topic string, s pulsar.Schema) error {
	consumer, err := r.client.Subscribe(pulsar.ConsumerOptions{Topic: topic, SubscriptionName: "typed", Schema: s})
	if err == nil {
		consumer.Close()
	}
	return err
}

func (r *region) schemaLedgers(topic string) int {
	return strings.Count(string(r.http("GET", "/geminga/v1/ledgers")), `"pulsar/schemaId":"public/default/`+topic+`"`)
}

func TestPartitionsShareVersionsThatMessagesName(t *testing.T) {
	r := startRegion(t)
	r.answers("PUT", topics+"t/partitions", "4", 204, "")
	consumer := r.consumer(pulsar.ConsumerOptions{Topic: "t", Schema: orderSchema(idField)})
	producer := r.producer(pulsar.ProducerOptions{Topic: "t", Schema: orderSchema(idField)})
	for version, fields := range []string{idField, idField + optionalNote} {
		must(producer.Send(t.Context(), &pulsar.ProducerMessage{Schema: orderSchema(fields), Value: map[string]any{"id": 7, "note": "n"}}))
		message, got := r.receive(consumer, 1)[0], map[string]any{}
		check(t, message.GetSchemaValue(&got))
		same(t, []int{int(binary.BigEndian.Uint64(message.SchemaVersion())), len(got), r.schemaLedgers("t")}, []int{version, version + 1, version + 1})
	}
	_, err := producer.Send(t.Context(), &pulsar.ProducerMessage{Schema: pulsar.NewStringSchema(nil), Value: "text"})
	refused(t, err, "AVRO cannot be read as STRING")
	r.answers("GET", topics+"t-partition-0/internalStats", "", 200, `"schemaLedgers":[{`)

	producer.Close() // the Go client leaves a producer attached that is closed while it reconnects
	r.answers("DELETE", topics+"t-partition-0?force=true", "", 204, "")
	r.answers("GET", schemasOfPublic+"t-partition-1/schema", "", 200, `"version":1`)
	consumer.Close()
	r.answers("DELETE", topics+"t/partitions", "", 204, "")
	same(t, []int{r.schemaLedgers("t")}, []int{0})
	check(t, r.produces("t", pulsar.NewStringSchema(nil)))
	r.answers("GET", schemasOfPublic+"t/schema", "", 200, `"type":"STRING","version":0`)
}

func TestSchemaPolicies(t *testing.T) {
	r := startRegion(t)
	check(t, r.produces("t", orderSchema(idField)))
	refused(t, r.produces("t", orderSchema(idField+requiredNote)), "IncompatibleSchema", "FULL", "field note")
	refused(t, r.consumes("t", orderSchema(idField+requiredNote)), "IncompatibleSchema")
	check(t, r.consumes("t", orderSchema(idField+optionalNote)))
	same(t, []int{r.schemaLedgers("t")}, []int{1})

	// The topic's strategy goes before the namespace's, and that before the older policy.
	r.answers("PUT", publicPolicies+"schemaAutoUpdateCompatibilityStrategy", `"AutoUpdateDisabled"`, 204, "")
	r.uploads("t", idField+optionalNote, 409, "ALWAYS_INCOMPATIBLE")
	r.answers("PUT", publicPolicies+"schemaCompatibilityStrategy", `"BACKWARD_TRANSITIVE"`, 204, "")
	r.uploads("t", idField+optionalNote, 200, `"version":1`)
	r.uploads("t", idField+requiredNote, 409, "version 0")
	r.answers("PUT", topics+"t/schemaCompatibilityStrategy", `"BACKWARD"`, 204, "")
	check(t, r.produces("t", orderSchema(idField+requiredNote)))
	r.answers("PUT", topics+"t/schemaCompatibilityStrategy", `"SIDEWAYS"`, 412, "SIDEWAYS")
	r.answers("PUT", topics+"t/schemaCompatibilityStrategy", `"ALWAYS_COMPATIBLE"`, 204, "")
	check(t, r.produces("t", pulsar.NewStringSchema(nil)))

	r.answers("POST", publicPolicies+"isAllowAutoUpdateSchema", "false", 204, "")
	refused(t, r.produces("fixed", orderSchema(idField)), "isAllowAutoUpdateSchema")
	r.uploads("fixed", idField, 200, `"version":0`)
	check(t, r.produces("fixed", orderSchema(idField))) // the client spells it differently

	check(t, r.produces("fixed", nil))
	r.answers("GET", topics+"fixed/schemaValidationEnforced", "", 200, "false")
	r.answers("POST", publicPolicies+"schemaValidationEnforced", "true", 204, "")
	refused(t, r.produces("fixed", nil), "schemaValidationEnforced")
	refused(t, r.produces("fixed", pulsar.NewBytesSchema(nil)), "schemaValidationEnforced")
	r.publish("untyped", "bytes")
	refused(t, r.consumes("untyped", orderSchema(idField)), "without a schema")
}

func TestRawBytesGiveATopicNoSchema(t *testing.T) {
	r := startRegion(t)
	must(r.producer(pulsar.ProducerOptions{Topic: "t", Schema: pulsar.NewBytesSchema(nil)}).Send(t.Context(), &pulsar.ProducerMessage{Value: []byte("raw")}))
	for _, url := range []string{r.options.Node.Self().Pulsar, r.options.Node.Self().HTTP} {
		reader := must(r.connect(url).CreateReader(pulsar.ReaderOptions{Topic: "t", StartMessageID: pulsar.EarliestMessageID(), Schema: pulsar.NewBytesSchema(nil)}))
		var got []byte
		check(t, must(reader.Next(t.Context())).GetSchemaValue(&got))
		same(t, got, []byte("raw"))
		reader.Close()
	}
	r.answers("GET", schemasOfPublic+"t/schema", "", 404, "")
}

func TestSchemaRoutes(t *testing.T) {
	r := startRegion(t)
	const at = schemasOfPublic + "t/"
	first, unfit := schemaBody("AVRO", orderText(idField), nil), schemaBody("AVRO", orderText(idField+requiredNote), nil)
	r.answers("GET", at+"schemas", "", 200, `{"getSchemaResponses":[]}`)
	r.uploads("t", idField, 200, `{"version":{"version":0}}`)
	r.uploads("t", idField+optionalNote, 200, `"version":1`)
	r.uploads("t", idField, 200, `"version":0`)
	r.answers("GET", at+"schema", "", 200, "note")
	r.answers("GET", at+"schema/0", "", 200, string(must(json.Marshal(orderText(idField)))))
	r.answers("GET", at+"schema/2", "", 404, "no version 2")
	r.answers("GET", at+"schema/x", "", 412, "number")
	r.answers("GET", at+"metadata", "", 200, `"version":1}}`)
	r.answers("POST", at+"version", first, 200, `{"version":0}`)
	r.answers("POST", at+"version", unfit, 200, `{"version":-1}`)
	r.answers("POST", at+"compatibility", first, 200, `{"compatibility":true,"schemaCompatibilityStrategy":"FULL"}`)
	r.answers("POST", at+"compatibility", schemaBody("STRING", "", nil), 200, `"compatibility":false`)
	r.answers("GET", "/admin/v2/schemas/public/none/t/schema", "", 404, "")

	r.answers("DELETE", at+"schema", "", 200, `{"version":1}`)
	r.answers("GET", at+"schema/0", "", 404, "")
	same(t, []int{r.schemaLedgers("t")}, []int{0})
	r.answers("POST", at+"schema", unfit, 200, `"version":2`)
	r.answers("DELETE", at+"schema?force=true", "", 200, "")
	pair := `{"key":"","value":` + orderText(idField) + `}`
	r.answers("POST", at+"schema", schemaBody("KEY_VALUE", pair, map[string]string{"key.schema.type": "STRING", "value.schema.type": "AVRO"}), 200, `"version":0`)
	r.answers("GET", at+"schema", "", 200, string(must(json.Marshal(pair))))
}

func TestABadSchemaHarmsNoOtherClient(t *testing.T) {
	r := startRegion(t)
	// They share a connection.
	consumer, producer := r.consumer(pulsar.ConsumerOptions{Topic: "other"}), r.producer(pulsar.ProducerOptions{Topic: "other"})
	for cause, text := range map[string]string{"no AVRO schema": "{", "unknown type": orderText(`{"name":"f","type":"what"}`), "limit": strings.Repeat(" ", 2<<20)} {
		bad := &pulsar.AvroSchema{SchemaInfo: pulsar.SchemaInfo{Type: pulsar.AVRO, Schema: text}}
		refused(t, r.produces("t", bad), "IncompatibleSchema", cause)
		refused(t, r.consumes("t", bad), "IncompatibleSchema", cause)
	}
	r.answers("POST", schemasOfPublic+"t/schema", schemaBody("AVRO", "{", nil), 422, "no AVRO schema")
	r.answers("POST", schemasOfPublic+"t/schema", schemaBody("XML", "", nil), 422, "XML")
	r.sendAll(producer, numbered(1))
	r.expect(consumer, numbered(1)...)
	same(t, []int{r.schemaLedgers("t")}, []int{0})
}
