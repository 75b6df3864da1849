package drill

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/geminga-mq/geminga/testbed/internal/workload"
)

// wantedCopies is how many a ledger has by default, in a region with that many bookies.
const wantedCopies = 3

// ledgerChecker reads the regions' lists of ledgers, and keeps track of those that lack a copy.
type ledgerChecker struct {
	admin     admin
	namespace *namespace
	site      *site // nil on a deployment that is not the drill's own
	now       func() time.Duration
	troubles  troubles
}

type ledgerInfo struct {
	ID, Bytes       int64
	State           string
	Members         []string
	UnderReplicated *bool
	Metadata        map[string]string
}

// of reports whether the ledger holds a topic's messages.
func (l ledgerInfo) of(namespace, topic string) bool {
	return l.Metadata["pulsar/managed-ledger"] == namespace+"/persistent/"+topic && l.Metadata["pulsar/cursor"] == ""
}

// lacksCopies counts the region's bookies among the members, whatever number the ledger itself is content with.
func (l ledgerInfo) lacksCopies(bookies []string) bool {
	members := slices.DeleteFunc(slices.Clone(bookies), func(name string) bool { return !slices.Contains(l.Members, name) })
	return l.UnderReplicated == nil || *l.UnderReplicated || len(members) < min(len(bookies), wantedCopies)
}

// readLedgers returns, by region, the ledgers that lack a copy, and those of the trimmed topic that should have
// gone or been closed. On another's deployment, only the drill's count. A list without the first topic is no answer.
func (c *ledgerChecker) readLedgers(ctx context.Context) (lacking, untrimmed map[string][]int64) {
	lacking, untrimmed = map[string][]int64{}, map[string][]int64{}
	for _, region := range c.namespace.regions {
		var ledgers []ledgerInfo
		bookies, err := c.bookies(ctx, region)
		if err != nil || c.admin.call(ctx, region, http.MethodGet, "/geminga/v1/ledgers", nil, &ledgers) != nil ||
			!slices.ContainsFunc(ledgers, func(l ledgerInfo) bool { return l.of(c.namespace.name, workload.Ordered) }) {
			continue
		}
		lacking[region] = []int64{}
		var troubles []string
		// A region keeps what a peer has in its open ledger, which may begin anywhere in the last ledgerSize of the topic.
		overlap, later := int64(min(len(c.namespace.regions)-1, 1))*ledgerSize*5/4, int64(0)
		slices.SortFunc(ledgers, func(a, b ledgerInfo) int { return cmp.Compare(b.ID, a.ID) })
		for _, l := range ledgers {
			if c.site == nil && !strings.HasPrefix(l.Metadata["pulsar/managed-ledger"], c.namespace.name+"/") {
				continue
			}
			if l.lacksCopies(bookies) {
				lacking[region], troubles = append(lacking[region], l.ID), append(troubles, fmt.Sprintf("ledger %d lacked a copy", l.ID))
			}
			if !l.of(c.namespace.name, workload.Trimmed) {
				continue
			}
			if l.State != "OPEN" && later >= overlap || l.Bytes > 2*ledgerSize {
				untrimmed[region] = append(untrimmed[region], l.ID)
			}
			later += l.Bytes
		}
		c.troubles.observe(region, troubles, c.now())
	}
	return lacking, untrimmed
}

// bookies names a region's. Only of another's deployment does the drill have to ask.
func (c *ledgerChecker) bookies(ctx context.Context, region string) (names []string, err error) {
	if c.site != nil {
		return c.site.names(func(n *node) bool { return n.Region == region && !n.unlisted }), nil
	}
	var nodes []struct {
		Name   string
		Bookie bool
	}
	err = c.admin.call(ctx, region, http.MethodGet, "/geminga/v1/nodes", nil, &nodes)
	for _, n := range nodes {
		if n.Bookie {
			names = append(names, n.Name)
		}
	}
	return names, err
}

func (c *ledgerChecker) awaitRepair(ctx context.Context) error {
	defer c.troubles.end()
	return c.admin.retry(ctx, func() (err error) {
		lacking, _ := c.readLedgers(ctx)
		for _, region := range c.namespace.regions {
			if ids, answered := lacking[region]; !answered {
				err = errors.Join(err, fmt.Errorf("%s does not list its ledgers", region))
			} else if len(ids) > 0 {
				err = errors.Join(err, fmt.Errorf("%s has under-replicated ledgers: %v", region, ids))
			}
		}
		return err
	})
}
