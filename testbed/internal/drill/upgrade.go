package drill

import (
	"context"
	"fmt"
	"net/http"
	"slices"
)

const upgradePath = "/geminga/v1/upgrade"

// Binaries are the programs that a drill's nodes run.
type Binaries struct {
	Current string
	// Previous is the last release. The nodes of a plan that has an upgrade start with it.
	Previous string
}

// roll restarts the nodes with a binary as the manual says: one at a time in each region, and the regions side by side.
func (in *injector) roll(ctx context.Context, nodes []*node, binary string) (remark string, err error) {
	nodes = slices.DeleteFunc(slices.Clone(nodes), func(n *node) bool { return n.binary == binary })
	remark = fmt.Sprint(len(nodes), " restarted")
	for len(nodes) > 0 {
		var names, regions []string
		nodes = slices.DeleteFunc(nodes, func(n *node) bool {
			if slices.Contains(regions, n.Region) {
				return false
			}
			names, regions, n.binary = append(names, n.Name), append(regions, n.Region), binary
			in.site.UseBinary(n.Name, binary)
			return true
		})
		for _, verb := range []string{"stop", "start"} {
			if _, err := in.fault(ctx, verb, names...); err != nil {
				return "", err
			}
		}
		in.recorder.awaitProgress(ctx, in.plan.Regions)
	}
	return remark, ctx.Err()
}

// upgradeStatus is what a region says of its version and its links'.
type upgradeStatus struct {
	Version, NewestVersion int
	Links                  []struct {
		Region  string
		Version int
	}
}

// finalize raises the regions' versions, and waits until each of their links has the lower version of its two ends.
func (in *injector) finalize(ctx context.Context, regions []string) (remark string, err error) {
	for _, region := range regions {
		var s upgradeStatus
		if err := in.admin.retry(ctx, func() error { return in.admin.call(ctx, region, http.MethodPost, upgradePath, nil, &s) }); err != nil {
			return "", err
		}
		if s.Version != s.NewestVersion {
			return "", fmt.Errorf("%s is left at version %d of %d", region, s.Version, s.NewestVersion)
		}
		remark = fmt.Sprint("version ", s.Version)
	}
	return remark, in.admin.retry(ctx, func() error {
		statuses := map[string]upgradeStatus{}
		for _, region := range in.plan.Regions {
			s := upgradeStatus{Version: 1} // of a region whose release has no such route
			if err := in.admin.call(ctx, region, http.MethodGet, upgradePath, nil, &s); err != nil && !hasStatus(err, http.StatusNotImplemented) {
				return err
			}
			statuses[region] = s
		}
		for region, s := range statuses {
			for _, link := range s.Links {
				if want := min(s.Version, statuses[link.Region].Version); link.Version != want {
					return fmt.Errorf("the link from %s to %s has version %d, not %d", region, link.Region, link.Version, want)
				}
			}
		}
		return nil
	})
}
