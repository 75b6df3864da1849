package e2e

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/apache/pulsar-client-go/pulsar"

	"github.com/geminga-mq/geminga/testbed/internal/proxy"
)

// listenerNode has three named listeners. Each is advertised at a balancer of its own, as behind NAT.
type listenerNode struct {
	node
	outside *proxy.Balancer // leads to a port of its own
	mapped  *proxy.Balancer // leads to the default port, so only its name chooses it
	door    string          // the port of the listener with a single address
}

// startListenerRegions starts three brokers in us-west and one in eu-central, which lacks the listener "door".
func startListenerRegions(t *testing.T) (nodes []listenerNode, door *proxy.Balancer) {
	skipIfShort(t)
	reserveNodes(t, []string{"--regions", west, "--nodes", "4"})
	door = startBalancer(t)
	entries, geo := map[string]string{}, map[string][]string{}
	for i, region := range []string{west, west, west, eu} {
		own, more := claimAddresses(t), claimAddresses(t)
		n := listenerNode{
			node:    node{Name: fmt.Sprint("n", i), Pulsar: "pulsar://" + own[0], HTTP: "http://" + own[1], t: t},
			outside: startBalancer(t, more[0]), mapped: startBalancer(t, own[0]), door: more[1],
		}
		listeners := fmt.Sprintf("{name: outside, listen: %q, advertise: 'pulsar://%s'}, {name: mapped, advertise: 'pulsar://%s'}", more[0], n.outside.Address(), n.mapped.Address())
		if region == west {
			listeners += fmt.Sprintf(", {name: door, listen: %q}", n.door)
		}
		entries[region] += fmt.Sprintf("\n  - {name: %s, pulsar: %q, http: %q, node: %q, geo: %q, listeners: [%s]}", n.Name, own[0], own[1], own[2], own[3], listeners)
		nodes, geo[region] = append(nodes, n), append(geo[region], own[3])
	}
	door.Lead(nodes[0].door, nodes[1].door, nodes[2].door)
	var started []*daemon
	for i, n := range nodes {
		region, other, more := west, eu, ", {name: door, singleAddress: true, advertise: 'pulsar://"+door.Address()+"'}"
		if i == 3 {
			region, other, more = eu, west, ""
		}
		file := filepath.Join(t.TempDir(), "geminga.yaml")
		check(t, os.WriteFile(file, fmt.Appendf(nil, `
region: %s
dataDir: %q
storage: {diskReserve: 16MiB}
listeners: [{name: outside}, {name: mapped}%s]
nodes: %s
regions: [{name: %s, geo: %q}]
bootstrap:
  tenants: [{name: public, regions: [us-west, eu-central]}]
  namespaces: [{name: public/global, regions: [us-west, eu-central], replication: [us-west, eu-central]}]
`, region, t.TempDir(), more, entries[region], other, strings.Join(geo[other], ",")), 0o644))
		started = append(started, launch(t, geminga(t, "serve", "--config", file, "--node", n.Name)))
	}
	for _, d := range started {
		d.await(func() error { return equal("it serves", strings.Contains(d.printed(), "serves clients at"), true) })
	}
	return nodes, door
}

