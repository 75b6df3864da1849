package ops

import (
	"context"
	"fmt"

	"github.com/geminga-mq/geminga/broker/internal/adminrpc"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/policy"
)

// Namespaces creates namespaces.
type Namespaces struct {
	*Options
	deletes *Deletes
}

// NewNamespace is all that a namespace can be given as it is made.
type NewNamespace struct {
	policy.Namespace
	TopicGrants []policy.TopicGrant
	// Cuts are the hashes between its bundles in this region, if those are not equal.
	Cuts []uint32
}

// Create first clears what is left of an earlier namespace of the same name, which another region deleted. If topics
// remain here, they hold messages which that region had not seen, so it refuses: they must be neither inherited nor dropped unasked.
func (o *Namespaces) Create(ctx context.Context, caller adminrpc.Caller, n NewNamespace) error {
	if err := policy.CheckTopicGrants(n.TopicGrants); err != nil {
		return err
	}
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
	if err := o.Catalog.Namespaces.Create(ctx, n.Namespace); err != nil {
		return err
	}
	if n.Cuts != nil {
		if err := o.Ownership.CreateBundles(ctx, n.Name.String(), n.Cuts); err != nil {
			return errcode.Conflict.Errorf("the namespace was made, but has equal bundles and no grants on topics: %v", err)
		}
	}
	if err := o.Catalog.Permissions.GrantTopics(ctx, n.TopicGrants); err != nil {
		return fmt.Errorf("the namespace was made, but the grants on its topics may have to be made again: %w", err)
	}
	return nil
}
