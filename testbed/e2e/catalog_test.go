package e2e

import (
	"cmp"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/apache/pulsar-client-go/pulsar"
	"github.com/apache/pulsar-client-go/pulsaradmin"
	"github.com/apache/pulsar-client-go/pulsaradmin/pkg/utils"
)

// adminCommand runs `geminga admin` against the node.
func (n node) adminCommand(words string) string {
	n.t.Helper()
	var stdout, stderr strings.Builder
	cmd := geminga(n.t, append([]string{"admin", "--admin-url", n.HTTP}, strings.Fields(words)...)...)
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	if err := cmd.Run(); err != nil {
		n.t.Fatalf("admin %s in %s: %v: %s", words, n.Name, err, &stderr)
	}
	return strings.TrimSpace(stdout.String())
}

type listedConflict struct {
	Kind, Subject, Field string
	Lost, Kept           struct{ Value, Region string }
}

// awaitConflicts waits until every region lists these, each as "kind subject field".
func (d *deployment) awaitConflicts(want ...string) (listed []listedConflict) {
	d.t.Helper()
	for _, region := range regions {
		eventually(d.t, func() error {
			listed = nil
			check(d.t, json.Unmarshal([]byte(d.in(region).get("/geminga/v1/conflicts")), &listed))
			var got []string
			for _, c := range listed {
				got = append(got, c.Kind+" "+c.Subject+" "+c.Field)
			}
			return sameSet("conflicts in "+region, got, want)
		})
	}
	return listed
}

func TestARegionRestartedWhileCutOffTakesChangesAndListsWhatWasOverridden(t *testing.T) {
	t.Parallel()
	d := up(t)
	const namespace, topic = "public/global", "public/global/made-alone"
	d.in(west).adminCommand("namespaces set-message-ttl public/global --messageTTL 1d")
	d.in(west).adminCommand("namespaces create public/doomed")
	d.everywhere(func(admin pulsaradmin.Client) error {
		ttl, err1 := admin.Namespaces().GetNamespaceMessageTTL(namespace)
		_, err2 := admin.Namespaces().GetPolicies("public/doomed")
		return cmp.Or(err1, err2, equal("TTL", ttl, 86400))
	})
	d.fault("isolate", south)
	d.fault("kill", south)
	d.fault("start", south)

	alone := d.in(south)
	check(t, equal("TTL after the restart", alone.adminCommand("namespaces get-message-ttl public/global"), "86400"))
	check(t, d.in(west).admin().Namespaces().SetRetention(namespace, utils.NewRetentionPolicies(10, -1)))
	check(t, equal("the delete's answer", strings.Contains(d.in(west).adminCommand("namespaces delete public/doomed"), eu), false))
	check(t, alone.admin().Namespaces().SetRetention(namespace, utils.NewRetentionPolicies(20, -1)))
	check(t, alone.admin().Namespaces().SetNamespaceMessageTTL("public/doomed", 5))
	check(t, alone.admin().Namespaces().SetNamespaceMessageTTL(namespace, 7200)) // an ordinary update
	alone.adminCommand("topics create " + topic)
	alone.publish(topic, "while cut off")
	alone.expect(topic, "while cut off")

	d.fault("heal")
	listed := d.awaitConflicts("overridden namespace/public/global retention", "overridden namespace/public/doomed messageTTL")
	retention := listed[slices.IndexFunc(listed, func(c listedConflict) bool { return c.Field == "retention" })]
	check(t, sameSet("the two sides", []string{retention.Lost.Region, retention.Kept.Region}, []string{west, south}))
	var kept utils.RetentionPolicies
	check(t, json.Unmarshal([]byte(retention.Kept.Value), &kept))
	d.everywhere(func(admin pulsaradmin.Client) error {
		got, err1 := admin.Namespaces().GetRetention(namespace)
		ttl, err2 := admin.Namespaces().GetNamespaceMessageTTL(namespace)
		namespaces, err3 := admin.Namespaces().GetNamespaces("public")
		return cmp.Or(err1, err2, err3, equal("retention", fmt.Sprint(got), fmt.Sprint(&kept)), equal("TTL", ttl, 7200),
			sameSet("namespaces", namespaces, []string{"public/default", namespace}))
	})
}

func (d *deployment) awaitPartitions(topic string, want int) {
	d.t.Helper()
	name, err := utils.GetTopicName(topic)
	check(d.t, err)
	d.everywhere(func(admin pulsaradmin.Client) error {
		got, err := admin.Topics().GetMetadata(*name)
		return cmp.Or(err, equal("partitions of "+topic, got.Partitions, want))
	})
}

