// Package geo links regions to each other, and keeps the catalog in step over the links.
//
// A region's NATS is the servers that its brokers embed, routed to each other, or else an external one. Each broker
// dials one server of every other region as a client. A connection carries datagrams one way, and only pongs and
// acks the other; an answer takes the other region's link.
//
// [Links] is one node's links to all regions. Each link keeps one session, which is a NATS connection, and makes
// another when that fails. Datagrams wait in the link's queue, where each [Flow] gets a fair turn. The link's sender puts
// them in acknowledged packets, within a window that keeps every buffer on the way nearly empty. The receiver takes what
// other regions send, and passes each datagram to the handler of its service. [Call] and [HandleRPC] build remote calls
// on datagrams.
//
// Links of version 1, links within a region and votes have no packets and no window. Their datagrams go in chunks.
//
// # Invariants
//
//   - Datagrams may be lost, but no process gets one twice or cut short. Those of one flow for one node arrive in
//     order, except for [LeaseService].
//   - Sending never blocks, and every queue has a bound.
//   - With TLS, a region can send only under its own name, and only if it is in the catalog (security.go).
package geo
