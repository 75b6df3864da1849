package ops

import (
	"context"
	"errors"
	"slices"

	"github.com/geminga-mq/geminga/broker/adminapi"
	"github.com/geminga-mq/geminga/broker/internal/adminrpc"
	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/storage"
)

// Nodes takes nodes out of a region. Its operations return once every broker shows the change.
type Nodes struct{ *Options }

// Drain starts moving a node's ledgers to others, or calls that off.
func (o *Nodes) Drain(ctx context.Context, caller adminrpc.Caller, node cluster.NodeStatus, on bool) error {
	if err := o.Storage.Drain(ctx, node.Name, on); err != nil {
		return bookieRefusal("drain", node.Name, err)
	}
	adminrpc.AwaitVisible(ctx, o.RPC, caller, NodesRoute, func(nodes []adminapi.Node) bool {
		return slices.ContainsFunc(nodes, func(n adminapi.Node) bool { return n.Name == node.Name && n.Draining == on })
	})
	return nil
}

// Remove forgets a node that is down and in no ledger.
func (o *Nodes) Remove(ctx context.Context, caller adminrpc.Caller, node cluster.NodeStatus) error {
	if node.Alive {
		return errcode.Conflict.Errorf("node %s is running: drain it and stop it first", node.Name)
	}
	// The bookie goes first, so that a request which failed half way can be repeated.
	if err := o.Storage.RemoveBookie(ctx, node.Name); err != nil {
		return bookieRefusal("remove", node.Name, err)
	}
	if found, err := o.Node.Remove(ctx, node.Name); err != nil {
		return err
	} else if !found {
		return errcode.NotFound.Errorf("region %s has no node %s", o.Node.Region(), node.Name)
	}
	adminrpc.AwaitVisible(ctx, o.RPC, caller, NodesRoute, func(nodes []adminapi.Node) bool {
		return !slices.ContainsFunc(nodes, func(n adminapi.Node) bool { return n.Name == node.Name })
	})
	return nil
}

func bookieRefusal(verb, node string, err error) error {
	if errors.Is(err, storage.ErrBookieNeeded) || errors.Is(err, storage.ErrNoBookie) {
		return errcode.Conflict.Errorf("cannot %s node %s: %v", verb, node, err)
	}
	return err
}
