package e2e

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/apache/pulsar-client-go/pulsar"
)

// flipStored changes one byte of a text wherever a stopped node has stored it. The offset counts from its start.
func (n node) flipStored(text string, offset int) {
	n.t.Helper()
	paths, err := filepath.Glob(filepath.Join(n.Dir, "data", "ledgers", "volumes", "*", "*.vlog"))
	check(n.t, err)
	hit := false
	for _, path := range paths {
		file, err := os.OpenFile(path, os.O_RDWR, 0)
		check(n.t, err)
		data, err := io.ReadAll(io.LimitReader(file, 8<<20))
		check(n.t, err)
		if at := bytes.Index(data, []byte(text)); at >= 0 {
			_, err = file.WriteAt([]byte{data[at+offset] ^ 0x10}, int64(at+offset))
			hit = true
		}
		check(n.t, errors.Join(err, file.Close()))
	}
	check(n.t, equal(text+" is stored", hit, true))
}

// publishAtOnce sends each text as an entry of its own without waiting in between, so that they share packs.
func (n node) publishAtOnce(topic string, texts []string) (ids []string) {
	n.t.Helper()
	producer := n.producer(pulsar.ProducerOptions{Topic: topic, DisableBatching: true})
	defer producer.Close()
	ids = make([]string, len(texts))
	outcomes := make(chan error, len(texts))
	for i, text := range texts {
		producer.SendAsync(deadline(n.t), &pulsar.ProducerMessage{Payload: []byte(text)}, func(id pulsar.MessageID, _ *pulsar.ProducerMessage, err error) {
			if err == nil {
				ids[i] = fmt.Sprint(id.LedgerID(), ":", id.EntryID())
			}
			outcomes <- err
		})
	}
	for range texts {
		check(n.t, <-outcomes)
	}
	return ids
}

func textsOf(prefix string, count int) (texts []string) {
	for i := range count {
		texts = append(texts, fmt.Sprintf("%s-%04d.", prefix, i))
	}
	return texts
}

func (n node) awaitAnswer(path string, want ...string) {
	n.t.Helper()
	eventually(n.t, func() error {
		body, err := n.request(http.MethodGet, path)
		for _, words := range want {
			if err == nil && !strings.Contains(body, words) {
				err = fmt.Errorf("%q is not in %.1500s", words, body)
			}
		}
		return err
	})
}

func (n node) giveUp(words string) (entries int64) {
	n.t.Helper()
	var report struct{ Entries int64 }
	check(n.t, json.Unmarshal([]byte(n.command("ledgers give-up --yes --json "+words, "").succeeds()), &report))
	return report.Entries
}

const statusPath, healthy = "/geminga/v1/status", `"healthy":true`

