package ops

import (
	"context"
	"slices"
	"strings"

	"github.com/geminga-mq/geminga/broker/internal/adminrpc"
	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/policy"
)

// Namespaces creates namespaces, and has their bundles placed afresh.
type Namespaces struct {
	*Options
	deletes *Deletes
}

// Create first clears what is left of an earlier namespace of the same name, which another region deleted. If topics
// remain here, they hold messages which that region had not seen, so it refuses: they must be neither inherited nor dropped unasked.
func (o *Namespaces) Create(ctx context.Context, caller adminrpc.Caller, n policy.Namespace) error {
	if _, exists := o.Catalog.Namespaces.Get(n.Name); !exists {
		left, err := o.Directory.List(ctx, n.Name)
		if len(left) > 0 {
			return errcode.Conflict.Errorf("region %s still holds topics of a deleted namespace %s, such as %s: "+
				"to drop them, delete it here with --force (force=true) first; to read them, create it through another region", o.Node.Region(), n.Name, left[0])
		}
		if err == nil {
			err = o.deletes.removeNamespaceState(ctx, caller, n.Name)
		}
		if err != nil {
			return err
		}
	}
	return o.Catalog.Namespaces.Create(ctx, n)
}

// Unload has the owners let the bundles of a scope go.
func (o *Namespaces) Unload(ctx context.Context, caller adminrpc.Caller, scope Scope) error {
	return o.release(ctx, caller, scope, o.Ownership.Unload)
}

// Split halves a bundle's range. Both halves are placed afresh.
func (o *Namespaces) Split(ctx context.Context, caller adminrpc.Caller, namespace names.Namespace, bundle cluster.Bundle) error {
	if bundle.High-bundle.Low < 2 {
		return errcode.Invalid.Errorf("bundle %s is too narrow to split", bundle)
	}
	return o.release(ctx, caller, Scope{namespace, &bundle}, o.Ownership.Split)
}

// release asks each bundle's owner to let it go, and asks again if that owner dies or is
// passing it on. A bundle that is no longer there has been split, which lets it go too.
func (o *Namespaces) release(ctx context.Context, caller adminrpc.Caller, scope Scope, ask func(context.Context, cluster.Bundle) error) error {
	bundles, err := o.Ownership.Bundles(ctx, scope.Namespace.String())
	if err != nil {
		return err
	}
	if scope.Bundle != nil {
		bundles = []cluster.Bundle{*scope.Bundle}
	}
	err = tasks.All(bundles, func(bundle cluster.Bundle) error {
		return adminrpc.Retry(ctx, caller, func() error {
			err := ask(ctx, bundle)
			if err != nil {
				if now, readErr := o.Ownership.Bundles(ctx, bundle.Namespace); readErr == nil && !slices.Contains(now, bundle) {
					return nil
				}
			}
			return err
		})
	})
	// Reading the bundles brings a broker's view of their owners up to date.
	read := strings.Replace(BundlesRoute, "{tenant}/{namespace}", scope.Namespace.Path(), 1)
	adminrpc.AwaitVisible(ctx, o.RPC, caller, read, func(any) bool { return true })
	return err
}
