// Package cluster makes a region out of nodes: it holds their shared metadata, knows which of them are alive, carries
// calls between them, and decides which one owns each bundle of topics.
//
// [Node] is this process's membership of its region. [Store] is the region's metadata, in etcd. [Ownership] assigns
// each [Bundle] to a broker, which holds a [BundleLease] for as long as it owns the bundle.
//
// # Invariants
//
//   - Gossip is only a hint. It decides when to take a bundle over, and never what is safe.
//   - A bundle's owner is one record, changed by compare-and-set. Every metadata write for the bundle's topics carries
//     the lease's [Guard], so a former owner can change nothing.
//   - A broker that cannot reach the store gives up its bundles, so that its clients look for the new owner.
//   - A node stops if the store has gone back in time, and notices if its own folder has (heartbeat.go).
//   - The region's version never falls, and rises only when every registered node has the new one (region.go).
package cluster