func TestNamedListenersKeepClientsOnTheirOwnNetwork(t *testing.T) {
	t.Parallel()
	const topic, lookup = movedNamespace + "/orders", "/lookup/v2/topic/persistent/" + movedNamespace + "/orders"
	nodes, door := startListenerRegions(t)
	first, abroad := nodes[0], nodes[3]
	first.deduplicate(movedNamespace, true)
	first.subscribe(topic).Close()
	ask := func(url, header string) (status int, body string) {
		request, err := http.NewRequestWithContext(deadline(t), http.MethodGet, url, nil)
		check(t, err)
		request.Header.Set("X-Pulsar-ListenerName", header)
		response, err := (&http.Client{Transport: &http.Transport{DisableKeepAlives: true}}).Do(request)
		check(t, err)
		defer response.Body.Close()
		text, err := io.ReadAll(response.Body)
		check(t, err)
		return response.StatusCode, string(text)
	}
	answers := func(url, header, want string) {
		t.Helper()
		var found struct{ BrokerURL string }
		_, body := ask(url, header)
		check(t, json.Unmarshal([]byte(body), &found))
		check(t, equal("the broker in "+body, found.BrokerURL, "pulsar://"+want))
	}
	refuses := func(url, reason string) {
		t.Helper()
		status, body := ask(url, "")
		check(t, equal(fmt.Sprint(status, " ", body, " gives the reason"), status == http.StatusBadRequest && strings.Contains(body, reason), true))
	}
	ownerAtHome := func() listenerNode {
		name := cluster{nodes[0].node, nodes[1].node, nodes[2].node}.owner(topic).Name
		return nodes[name[1]-'0']
	}
	owner, byPort := ownerAtHome(), "http://"+first.outside.Address()+lookup
	answers(byPort, "", owner.outside.Address())
	answers(byPort, "mapped", owner.mapped.Address())
	answers(first.HTTP+lookup+"?listenerName=outside", "mapped", owner.outside.Address())
	answers(first.HTTP+lookup+"?listenerName=door", "", door.Address())
	answers("http://"+door.Address()+lookup, "", door.Address())
	refuses(first.HTTP+lookup+"?listenerName=inside", "its listeners are door, mapped, outside")
	lost := node{Pulsar: first.Pulsar, t: t, options: &pulsar.ClientOptions{ListenerName: "inside"}}
	_, err := lost.client().CreateProducer(pulsar.ProducerOptions{Topic: topic})
	check(t, equal("the error for an unknown name", fmt.Sprint(err), "NotAllowedError"))

	throughDoor := node{Pulsar: "pulsar://" + door.Address(), t: t}.producer(pulsar.ProducerOptions{Topic: topic})
	expectThrough(t, door, first.stats(topic))
	throughDoor.Close()

	s := node{Pulsar: "pulsar://" + first.outside.Address(), t: t}.startStream(topic)
	named := node{Pulsar: first.Pulsar, t: t, options: &pulsar.ClientOptions{ListenerName: "mapped"}}
	consumer := named.startMovingConsumer(pulsar.ConsumerOptions{Topic: topic, SubscriptionName: "named", ReplicateSubscriptionState: true}, nil)
	servedBy := func(n listenerNode) {
		t.Helper()
		s.advance()
		consumer.await(t, s.sent.Load())
		stats := n.stats(topic)
		check(t, equal("the producer came by its port's listener", n.outside.Carried(stats.Publishers[0].Address), true))
		check(t, equal("the consumer came by the one that it named", n.mapped.Carried(stats.Subscriptions["named"].Consumers[0].Address), true))
	}
	servedBy(owner)

	eventually(t, func() error {
		return equal("us-west knows the listeners of eu-central", strings.Contains(first.get("/admin/v2/clusters/"+eu), abroad.outside.Address()), true)
	})
	refused := first.failover("--from us-west --to eu-central")
	check(t, equal(refused.stdout+" names the listener", refused.code != 0 && strings.Contains(refused.stdout, "no listener door"), true))
	first.failover("--from us-west --to eu-central --skip-checks").succeeds()
	servedBy(abroad)
	answers(byPort, "", abroad.outside.Address())
	answers(first.HTTP+lookup, "mapped", abroad.mapped.Address())
	refuses("http://"+door.Address()+lookup, `has no listener \"door\"`)
	var provided struct{ ServiceURL string }
	node{HTTP: "http://" + first.outside.Address(), t: t}.read("/geminga/v1/failover/"+movedNamespace+"/serviceUrl", &provided)
	check(t, equal("the service URL to poll for", provided.ServiceURL, "pulsar://"+abroad.outside.Address()))

	first.failover("--from us-west --to eu-central --undo --skip-checks").succeeds()
	s.advance()
	servedBy(ownerAtHome())
}
