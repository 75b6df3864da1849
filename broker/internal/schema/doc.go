// Package schema keeps the schemas of a region's topics, and checks that a new version is compatible with earlier ones.
//
// Each node has a [Registry]. A topic's versions are the blobs of one storage.BlobSet, whose index any node changes by
// compare-and-set. So any node serves them, and all partitions share them. The syncer sends them to peer regions, and
// a topic's [Gate] keeps its entries from being stored there ahead of their schemas.
//
// These hold throughout:
//
//   - A version's id is derived from its content, and so means the same in every region.
//   - A version that is added while the topic is not replicated also has a number, counted from 0. Numbers never leave
//     the region.
//   - Versions from other regions merge in any order, and are never refused as incompatible, since messages have been
//     written with them. That case is recorded as a conflict.
package schema