func TestDamageToTheOnlyCopyStallsOnlyWhatNeedsIt(t *testing.T) {
	t.Parallel()
	for _, end := range []string{"kill", "stop"} {
		t.Run(end, func(t *testing.T) {
			t.Parallel()
			d := up(t, "--regions", west)
			n, texts := d.in(west), textsOf("kept", 1000)
			n.command("admin namespaces create public/doomed", "").succeeds()
			for _, topic := range []string{"kept", "skipped", "truncated", "expired", "deleted", "public/doomed/orders"} {
				n.subscribe(topic).Close()
				n.publishAtOnce(topic, textsOf(filepath.Base(topic), 1000))
			}
			d.fault(end, west)
			for _, topic := range []string{"kept", "skipped", "truncated", "expired", "deleted", "orders"} {
				n.flipStored(topic+"-0500.", 1)
			}
			d.fault("start", west)

			n.awaitAnswer(statusPath, "topic persistent://public/default/kept: no sound copy of entry 500 of ledger")
			n.awaitAnswer("/metrics", `geminga_ledger_lost_entries{cluster="us-west",topic="persistent://public/default/kept"} 1`)
			n.publish("kept", "later")
			n.expect("kept", texts[:500]...)
			n.command("ledgers give-up kept", "no\n").fails(1, "nothing was changed")
			check(t, equal("entries given up", n.giveUp("kept"), 1))

			const topics = "/admin/v2/persistent/public/default/"
			for _, call := range [][2]string{
				{http.MethodPost, topics + "skipped/subscription/" + subscription + "/skip/501"},
				{http.MethodPost, topics + "expired/subscription/" + subscription + "/expireMessages/0"},
				{http.MethodGet, topics + "expired/messageid/1"},
				{http.MethodDelete, topics + "truncated/truncate"},
				{http.MethodDelete, topics + "deleted?force=true"},
				{http.MethodDelete, "/admin/v2/namespaces/public/doomed?force=true"},
			} {
				_, err := n.request(call[0], call[1])
				check(t, err)
			}
			n.expect("skipped", textsOf("skipped", 1000)[501:]...)
			check(t, equal("entries given up", n.giveUp("skipped"), 1))
			check(t, equal("backlog", n.stats("expired").Subscriptions[subscription].MsgBacklog, 0))
			n.giveUp("expired")
			n.awaitAnswer(statusPath, healthy)

			d.fault("kill", west)
			d.fault("start", west)
			n.expect("kept", slices.Concat(texts[:500], texts[501:], []string{"later"})...)
			n.awaitAnswer("/metrics", `geminga_ledger_given_up_entries_total{cluster="us-west",topic="persistent://public/default/kept"} 1`)
			n.awaitAnswer(statusPath, healthy)
		})
	}
}

func TestALostEntryComesBackFromAnotherRegionOrIsPassedOverThereToo(t *testing.T) {
	t.Parallel()
	d := up(t, "--regions", west+","+eu)
	a, b := d.in(west), d.in(eu)
	const topics = "public/global/"
	for _, topic := range []string{"own", "copied", "unsent", "deleted"} {
		a.subscribe(topics + topic).Close()
		b.subscribe(topics + topic).Close()
	}
	own, copied, unsent := textsOf("own", 1000), textsOf("copied", 1000), textsOf("unsent", 1000)
	ids := a.publishAtOnce(topics+"own", own)
	b.publishAtOnce(topics+"copied", copied)
	b.publish(topics+"deleted", "deleted-0001.", "deleted-0002.")
	a.expect(topics+"deleted", "deleted-0001.", "deleted-0002.")
	b.expect(topics+"own", own...)
	a.expect(topics+"copied", copied...)
	d.fault("cut", west, eu)
	a.publishAtOnce(topics+"unsent", unsent)
	_, err := b.request(http.MethodDelete, "/admin/v2/persistent/"+topics+"deleted?force=true")
	check(t, err)
	d.fault("kill", west)
	a.flipStored("deleted-0001.", 1)
	a.flipStored("own-0500.", 1)
	a.flipStored("own-0999.", 1)
	a.flipStored("copied-0500.", 1)
	a.flipStored("unsent-0500.", 1)
	d.fault("start", west)

	a.awaitAnswer(statusPath, "public/global/own: no sound copy", "public/global/unsent: no sound copy")
	refused := a.command("ledgers give-up --yes "+topics+"own", "")
	refused.fails(1, "give --force")
	check(t, equal("the region is named", strings.Contains(refused.stdout, "may be in region "+eu), true))
	_, err = a.request(http.MethodPost, "/admin/v2/persistent/"+topics+"own/lostEntries")
	check(t, equal(fmt.Sprint("a conflict in ", err), strings.Contains(fmt.Sprint(err), "409"), true))
	a.publish(topics+"own", "later")

	d.fault("heal")
	consumer := a.subscribe(topics + "own")
	receive := firstDeliveries(t, consumer)
	for i, text := range own {
		m, err := receive()
		check(t, err)
		check(t, equal("message", fmt.Sprintf("%s %d:%d %t", m.Payload(), m.ID().LedgerID(), m.ID().EntryID(), m.IsReplicated()), text+" "+ids[i]+" false"))
	}
	a.expect(topics+"copied", copied...)
	b.expect(topics+"own", append(own, "later")...)

	b.expect(topics+"unsent", unsent[:500]...)
	check(t, equal("entries given up", a.giveUp(topics+"unsent"), 1))
	b.expect(topics+"unsent", slices.Concat(unsent[:500], unsent[501:])...)
	a.awaitAnswer(statusPath, healthy)
	b.awaitAnswer("/geminga/v1/regions", `"replicationSkipped":1`)
}

