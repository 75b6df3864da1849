// Package badgerfile holds all that depends on Badger's private file formats and habits.
//
// A bookie must sync once for each commit, survive a full disk, and tell a damaged entry from an absent one.
// Badger's API offers none of these, so this package works on its files:
//
//   - [DB] opens an instance with fixed options, and advises the kernel on the files that Badger has mapped.
//   - [ValueLog] and [WAL] predict where Badger will write, allocate those blocks first, and sync the value log.
//   - [Recovery] rebuilds the write-ahead log from the value logs after a crash, and keeps Badger from truncating them.
//   - [EachRecord] reads the values that Badger no longer returns because their checksums fail.
//
// This holds only for an instance that is used narrowly. It is written once, by one goroutine, and then only read.
// Nothing is deleted or overwritten, and no key is set twice in a commit. Keys, values and commits keep to the sizes
// below, and the index to [MaxIndexBytes]. A commit's number is [CommitBase] plus the [LoggedSize] of all values before it.
//
// A new version of Badger may be a change of format. TestBadgerVersionIsTheOneThatWasChecked fails until
// somebody has gone through its list.
package badgerfile

const (
	// KeySize is the size of every key.
	KeySize = 34
	// MinValueSize is the size from which Badger is told to put a value in the value log, where every one must be.
	MinValueSize = 39
	// MaxValueSize keeps a commit inside the value log's mapping, which Badger would grow without locking out
	// readers. It is 60 MiB, and room for a header and a length.
	MaxValueSize = 60<<20 + MinValueSize + 4
	// MaxCommitBytes is about the most that the values of one commit add up to, unless there is only one.
	MaxCommitBytes = 4 << 20
)
