package e2e

import (
	"cmp"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"
	"github.com/apache/pulsar-client-go/pulsaradmin"
	"github.com/apache/pulsar-client-go/pulsaradmin/pkg/admin"
	"github.com/apache/pulsar-client-go/pulsaradmin/pkg/utils"
)

func parseTopic(t testing.TB, topic string) utils.TopicName {
	t.Helper()
	name, err := utils.GetTopicName(topic)
	check(t, err)
	return *name
}

func (n node) topicPolicies(global bool) admin.TopicPolicies {
	n.t.Helper()
	policies, err := admin.TopicPoliciesOf(n.admin(), global)
	check(n.t, err)
	return policies
}

// hasSizeLimit checks a topic's own limit on messages, where 0 is none.
func (n node) hasSizeLimit(topic string, global bool, want int) error {
	got, err := n.topicPolicies(global).GetMaxMessageSize(n.t.Context(), parseTopic(n.t, topic), false)
	return cmp.Or(err, equal(fmt.Sprintf("the limit in %s (global: %t)", n.Name, global), *cmp.Or(got, new(0)), want))
}

// refusesMessage checks that a message is not stored. The Go client only logs the refusal, and times out.
func (n node) refusesMessage(topic, text string) {
	n.t.Helper()
	producer := n.producer(pulsar.ProducerOptions{Topic: topic, Name: "refused", DisableBatching: true, SendTimeout: time.Second})
	defer producer.Close()
	if _, err := producer.Send(deadline(n.t), &pulsar.ProducerMessage{Payload: []byte(text)}); err == nil {
		n.t.Fatalf("%s has taken a message of %d bytes", n.Name, len(text))
	}
}

func TestLocalAndGlobalPoliciesDoNotOverwriteEachOther(t *testing.T) {
	t.Parallel()
	d := up(t)
	const topic = "public/global/sized"
	name, large := parseTopic(t, topic), strings.Repeat("x", 5000)
	d.retain(topic)
	check(t, d.in(west).topicPolicies(false).SetMaxMessageSize(t.Context(), name, 10_000))
	check(t, d.in(west).topicPolicies(true).SetMaxMessageSize(t.Context(), name, 1000))
	eventually(t, func() error { return d.in(eu).hasSizeLimit(topic, true, 1000) })

	for _, upset := range []func(){
		func() {},
		func() { check(t, d.in(west).admin().Namespaces().Unload("public/global")) },
		func() { d.fault("kill", west, eu); d.fault("start", west, eu) },
	} {
		upset()
		d.in(west).publish(topic, large)
		d.in(eu).refusesMessage(topic, "refused "+large)
		check(t, cmp.Or(
			d.in(west).hasSizeLimit(topic, false, 10_000), d.in(west).hasSizeLimit(topic, true, 1000),
			d.in(eu).hasSizeLimit(topic, false, 0), d.in(eu).hasSizeLimit(topic, true, 1000)))
	}
	check(t, d.in(west).topicPolicies(false).RemoveMaxMessageSize(t.Context(), name))
	d.in(west).refusesMessage(topic, "refused "+large)

	// A limit is on producers, so the copies have arrived. What was refused is nowhere.
	d.in(west).publish(topic, "end")
	d.in(eu).expect(topic, large, large, large, "end")
}

// deletePending deletes something in one call, which must name the one region that has not heard of it.
func (n node) deletePending(path, region string) {
	n.t.Helper()
	request, err := http.NewRequestWithContext(deadline(n.t), http.MethodDelete, n.HTTP+path, nil)
	check(n.t, err)
	request.Close = true
	response, err := http.DefaultClient.Do(request)
	check(n.t, err)
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	check(n.t, cmp.Or(err, equal("the answer to deleting "+path, fmt.Sprint(response.StatusCode, " ", string(body)), `202 {"pendingRegions":["`+region+"\"]}\n")))
}

func TestADeletedTopicStaysDeletedEverywhere(t *testing.T) {
	t.Parallel()
	d := up(t)
	const namespace, topic = "public/doomed", "public/doomed/orders"
	name, home := parseTopic(t, topic), d.in(west)
	partitions := []string{topic + "-partition-0", topic + "-partition-1", topic + "-partition-2"}
	makeNamespace := func() {
		check(t, home.admin().Namespaces().CreateNamespace(namespace))
		check(t, home.admin().Namespaces().SetNamespaceReplicationClusters(namespace, regions))
	}
	// live makes the topic, which must have nothing of a former life, and gives it messages, a schema and a policy.
	live := func(life string) {
		check(t, home.admin().Topics().Create(name, len(partitions)))
		d.everywhere(func(admin pulsaradmin.Client) error {
			metadata, err := admin.Topics().GetMetadata(name)
			return cmp.Or(err, equal("partitions", metadata.Partitions, len(partitions)))
		})
		d.retain(topic)
		// No life's schema is compatible with another's.
		everywhere := []node{home, d.in(eu), d.in(south)}
		awaitSchemas(topic, 0, everywhere...)
		home.upload(topic, avroRecord(strings.ToUpper(life)))
		awaitSchemas(topic, 1, everywhere...)
		for i, region := range regions {
			check(t, d.in(region).hasSizeLimit(topic, true, 0))
			d.in(region).publish(partitions[i], life)
		}
		check(t, home.topicPolicies(true).SetMaxMessageSize(t.Context(), name, 1000))
		for i, region := range regions {
			eventually(t, func() error { return d.in(region).hasSizeLimit(topic, true, 1000) })
			for _, other := range regions {
				d.in(other).expect(partitions[i], life)
				if other != region {
					eventually(t, func() error { return equal("backlog", d.in(region).backlogTo(other, partitions[i]), 0) })
				}
			}
		}
	}
	deleteDuringACut := func(path string) {
		d.fault("cut", south, west)
		d.fault("cut", south, eu)
		home.deletePending(path, south)
		d.fault("heal")
		for _, region := range regions {
			eventually(t, func() error {
				if ledgers := d.in(region).get("/geminga/v1/ledgers"); strings.Contains(ledgers, namespace+"/persistent/orders") || strings.Contains(ledgers, topic) {
					return fmt.Errorf("%s still has %s", region, ledgers)
				}
				return nil
			})
		}
	}

	makeNamespace()
	live("first")
	deleteDuringACut("/admin/v2/persistent/" + topic + "/partitions")
	for _, region := range regions {
		eventually(t, func() error {
			return equal("topics in "+region, d.in(region).get("/admin/v2/persistent/"+namespace), "[]")
		})
	}
	live("second")
	deleteDuringACut("/admin/v2/namespaces/" + namespace + "?force=true")
	d.everywhere(func(admin pulsaradmin.Client) error {
		namespaces, err := admin.Namespaces().GetNamespaces("public")
		return cmp.Or(err, sameSet("namespaces", namespaces, []string{"public/default", "public/global"}))
	})
	makeNamespace()
	live("third")
	check(t, equal("conflicts", d.in(south).get("/geminga/v1/conflicts"), "[]"))
}