func TestLostPoliciesAndSchemasHoldNoTopicUp(t *testing.T) {
	t.Parallel()
	d := up(t, "--regions", west+","+eu)
	a, b := d.in(west), d.in(eu)
	a.command("admin namespaces create public/local --clusters "+west, "").succeeds()
	definition := func(namespace string) pulsar.Schema {
		return pulsar.NewJSONSchema(`{"type":"record","name":"Order","fields":[{"name":"in_`+namespace+`","type":"string"}]}`, nil)
	}
	for namespace, seconds := range map[string]string{"global": "717171", "local": "727272"} {
		a.producer(pulsar.ProducerOptions{Topic: "public/" + namespace + "/typed", Schema: definition(namespace)}).Close()
		a.subscribe("public/" + namespace + "/orders").Close()
		a.publish("public/"+namespace+"/orders", "first")
		_, err := a.request(http.MethodPost, "/admin/v2/persistent/public/"+namespace+"/orders/messageTTL?isGlobal=true&messageTTL="+seconds)
		check(t, err)
	}
	const policy, schema = "/admin/v2/persistent/public/global/orders/messageTTL?isGlobal=true", "/admin/v2/schemas/public/global/typed/schema"
	b.awaitAnswer(policy, "717171")
	b.awaitAnswer(schema, "in_global")
	var ledgers []ledgerInfo
	check(t, json.Unmarshal([]byte(a.command("ledgers list --json --component schema", "").succeeds()), &ledgers))
	check(t, equal("schemas", len(ledgers), 2))
	d.fault("kill", west)
	a.flipStored("717171", 1)
	a.flipStored("727272", 1)
	for _, namespace := range []string{"global", "local"} {
		stored, err := json.Marshal([]byte(definition(namespace).GetSchemaInfo().Schema))
		check(t, err)
		a.flipStored(string(stored), 5)
	}
	d.fault("start", west)

	a.publish("public/local/orders", "second")
	a.expect("public/local/orders", "first", "second")
	a.awaitAnswer(policy, "717171")
	a.awaitAnswer(schema, "in_global")
	a.awaitAnswer(statusPath, "public/local/__change_events: no sound copy", "public/local/typed: no sound copy")
	check(t, equal("events given up", a.giveUp("public/local/__change_events"), 1))
	check(t, equal("schemas given up", a.giveUp("public/local/typed"), 1))
	a.producer(pulsar.ProducerOptions{Topic: "public/local/typed", Schema: definition("local")}).Close()
	a.awaitAnswer("/admin/v2/schemas/public/local/typed/schema", "in_local")
	a.publish("public/global/orders", "second")
	b.expect("public/global/orders", "first", "second")
	a.awaitAnswer(statusPath, healthy)
}

