package e2e

import (
	"encoding/json"
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"
)

// pollSlow is for waits whose every look is work for the nodes.
const pollSlow = 100 * time.Millisecond

// cluster is some of the nodes of one region.
type cluster []node

// upThree starts one region of three nodes.
func upThree(t testing.TB, variables ...string) (*deployment, cluster) {
	t.Helper()
	d := upWith(t, variables, "--regions", west, "--nodes", "3")
	return d, d.cluster(west)
}

func (c cluster) names() (names []string) {
	for _, n := range c {
		names = append(names, n.Name)
	}
	return names
}

func (c cluster) without(names ...string) cluster {
	return slices.DeleteFunc(slices.Clone(c), func(n node) bool { return slices.Contains(names, n.Name) })
}

// any returns the first node, but with all their addresses for its clients.
func (c cluster) any() node {
	all := c[0]
	for _, n := range c[1:] {
		all.Pulsar += "," + strings.TrimPrefix(n.Pulsar, "pulsar://")
	}
	return all
}

func (c cluster) owner(topic string) node {
	t := c[0].t
	t.Helper()
	var found struct{ BrokerURL string }
	c[0].read("/lookup/v2/topic/persistent/"+topic, &found)
	i := slices.IndexFunc(c, func(n node) bool { return n.Pulsar == found.BrokerURL })
	if i < 0 {
		t.Fatalf("%s is at %s, which is none of %v", topic, found.BrokerURL, c.names())
	}
	return c[i]
}

// topicOn returns a topic that the node owns, and whose name starts with prefix.
func (c cluster) topicOn(n node, prefix string) (topic string) {
	n.t.Helper()
	for i := range 32 {
		topic = fmt.Sprint(prefix, "-", i)
		if c.owner(topic).Name == n.Name {
			return topic
		}
	}
	c.moveTo(n, topic)
	return topic
}

// moveTo makes the node the least loaded, and then unloads the topic's bundle.
func (c cluster) moveTo(n node, topic string) {
	n.t.Helper()
	eventually(n.t, func() error {
		err := equal("owner of "+topic, c.owner(topic).Name, n.Name)
		if err != nil {
			var owned map[string]any
			n.read("/admin/v2/brokers/"+west+"/"+n.Name+"/ownedNamespaces", &owned)
			for bundle := range owned {
				_, err := n.request(http.MethodPut, "/admin/v2/namespaces/"+bundle+"/unload")
				check(n.t, err)
			}
			n.unloadBundleOf(topic)
		}
		return err
	})
}

func (n node) unloadBundleOf(topic string) {
	n.t.Helper()
	bundle, err := n.admin().Topics().GetBundleRange(topicName(n.t, topic))
	check(n.t, err)
	check(n.t, n.admin().Namespaces().UnloadNamespaceBundle(topic[:strings.LastIndex(topic, "/")], bundle))
}

// read decodes a route's answer. It asks again while the region is between leaders or owners.
func (n node) read(path string, into any) {
	n.t.Helper()
	within(n.t, patience, pollSlow, func() error {
		body, err := n.request(http.MethodGet, path)
		if err == nil {
			check(n.t, json.Unmarshal([]byte(body), into))
		} else if !strings.Contains(err.Error(), "503 Service Unavailable") {
			n.t.Fatal(err)
		}
		return err
	})
}

// nodeInfo is an entry of /geminga/v1/nodes.
type nodeInfo struct {
	Name, Rack                      string
	Broker, Bookie, Alive, Draining bool
	Bundles, Ledgers                int
}

func (n node) nodesByName() map[string]nodeInfo {
	n.t.Helper()
	var list []nodeInfo
	n.read("/geminga/v1/nodes", &list)
	roll := map[string]nodeInfo{}
	for _, info := range list {
		roll[info.Name] = info
	}
	return roll
}

// awaitAllAlive waits until each node is healthy, and holds all the others to be alive.
func (c cluster) awaitAllAlive() {
	c[0].t.Helper()
	for _, n := range c {
		within(n.t, patience, pollSlow, func() error {
			if _, err := n.request(http.MethodGet, "/admin/v2/brokers/health"); err != nil {
				return err
			}
			roll := n.nodesByName()
			if i := slices.IndexFunc(c, func(peer node) bool { return !roll[peer.Name].Alive }); i >= 0 {
				return fmt.Errorf("%s has not heard from %s", n.Name, c[i].Name)
			}
			return nil
		})
	}
}

const placementKey = "EnsemblePlacementPolicyConfig"

// ledgerInfo is an entry of /geminga/v1/ledgers.
type ledgerInfo struct {
	ID                     int64
	State                  string
	Members                []string
	WriteQuorum, AckQuorum int
	Entries, Bytes         int64
	UnderReplicated        bool
	Metadata               map[string]string
}

// ledgers lists those of the topics whose names start with prefix.
func (n node) ledgers(prefix string) (ledgers []ledgerInfo) {
	n.t.Helper()
	n.read("/geminga/v1/ledgers", &ledgers)
	return slices.DeleteFunc(ledgers, func(l ledgerInfo) bool {
		return !strings.HasPrefix(strings.Replace(l.Metadata["pulsar/managed-ledger"], "/persistent/", "/", 1), prefix)
	})
}

// awaitLedgers waits until there are such ledgers, and all of them are as described.
func (n node) awaitLedgers(prefix, description string, holds func(ledgerInfo) bool) {
	n.t.Helper()
	within(n.t, patience, pollSlow, func() error {
		ledgers := n.ledgers(prefix)
		if len(ledgers) == 0 {
			return fmt.Errorf("%q has no ledgers", prefix)
		}
		if i := slices.IndexFunc(ledgers, func(l ledgerInfo) bool { return !holds(l) }); i >= 0 {
			return fmt.Errorf("this ledger is not %s: %+v", description, ledgers[i])
		}
		return nil
	})
}

func (n node) awaitAllCopies() {
	n.t.Helper()
	n.awaitLedgers("", "fully replicated", func(l ledgerInfo) bool { return !l.UnderReplicated })
}

// metric returns the value of one that has no label but the region.
func (n node) metric(name string) float64 {
	n.t.Helper()
	match := regexp.MustCompile(`(?m)^` + name + `(?:\{cluster="[^"]*"\})? (\S+)$`).FindStringSubmatch(n.get("/metrics"))
	if match == nil {
		n.t.Fatalf("%s has no metric %s", n.Name, name)
	}
	value, err := strconv.ParseFloat(match[1], 64)
	check(n.t, err)
	return value
}

func (n node) deduplicate(namespace string, on bool) {
	n.t.Helper()
	check(n.t, n.admin().Namespaces().SetDeduplicationStatus(namespace, on))
}

// numbered returns count texts of at least size bytes, each unlike the others.
func numbered(prefix string, count, size int) []string {
	texts := make([]string, count)
	for i := range texts {
		texts[i] = fmt.Sprintf("%-*s", size, fmt.Sprint(prefix, " ", i))
	}
	return texts
}
