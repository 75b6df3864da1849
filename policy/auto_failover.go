package policy

import (
	"cmp"
	"slices"
	"time"
)

// AutoFailoverPolicy is the name of [AutoFailover] in [Values].
const AutoFailoverPolicy = "autoFailover"

const (
	// Below this, an election or a lost packet would move a namespace.
	minAfterSeconds = 2
	maxAfterSeconds = 3600
)

// MinVotingRegions is what [AutoFailover] needs: of two regions that are cut apart, neither can tell whether the other is lost.
const MinVotingRegions = 3

// AutoFailover has one region at a time serve a namespace, and a majority of the regions replace it when it is lost.
type AutoFailover struct {
	// Regions are the first home and then its standbys, in the order in which they are tried.
	Regions []string `json:"regions"`
	// AfterSeconds is how long the home may be silent.
	AfterSeconds int `json:"afterSeconds"`
}

// After returns how long the home may be silent.
func (p AutoFailover) After() time.Duration { return time.Duration(p.AfterSeconds) * time.Second }

// check validates the policy by itself, without reading the catalog.
func (p AutoFailover) check() error {
	return cmp.Or(
		checkStringList("regions", p.Regions),
		require(len(p.Regions) >= 2, "autoFailover needs at least two regions, the home and then its standbys, and was given %d", len(p.Regions)),
		require(len(sortedSet(p.Regions)) == len(p.Regions), "autoFailover names a region twice: %.255v", p.Regions),
		require(p.AfterSeconds >= minAfterSeconds && p.AfterSeconds <= maxAfterSeconds,
			"afterSeconds of autoFailover must be from %d to %d, not %d", minAfterSeconds, maxAfterSeconds, p.AfterSeconds))
}

// checkAutoFailover validates a new policy against the deployment's regions and the namespace's replication list.
func (c *Catalog) checkAutoFailover(n Namespace) error {
	if n.AutoFailover == nil {
		return nil
	}
	if voting := c.Voters(); len(voting) < MinVotingRegions {
		return refuse(ErrInvalid, "autoFailover needs at least three regions, since a majority must agree that the home is lost, and this deployment has %v: "+
			"add a region, which need not serve the namespace", voting)
	}
	for _, region := range n.AutoFailover.Regions {
		if _, err := c.findRegion(region); err != nil {
			return refuse(ErrInvalid, "autoFailover names region %.255q, which does not exist: the regions are %v", region, c.Regions())
		}
		if c.Retired(region) {
			return refuse(ErrInvalid, "autoFailover names region %s, which has been retired", region)
		}
	}
	return n.checkStandbys()
}

// checkStandbys requires every region that may become the home to be on the replication list, so that it has the
// namespace's messages when it takes over.
func (n Namespace) checkStandbys() error {
	if n.AutoFailover == nil {
		return nil
	}
	for _, region := range n.AutoFailover.Regions {
		if !slices.Contains(n.Replication, region) {
			return refuse(ErrInvalid, "region %s must be on the replication list of namespace %s for as long as its policy autoFailover names it", region, n.Name)
		}
	}
	return nil
}
