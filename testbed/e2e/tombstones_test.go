package e2e

import (
	"cmp"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"testing"
)

func (n node) metadataKeys() int {
	found := regexp.MustCompile(`(?m)^geminga_metadata_keys(?:\{.*\})? (\d+)$`).FindStringSubmatch(n.get("/metrics"))
	if found == nil {
		return -1
	}
	count, _ := strconv.Atoi(found[1])
	return count
}

// awaitTopics waits until these are the topics of public/global that the test has made.
func (n node) awaitTopics(want ...string) {
	n.t.Helper()
	eventually(n.t, func() error {
		got, err := n.request("GET", "/admin/v2/persistent/public/global")
		topics := regexp.MustCompile(`public/global/deleted-\d+`).FindAllString(got, -1)
		return cmp.Or(err, equal("the topics in "+n.Name, fmt.Sprint(topics), fmt.Sprint(want)))
	})
}

func TestTheRecordsOfDeletesGoOnceEveryRegionHasHeard(t *testing.T) {
	t.Parallel()
	d := up(t)
	const count, again, namespace = 30, "public/global/deleted-0", "public/short-lived"
	call := func(method, path string) {
		t.Helper()
		_, err := d.in(west).request(method, path)
		check(t, err)
	}
	before := map[string]int{}
	for _, region := range regions {
		before[region] = d.in(region).metadataKeys()
	}
	// What stays: the bundles of public/global, pages of the archive, and the record of admin calls.
	const slack = 16
	settled := func(regions ...string) {
		t.Helper()
		for _, region := range regions {
			eventually(t, func() error {
				keys := d.in(region).metadataKeys()
				return equal(fmt.Sprint(region, " had ", before[region], " keys, and ", keys, " are not many more"), keys > 0 && keys <= before[region]+slack, true)
			})
		}
	}
	namespaces := d.in(west).admin().Namespaces()
	var topics []string
	for i := range 3 {
		name := fmt.Sprint(namespace, i)
		check(t, cmp.Or(namespaces.CreateNamespace(name), namespaces.SetNamespaceReplicationClusters(name, regions)))
		topics = append(topics, name+"/x")
	}
	before[west] += 9 + count // the audit has a record of each of these calls and of each delete, up to its own bound
	for i := range count {
		topics = append(topics, fmt.Sprint("public/global/deleted-", i))
	}
	for _, topic := range topics {
		d.in(west).publish(topic, "old")
	}
	for _, topic := range topics {
		eventually(t, func() error {
			peers := d.in(south).lagIfAny(topic).Replication
			return cmp.Or(equal("peers of "+topic, len(peers), 2), equal("the backlog", d.in(west).backlogTo(eu, topic)+d.in(west).backlogTo(south, topic), 0),
				equal("what is not known to be held", peers[west].RelayBacklog+peers[eu].RelayBacklog, 0))
		})
	}
	d.fault("stop", south)
	putBack := d.copyFolders(south, false)
	d.fault("start", south)

	// A region that is cut off must be able to tell that it holds nothing unseen, however late it hears.
	d.fault("isolate", south)
	for _, topic := range topics {
		call("DELETE", "/admin/v2/persistent/"+topic+"?force=true")
	}
	for i := range 3 {
		call("DELETE", fmt.Sprint("/admin/v2/namespaces/", namespace, i, "?force=true"))
	}
	d.in(eu).awaitTopics()
	check(t, equal("the records are kept meanwhile", d.in(west).metadataKeys() > before[west]+2*count, true))
	d.fault("heal")
	settled(regions...)

	// One that is put back has the old topics again. It neither spreads them, nor ends the one that was made since.
	d.in(west).publish(again, "new")
	putBack()
	d.fault("start", south)
	for _, region := range []string{south, eu, west} {
		d.in(region).awaitTopics(again)
		check(t, equal("the namespace is back", strings.Contains(d.in(region).get("/admin/v2/namespaces/public"), namespace), false))
	}
	for _, region := range regions {
		eventually(t, func() error {
			return equal("the backlog", d.in(west).backlogTo(eu, again)+d.in(west).backlogTo(south, again), 0)
		})
		d.in(region).holds(again, []string{"new"})
		check(t, equal("the conflicts", strings.TrimSpace(d.in(region).get("/geminga/v1/conflicts")), "[]"))
	}
	call("DELETE", "/admin/v2/persistent/"+again+"?force=true")
	settled(regions...)
}

// lagIfAny is empty for a topic that the region does not have.
func (n node) lagIfAny(topic string) lagStats {
	if _, err := n.request("GET", "/admin/v2/persistent/"+topic+"/stats"); err != nil {
		return lagStats{}
	}
	return n.lag(topic)
}
