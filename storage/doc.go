// Package storage keeps topics' logs: chains of ledgers on the region's bookies, with the cursors that read them.
//
// # Main types
//
//   - [Service] is one node's access to the region's logs and ledgers, and runs its bookie if it has one.
//   - [Log] is what Pulsar calls a managed ledger. Its one owner appends through an [Appender], and trims it.
//   - [Entry] is a message or a batch as its producer sent it, behind a small header.
//   - [Cursor] holds a subscription's acks. That of a replicated subscription is saved with a [ReplicatedState].
//   - [Compaction] writes a log's compacted ledger, and [CompactedView] reads it.
//   - [BlobSet] holds small immutable blobs that have no owner, such as schemas.
//
// # The parts of a log
//
//   - [Sequences] numbers the entries, and [Origins] keeps the origins under which it does.
//   - [Producers] deduplicates by sequence ids, and [Duplicates] finds what a producer has sent to two regions.
//   - [Replication] knows what the peers hold, and [UnreplicatedCounter] counts what none of them does.
//   - [Trimmer] keeps the holds on entries, and deletes what [TrimRules] allow.
//   - [Compactor] keeps the compacted ledger, and [Losses] deals with entries that have no sound copy.
//   - [Properties] and [SubscriptionTombstones] are stored with the log for others.
//
// They share the log's mutex, so that an append changes all of them at once. Under it, any part may use what logEnv
// holds: the chain of segments and the summary. A part's other fields are its own. Another part that needs something
// of them calls a method, which says if the mutex is to be held. Only the [Log], which opens, tidies and closes the
// parts, looks into them.
//
// # Invariants
//
//   - An append succeeds only once it and all before it are synced on an ack quorum. Only such entries can be read.
//   - Each origin's entries lie in the order of their sequence numbers, each once. A number whose message this region
//     does not get is taken up by a [Placeholder] or a [Gap].
//   - Every write of a log's metadata is guarded by the bundle's ownership, so a deposed owner changes nothing.
//   - A ledger's record is written and deleted in one transaction with what refers to it, so a crash leaves no orphan.
//   - Marks, producers' sequence ids, delivery times and the like are derived from the entries. They are saved in
//     a snapshot and replayed from there (summary.go), and no entry is trimmed before the snapshot covers it.
//   - An entry is trimmed only when no hold or peer has a claim on it. Cursors and compaction are holds.
//
// A log looks into a payload only for its publish time and its checksum, and otherwise through a [ProducerFormat].
// The order of its locks is given at [Log].
//
// # Layers
//
// Package appendq decides when entries are written and ledgers are changed, and package ledger replicates entries to
// bookies. Package bookie fences writers, volume keeps a bookie's entries on disk, and badgerfile holds what depends
// on Badger's file formats.
package storage
