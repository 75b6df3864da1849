package e2e

import (
	"encoding/json"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"
)

// everyRegion is a node whose service URL lists all nodes of all regions.
func (d *deployment) everyRegion() node {
	var hosts []string
	for _, region := range regions {
		for _, n := range d.cluster(region) {
			hosts = append(hosts, strings.TrimPrefix(n.Pulsar, "pulsar://"))
		}
	}
	return node{Pulsar: "pulsar://" + strings.Join(hosts, ","), t: d.t}
}

// awaitHome waits until the lookups of some regions lead to a node of the home.
func (d *deployment) awaitHome(topic, home string, asked ...string) {
	d.t.Helper()
	for _, region := range asked {
		eventually(d.t, func() error {
			text, err := d.cluster(region).any().request(http.MethodGet, "/lookup/v2/topic/persistent/"+topic)
			var found struct{ BrokerURL string }
			if err == nil {
				err = json.Unmarshal([]byte(text), &found)
			}
			if err == nil && !slices.ContainsFunc(d.cluster(home), func(n node) bool { return n.Pulsar == found.BrokerURL }) {
				err = fmt.Errorf("a lookup in %s leads to %s, which is not in %s", region, found.BrokerURL, home)
			}
			return err
		})
	}
}

func (n node) awaitNoClients(topic string) {
	n.t.Helper()
	eventually(n.t, func() error {
		stats := n.stats(topic)
		attached := len(stats.Publishers)
		for _, s := range stats.Subscriptions {
			attached += len(s.Consumers)
		}
		return equal("clients of "+n.Name, attached, 0)
	})
}

// The third region serves no data, and only votes.
func TestHomeIsReplacedWhenItIsKilledOrCutOff(t *testing.T) {
	t.Parallel()
	const namespace, topic = "public/guarded", "public/guarded/orders"
	d := up(t, "--rtt", "80ms")
	d.in(west).manage("namespaces create " + namespace + " --clusters us-west,eu-central")
	d.in(west).deduplicate(namespace, true)
	d.in(west).subscribe(topic).Close() // older than the policy
	d.in(west).manage("namespaces set-auto-failover " + namespace + " --regions us-west,eu-central --after 3s")
	d.awaitHome(topic, west, regions...)

	clients := d.everyRegion()
	s := clients.startStream(topic)
	shared := d.in(south).startMover(pulsar.ConsumerOptions{Topic: topic, SubscriptionName: "through the voter", Type: pulsar.Shared}, nil)
	carriesOn := func(what, home string, asked ...string) {
		t.Helper()
		s.advance()
		d.awaitHome(topic, home, asked...)
		t.Log("longest wait for a receipt", what+":", time.Duration(s.longestPause.Swap(0)))
	}
	eventually(t, func() error {
		return equal("subscriptions in the standby", len(d.in(eu).stats(topic).Subscriptions), 2)
	})

	d.fault("cut", west, eu)
	// This many receipts take longer than the home may be silent.
	s.awaitReceipts(s.sent.Load() + 2500)
	carriesOn("with one link cut", west, regions...)
	d.fault("heal")

	d.fault("kill", west)
	carriesOn("after the home's kill", eu, eu, south)
	d.fault("start", west)
	carriesOn("as it returned", eu, regions...)
	shared.await(t, s.sent.Load())

	d.fault("isolate", eu)
	d.in(eu).awaitNoClients(topic)
	carriesOn("after the home was cut off", west, west, south)
	d.fault("heal")
	carriesOn("as it was joined again", west, regions...)

	d.in(south).command("failover "+namespace+" --from us-west --to eu-central", "").succeeds()
	carriesOn("in a planned move", eu, regions...)
	s.finish()
	shared.await(t, s.sent.Load())
	clients.startMover(pulsar.ConsumerOptions{Topic: topic, SubscriptionName: subscription}, nil).await(t, s.sent.Load())

	d.fault("kill", west, south)
	d.in(eu).awaitNoClients(topic)
	d.in(eu).command("failover "+namespace+" --from us-west --to eu-central --force", "").succeeds()
	d.in(eu).publish(topic, "on the operator's word")
}