// expectInAnyOrder is expect for a topic with partitions.
func (n node) expectInAnyOrder(topic string, texts ...string) {
	n.t.Helper()
	consumer := n.subscribe(topic)
	defer consumer.Close()
	var got []string
	for ctx := deadline(n.t); len(got) < len(texts); {
		message, err := consumer.Receive(ctx)
		if err != nil {
			n.t.Fatalf("%s has only %q: %v", n.Name, got, err)
		}
		got = append(got, string(message.Payload()))
	}
	check(n.t, sameSet("messages in "+n.Name, got, texts))
}

func TestRegionsAgreeOnPartitions(t *testing.T) {
	t.Parallel()
	d := up(t)
	const chosen, contested = "public/default/chosen", "public/global/contested"
	d.in(west).adminCommand("namespaces set-retention public/default --time -1 --size -1")
	d.in(west).adminCommand("namespaces set-retention public/global --time -1 --size -1")
	d.everywhere(func(admin pulsaradmin.Client) error {
		retention, err := admin.Namespaces().GetRetention("public/global")
		return cmp.Or(err, equal("retention is set", retention != nil, true))
	})

	// One topic is replicated, of a namespace that is not.
	d.in(west).adminCommand("topics create-partitioned-topic " + chosen + " -p 2")
	d.in(west).adminCommand("topics set-replication-clusters " + chosen + " -c us-west,eu-central")
	d.awaitPartitions(chosen, 2)
	d.in(west).adminCommand("topics update-partitioned-topic " + chosen + " -p 4")
	d.awaitPartitions(chosen, 4)
	d.in(west).publish(chosen, "a", "b", "c", "d")
	d.in(eu).expectInAnyOrder(chosen, "a", "b", "c", "d")

	d.fault("isolate", south)
	d.in(west).adminCommand("topics create-partitioned-topic " + contested + " -p 3")
	d.in(south).adminCommand("topics create-partitioned-topic " + contested + " -p 1")
	d.in(west).publish(contested, "w1", "w2", "w3")
	d.in(south).publish(contested, "s1", "s2")
	d.fault("heal")
	conflict := d.awaitConflicts("overridden persistent://" + contested + " partitions")[0]
	check(t, equal("lost and kept", conflict.Lost.Value+conflict.Kept.Value, "13"))
	d.awaitPartitions(contested, 3)
	for _, region := range regions {
		d.in(region).expectInAnyOrder(contested, "w1", "w2", "w3", "s1", "s2")
	}
}

func TestAFourthRegionJoinsThroughTheAdminAPI(t *testing.T) {
	t.Parallel()
	d := up(t)
	const north, topic = "eu-north", "public/global/orders"
	first := d.in(west)
	first.adminCommand("namespaces set-retention public/global --time -1 --size -1")
	first.adminCommand("tenants create private --allowed-clusters us-west,eu-central")
	first.adminCommand("namespaces create private/secrets --clusters us-west,eu-central")
	first.publish(topic, "before")

	// The newcomer's configuration names no other region.
	dir, geo := t.TempDir(), claimAddresses(t)[0]
	file := filepath.Join(dir, "geminga.yaml")
	check(t, os.WriteFile(file, fmt.Appendf(nil, "region: %s\ndataDir: %q\nlisten: {pulsar: %[3]q, http: %[3]q, node: %[3]q, geo: %[4]q}\n",
		north, filepath.Join(dir, "data"), "127.0.0.1:0", geo), 0o600))
	_, fourth := serve(t, "serve", "--config", file)

	everyRegion := strings.Join(append([]string{north}, regions...), ",")
	first.adminCommand("clusters create " + north + " --geo-addresses " + geo + " --url " + fourth.HTTP + " --broker-url " + fourth.Pulsar)
	first.adminCommand("tenants update public --allowed-clusters " + everyRegion)
	first.adminCommand("namespaces set-allowed-clusters public/global --clusters " + everyRegion)
	first.adminCommand("namespaces set-clusters public/global --clusters " + everyRegion)
	eventually(t, func() error {
		got, err := fourth.admin().Namespaces().GetNamespaceReplicationClusters("public/global")
		return cmp.Or(err, equal("regions", len(got), 4))
	})
	first.publish(topic, "after")
	fourth.expect(topic, "before", "after")
	fourth.publish(topic, "from the fourth")
	d.in(south).expectInAnyOrder(topic, "before", "after", "from the fourth")
	d.awaitConflicts()

	if _, err := fourth.client().CreateProducer(pulsar.ProducerOptions{Topic: "private/secrets/x"}); err == nil {
		t.Error("the fourth region serves a tenant that does not allow it")
	}
	first.command("admin namespaces set-clusters private/secrets -c us-west,"+north, "").fails(1, "does not allow region")
}