func TestATopicWhoseDiskIsGoneIsGivenUpOnlyByForceAndCanBeDeleted(t *testing.T) {
	t.Parallel()
	d := up(t, "--regions", west)
	n := d.in(west)
	n.command("admin tenants create acme --allowed-clusters "+west, "").succeeds()
	n.command("admin namespaces create acme/shop", "").succeeds()
	for _, topic := range []string{"kept", "deleted", "acme/shop/orders"} {
		n.subscribe(topic).Close()
		n.publish(topic, "lost")
	}
	_, err := n.request(http.MethodPost, "/admin/v2/persistent/acme/shop/orders/messageTTL?messageTTL=600")
	check(t, err)
	// Unloading closes the ledger, so this topic loads without it.
	n.subscribe("closed").Close()
	n.publish("closed", "lost")
	n.command("admin topics unload closed", "").succeeds()
	d.fault("kill", west)
	check(t, os.RemoveAll(filepath.Join(n.Dir, "data", "ledgers")))
	d.fault("start", west)

	n.awaitAnswer(statusPath, "public/default/kept: no sound copy of the end of ledger")
	refused := n.command("ledgers give-up kept --yes", "")
	refused.fails(1, "give --force")
	check(t, equal("the node is named", strings.Contains(refused.stdout, "on node "+n.Name), true))
	n.giveUp("kept --force")
	n.publish("kept", "later")
	n.expect("kept", "later")
	n.publish("closed", "later")
	check(t, equal("entries given up", n.giveUp("closed --force"), 1))
	n.expect("closed", "later")
	for _, path := range []string{"/admin/v2/persistent/public/default/deleted", "/admin/v2/namespaces/public/global", "/admin/v2/tenants/acme"} {
		_, err := n.request(http.MethodDelete, path+"?force=true")
		check(t, err)
	}
	n.awaitAnswer(statusPath, healthy)
}

func TestAllThreeCopiesComeBackFromARegionOfThreeNodes(t *testing.T) {
	t.Parallel()
	d := up(t, "--regions", west+","+eu, "--nodes", "3")
	a, b := d.cluster(west), d.cluster(eu)
	// Several topics, so that some are owned by another node than the one which is asked.
	topics := []string{"oak", "elm", "ash", "yew"}
	for _, topic := range topics {
		a[0].subscribe("public/global/" + topic).Close()
		b[0].subscribe("public/global/" + topic).Close()
		a[0].publishAtOnce("public/global/"+topic, textsOf(topic, 100))
		b[0].expect("public/global/"+topic, textsOf(topic, 100)...)
	}
	a[0].awaitAnswer(statusPath, healthy)
	d.fault("stop", west)
	for _, n := range a {
		for _, topic := range topics {
			n.flipStored(topic+"-0050.", 1)
		}
	}
	d.fault("start", west)
	for _, topic := range topics {
		a[1].expect("public/global/"+topic, textsOf(topic, 100)...)
		check(t, equal("entries given up", a[2].giveUp("public/global/"+topic), 0))
	}
	a[0].awaitAnswer(statusPath, healthy)
}

// A wait for each topic to load would add up to more than the request is given.
func TestAForcedDeleteWaitsForNoTopicThatIsKnownNotToLoad(t *testing.T) {
	t.Parallel()
	d := up(t, "--regions", west)
	n := d.in(west)
	n.command("admin namespaces create public/doomed", "").succeeds()
	for i := range 400 {
		_, err := n.request(http.MethodPut, fmt.Sprint("/admin/v2/persistent/public/doomed/orders", i))
		check(t, err)
	}
	_, err := n.request(http.MethodPost, "/admin/v2/persistent/public/doomed/orders0/messageTTL?messageTTL=600")
	check(t, err)
	d.fault("kill", west)
	check(t, os.RemoveAll(filepath.Join(n.Dir, "data", "ledgers")))
	d.fault("start", west)

	n.awaitAnswer(statusPath, "public/doomed/__change_events: no sound copy of the end of ledger")
	for _, namespace := range []string{"doomed", "global"} {
		_, err = n.request(http.MethodDelete, "/admin/v2/namespaces/public/"+namespace+"?force=true")
		check(t, err)
	}
	n.awaitAnswer(statusPath, healthy)
}

