// Package policy holds the catalog: the regions, tenants, namespaces, partition counts, permissions and failover
// states that all regions share. It also declares every policy.
//
// # Main types
//
//   - [Catalog] is one node's access to its region's copy. Reads come from memory, and writes go to the metadata store.
//     Its fields, such as [Regions], [Namespaces] and [Permissions], each keep one subject in the same replicated
//     records. A caller needs only the parts that it uses. [Change] tells a watcher which namespaces have changed.
//   - [Region], [Tenant] and [Namespace] are what an admin creates. [Seed] enters them from a node's configuration.
//   - [Spec] declares a policy, and specs.go has them all. Routes, commands and the manual's table are made from it.
//   - [Policies] are the rules set at one level, and [Values] is their stored form, which is Pulsar's JSON.
//     A topic's own policies use these types too, but are stored in its namespace's __change_events topic.
//   - [Generation] and [Deletion] tell a topic from a deleted one of the same name.
//   - [Failover] and [Term] say which region serves a namespace's clients.
//   - [Conflict] reports a change that was accepted, but lost to a concurrent one or cannot be carried out.
//
// # Invariants
//
//   - There is no quorum across regions. Each has the whole catalog, and takes changes while it is cut off.
//   - Copies converge in whatever order changes arrive. A field merges to the later value on a hybrid logical clock,
//     and a count, such as partitions or a term, merges to the larger.
//   - Within a region, a write commits only if nothing that it checked has changed since.
//   - A delete starts a new generation. What is created again inherits nothing from an earlier generation of itself or
//     of its parent.
//   - Record fields that this binary does not know are kept, so regions may run different releases.
package policy
