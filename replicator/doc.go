// Package replicator copies topics' entries between regions, each once and in causal order, and keeps replicated
// subscriptions in step.
//
// Every entry that a producer writes takes the next sequence number of its origin, which is one incarnation of a topic
// in one region. A log's mark for an origin is the highest of those numbers that it holds. A sender sends an
// appendRequest with entries of one origin, and the receiver answers with an appendResponse that has its marks. A
// request with no entries is a probe.
//
// # Invariants
//
//   - A log takes a copy only if its sequence number is the next that the log lacks. So a resend is harmless, the link
//     may lose anything, either end may crash at any moment, and any region may relay what it holds.
//   - An entry is stored after every entry that its writer held (holdback.go).
//   - Only the region that lacks entries decides to skip them, and records that as a gap (gaps.go).
//   - No sequence number is given out twice, even after a restore from a backup (origin.go).
//   - A region that a message is not meant for gets a placeholder, with the sequence number and no content.
//   - A peer is sent neither entries nor marks until it has confirmed every replicated subscription (pausedPeers).
//
// # Types
//
// [Service] is a node's end of replication, and routes each frame to its topic. [Topic] replicates one log, and
// [Subscriptions] the acks of its replicated subscriptions.
//
// The decisions about entries are in protocol, with a peerStream for each region and in that an originStream for each
// origin. Those about acks are in package progress. None of these does I/O or reads a clock, so the simulation runs
// them as they are.
package replicator
