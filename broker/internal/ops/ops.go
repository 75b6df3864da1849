// Package ops has what an admin can do to a region's topics, subscriptions, namespaces and nodes, wherever that takes
// several steps or must run on a topic's owner. It knows nothing of who may do what, or of how a request is encoded.
//
// # Main types
//
// [Operations] has one value for each kind of work: [Reader], [Topics], [Subscriptions], [Namespaces], [Deletes] and
// [Nodes]. An operation takes a context and a [adminrpc.Caller], and returns an error with a code.
//
// # Invariants
//
//   - Any broker can run any operation. Its work on a topic is done at that topic's owner (atOwner), which is sent one
//     of the routes in routes.go and so runs the same operation on that topic alone.
//   - A change that fails half way can be repeated, and a refusal comes before anything is lost.
//   - Operations call each other and themselves, so the audit record of a whole call is left to its route.
package ops

import (
	"github.com/geminga-mq/geminga/broker/internal/adminrpc"
	"github.com/geminga-mq/geminga/broker/internal/deletion"
	"github.com/geminga-mq/geminga/broker/internal/directory"
	"github.com/geminga-mq/geminga/broker/internal/lookup"
	"github.com/geminga-mq/geminga/broker/internal/losses"
	"github.com/geminga-mq/geminga/broker/internal/registry"
	"github.com/geminga-mq/geminga/broker/internal/schema"
	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/geo"
	"github.com/geminga-mq/geminga/policy"
	"github.com/geminga-mq/geminga/storage"
)

// Options are the parts of a broker that operations work on.
type Options struct {
	Node      *cluster.Node
	Ownership *cluster.Ownership
	Catalog   *policy.Catalog
	Links     *geo.Links
	Storage   *storage.Service
	Topics    *registry.Registry
	Directory *directory.Directory
	Lookup    *lookup.Resolver
	Deletions *deletion.Recorder
	Losses    *losses.Service
	Schemas   *schema.Registry
}

// Operations are all that a broker has.
type Operations struct {
	Reader        *Reader
	Topics        *Topics
	Subscriptions *Subscriptions
	Namespaces    *Namespaces
	Deletes       *Deletes
	Nodes         *Nodes
}

// New returns the operations. Other regions are answered once [Deletes.ServePeers] is called.
func New(rpc *adminrpc.Client, o Options) Operations {
	at := &owners{ownership: o.Ownership, registry: o.Topics, rpc: rpc}
	reader := &Reader{owners: at, catalog: o.Catalog, directory: o.Directory, schemas: o.Schemas, losses: o.Losses}
	subscriptions := &Subscriptions{owners: at, reader: reader, registry: o.Topics, directory: o.Directory}
	deletes := &Deletes{
		owners: at, reader: reader, catalog: o.Catalog, ownership: o.Ownership, links: o.Links,
		registry: o.Topics, directory: o.Directory, lookup: o.Lookup, deletions: o.Deletions,
		probe: &catalogProbe{links: o.Links, catalog: o.Catalog, open: map[*probeRound]struct{}{}},
	}
	return Operations{
		Reader: reader, Subscriptions: subscriptions, Deletes: deletes,
		Topics: &Topics{
			owners: at, reader: reader, subscriptions: subscriptions, node: o.Node, catalog: o.Catalog, storage: o.Storage,
			registry: o.Topics, directory: o.Directory, lookup: o.Lookup, losses: o.Losses,
		},
		Namespaces: &Namespaces{deletes: deletes, catalog: o.Catalog, ownership: o.Ownership, rpc: rpc},
		Nodes:      &Nodes{node: o.Node, storage: o.Storage, rpc: rpc},
	}
}