func TestATopicThatIsDeletedWhileItsPoliciesCannotBeReadLeavesThemToNoNamesake(t *testing.T) {
	t.Parallel()
	d := up(t, "--regions", west)
	n := d.in(west)
	const topic = "/admin/v2/persistent/public/default/orders"
	call := func(method, path string) {
		t.Helper()
		eventually(t, func() error { _, err := n.request(method, path); return err })
	}
	call(http.MethodPut, topic)
	call(http.MethodPost, topic+"/messageTTL?messageTTL=600")
	disk := filepath.Join(n.Dir, "data", "ledgers")
	d.fault("kill", west)
	check(t, os.Rename(disk, disk+".unmounted"))
	d.fault("start", west)
	n.awaitAnswer(statusPath, "public/default/__change_events: no sound copy")
	call(http.MethodDelete, topic+"?force=true")

	d.fault("kill", west)
	check(t, os.RemoveAll(disk))
	check(t, os.Rename(disk+".unmounted", disk))
	d.fault("start", west)
	call(http.MethodPut, topic)
	call(http.MethodGet, topic+"/messageTTL")
	if ttl := n.get(topic + "/messageTTL"); strings.Contains(ttl, "600") {
		t.Fatalf("the new topic has the TTL %s", ttl)
	}
}

func TestAPartitionedTopicIsGivenUpWithItsSchema(t *testing.T) {
	t.Parallel()
	d := up(t, "--regions", west)
	n := d.in(west)
	n.command("admin topics create-partitioned-topic orders --partitions 4", "").succeeds()
	definition := pulsar.NewJSONSchema(`{"type":"record","name":"Order","fields":[{"name":"amount","type":"string"}]}`, nil)
	trees := []string{"oak", "elm", "ash"} // the last partition is never used
	partition := func(i int) string { return fmt.Sprint("orders-partition-", i) }
	for i, tree := range trees {
		n.subscribe(partition(i)).Close()
		n.publishAtOnce(partition(i), textsOf(tree, 10))
	}
	n.producer(pulsar.ProducerOptions{Topic: partition(0), Schema: definition}).Close()
	d.fault("kill", west)
	n.flipStored("oak-0005.", 1)
	n.flipStored("ash-0005.", 1)
	stored, err := json.Marshal([]byte(definition.GetSchemaInfo().Schema))
	check(t, err)
	n.flipStored(string(stored), 5)
	d.fault("start", west)

	n.awaitAnswer(statusPath, partition(0)+": no sound copy", partition(2)+": no sound copy", "orders: no sound copy")
	_, err = n.request(http.MethodPost, "/admin/v2/persistent/public/default/orders/lostEntries?maxEntries=2")
	check(t, equal(fmt.Sprint("a conflict in ", err), strings.Contains(fmt.Sprint(err), "409"), true))
	check(t, equal("entries given up", n.giveUp("orders"), 3))
	n.expect(partition(0), slices.Delete(textsOf("oak", 10), 5, 6)...)
	n.expect(partition(1), textsOf("elm", 10)...)
	n.expect(partition(2), slices.Delete(textsOf("ash", 10), 5, 6)...)
	n.awaitAnswer(statusPath, healthy)
}

func TestTheLostSchemaOfATopicWithNoLogIsGivenUp(t *testing.T) {
	t.Parallel()
	d := up(t, "--regions", west)
	n := d.in(west)
	n.command("admin topics create-partitioned-topic unused --partitions 2", "").succeeds()
	topics := []string{"absent", "unused"}
	definition := func(topic string) string {
		return `{"type":"record","name":"Order","fields":[{"name":"in_` + topic + `","type":"string"}]}`
	}
	for _, topic := range topics {
		status, _ := n.submit(http.MethodPost, "/admin/v2/schemas/public/default/"+topic+"/schema", map[string]string{"type": "JSON", "schema": definition(topic)})
		check(t, equal("the schema is added", status < http.StatusMultipleChoices, true))
	}
	d.fault("kill", west)
	for _, topic := range topics {
		stored, err := json.Marshal([]byte(definition(topic)))
		check(t, err)
		n.flipStored(string(stored), 5)
	}
	d.fault("start", west)

	n.awaitAnswer(statusPath, "absent: no sound copy", "unused: no sound copy")
	for _, topic := range topics {
		check(t, equal("schemas given up", n.giveUp(topic), 1))
	}
	n.awaitAnswer(statusPath, healthy)
	n.command("ledgers give-up --yes absent", "").fails(1, "does not exist")
}
