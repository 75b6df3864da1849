package e2e

import (
	"cmp"
	"encoding/json"
	"fmt"
	"strings"
	"testing"
)

func (n node) upgrade(args ...string) result {
	return run(n.t, geminga(n.t, append(append([]string{"upgrade"}, args...), "--url", n.HTTP)...), "")
}

// versions gives the region's version, and then its one link's and the other region's.
func (n node) versions() string {
	var status struct {
		Version int
		Links   [1]struct{ Version, PeerVersion int }
	}
	check(n.t, json.Unmarshal([]byte(n.upgrade("status", "--json").succeeds()), &status))
	return fmt.Sprint(status.Version, status.Links[0].Version, status.Links[0].PeerVersion)
}

func TestANewRegionStartsAtTheNewestVersion(t *testing.T) {
	t.Parallel()
	d := up(t, "--regions", west+","+eu)
	eventually(t, func() error { return equal("the versions", d.in(west).versions(), "2 2 2") })
	said := d.in(west).upgrade("finalize").succeeds()
	check(t, equal("it says that it is finalized", strings.Contains(said, "The upgrade is finalized"), true))
}

func TestAVersionRisesOnlyWhenEveryNodeIsUpgradedAndAnOperatorSaysSo(t *testing.T) {
	t.Parallel()
	d, _ := upOnSpecimen(t, "0.1.0-three-nodes.tar.gz")
	d.fault("start", west+"-1", west+"-2", eu)
	here, there := d.cluster(west)[0], d.cluster(eu)[0]
	eventually(t, func() error {
		return cmp.Or(equal("here", here.versions(), "1 1 1"), equal("there", there.versions(), "1 1 1"))
	})

	// The node that is down last ran the old release, and may come back with it.
	said := here.upgrade("status").succeeds()
	check(t, equal("it names the old node", strings.Contains(said, "Still to be upgraded: "+west+"-3."), true))
	here.upgrade("finalize", "--yes").fails(1, west+"-3")
	check(t, equal("after the refusal", here.versions(), "1 1 1"))

	d.fault("start", west+"-3")
	here.awaitAnswer(statusPath, "is not finalized")
	here.upgrade("finalize").succeeds()
	check(t, equal("the status mentions the upgrade", strings.Contains(here.get(statusPath), "is not finalized"), false))
	for _, n := range d.cluster(west) {
		check(t, equal(n.Name+" has the version at once", strings.Contains(n.get("/metrics"), `geminga_region_version{cluster="`+west+`"} 2`), true))
	}
	eventually(t, func() error {
		return cmp.Or(equal("here", here.versions(), "2 1 1"), equal("there", there.versions(), "1 1 2"))
	})

	there.upgrade("finalize", "--yes").succeeds()
	d.fault("kill", west)
	d.fault("start", west)
	eventually(t, func() error {
		return cmp.Or(equal("here", here.versions(), "2 2 2"), equal("there", there.versions(), "2 2 2"))
	})
}
