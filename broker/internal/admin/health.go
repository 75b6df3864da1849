package admin

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/geminga-mq/geminga/internal/version"
)

// healthTimeout outlasts an election, and is short enough for a load balancer to wait for the reason.
const healthTimeout = 3 * time.Second

// health fails while the metadata store is full, and ready does not: the node still serves its topics,
// and an operator must be able to reach it to delete some.
func (a *api) health(r *request) (any, error) {
	return plainText("ok"), cmp.Or(a.checkHealth(r.ctx), a.Node.Store().Full())
}

func (a *api) ready(r *request) (any, error) { return plainText("ok"), a.checkHealth(r.ctx) }

// checkHealth fails on a node that could not serve: one that cannot reach a majority of the metadata store,
// or that reaches an external one but sees less than half of its region.
func (a *api) checkHealth(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, healthTimeout)
	defer cancel()
	self := a.Node.Self().Name
	if _, err := a.Node.Store().Get(ctx, "health"); err != nil {
		return fmt.Errorf("node %s is cut off from its region's metadata: %w", self, err)
	}
	if alive, all := len(a.Node.Members()), len(a.Node.RegisteredNodes()); 2*alive < all {
		return fmt.Errorf("node %s is cut off from its region: it is in touch with %d of the other %d nodes", self, alive-1, all-1)
	}
	return nil
}

func (a *api) version(*request) (any, error) { return plainText(version.String()), nil }
