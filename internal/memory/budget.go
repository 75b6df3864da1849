// Package memory divides a node's memory budget among its buffers, and among what tenants hold.
//
// A [Budget] gives each buffer a fixed part. Memory that stays in use, such as topics and acks, is counted in a
// [Share], where each tenant has an [Account]. The tenant that holds most is refused first, and the buffers shrink as
// the shares fill. Nothing here allocates or blocks: callers ask before they grow.
package memory

import (
	"cmp"
	"sync/atomic"
)

// Default is the budget of a node that is told none.
const Default = 1 << 30

// Budget is the most memory that a node means to use, in bytes. Zero stands for Default.
type Budget int64

func (b Budget) part(divisor int64) int64 { return cmp.Or(int64(b), Default) / divisor }

// Cache holds the newest entries of all logs.
func (b Budget) Cache() int64 { return b.part(32) }

// Arriving holds large frames while they come in from clients.
func (b Budget) Arriving() int64 { return b.part(16) }

// Publishing holds the messages that have come in and are not yet durable.
func (b Budget) Publishing() int64 { return b.part(16) }

// Reading holds entries on their way from the bookies.
func (b Budget) Reading() int64 { return b.part(16) }

// Delivering holds what clients' sockets have yet to take.
func (b Budget) Delivering() int64 { return b.part(8) }

// Decompressing holds the entries that are decompressed for compaction, WebSockets and peeks.
func (b Budget) Decompressing() int64 { return b.part(16) }

// RPC holds what other nodes have sent, entries for this bookie above all, until it is answered.
func (b Budget) RPC() int64 { return b.part(16) }

// Replicating holds the entries of other regions that are not yet durable here, and again those that have half arrived.
func (b Budget) Replicating() int64 { return b.part(16) }

// Links holds what has come from other regions and is yet to be looked at.
func (b Budget) Links() int64 { return b.part(8) }

// BookieQueue is what may wait for one bookie, given the size of the publish buffer, or zero for its default. It has
// room for all that Publishing, RPC and Replicating hold, so only a bookie that lags behind its quorum fills it.
func (b Budget) BookieQueue(publishing int64) int64 {
	return max(publishing, b.Publishing()) + b.RPC() + b.Replicating()
}

// Shares are the parts of a budget that are charged to tenants. One that is nil bounds nothing.
type Shares struct {
	// Topics is for the loaded topics themselves, their subscriptions, and their producers and consumers.
	Topics *Share
	// LogState is for what grows with a topic's entries: its ledgers, delayed messages and deduplicated producers.
	LogState *Share
	// Acks is for subscriptions' acks beyond their first unacked message.
	Acks *Share
	// Tracking is for remembering which consumer holds, or waits for, which entry.
	Tracking *Share
	// WebSockets is for the messages on their way through sockets.
	WebSockets *Share
	// Metadata is for what nodes know of namespaces, topics, policies and schemas, wherever those are served.
	Metadata *Share
}

// Shares returns new ones, of which nothing is used.
func (b Budget) Shares() Shares {
	return Shares{
		Topics: NewShare("topics", b.part(4)), LogState: NewShare("log state", b.part(8)), Acks: NewShare("acks", b.part(32)),
		Tracking: NewShare("unacked messages", b.part(16)), WebSockets: NewShare("WebSockets", b.part(16)),
		Metadata: NewShare("metadata", b.part(16)),
	}
}

// SetShort says whether the node as a whole is short of memory. While it is, whoever holds the average of a share or more is full.
func (s Shares) SetShort(short bool) {
	for _, share := range s.All() {
		share.short.Store(short)
	}
}

func (s Shares) All() []*Share {
	return []*Share{s.Topics, s.LogState, s.Acks, s.Tracking, s.WebSockets, s.Metadata}
}

// SoftLimit is where the garbage collector is to keep the runtime's memory. The collector passes
// its limit a little under load, and the program's own variables do not count towards it.
func (b Budget) SoftLimit() int64 { return b.part(8) * 7 }

// The buffers give way to what tenants hold, which cannot be taken back: each has the same fraction of its full size,
// so that together with the shares in use they fit in three quarters of the budget. Like Go's own memory
// limit, this is the state of the process.

const (
	wholeSize = 1 << 10
	// smallestSize keeps messages moving on a node that has loaded more than it has room for.
	smallestSize = wholeSize / 8
)

var (
	// shrinkage is what the buffers have given up of wholeSize.
	shrinkage atomic.Int64
	short     atomic.Bool
)

// Balance sizes the buffers for what tenants hold now. It is told how much memory is in use, garbage aside. If that
// is too much in spite of the estimates, the node is short: the buffers are at their smallest, and the tenants that hold most are full.
func (b Budget) Balance(shares Shares, inUse int64) {
	// What is in use takes about a third more than its own size, in partly filled pages and the runtime's records.
	isShort := inUse > b.part(16)*11
	short.Store(isShort)
	shares.SetShort(isShort)
	var held int64
	for _, share := range shares.All() {
		held += share.Used()
	}
	size := min(max((b.usable()-b.Links()-held)*wholeSize/b.buffers(), smallestSize), wholeSize)
	if isShort {
		size = smallestSize
	}
	shrinkage.Store(wholeSize - size)
}

// usable leaves a quarter for garbage, and for Badger, etcd and the runtime.
func (b Budget) usable() int64 { return b.part(4) * 3 }

// buffers adds up the full sizes of those that can shrink.
func (b Budget) buffers() int64 {
	return b.Cache() + b.Arriving() + b.Publishing() + b.Reading() + b.Delivering() + b.Decompressing() + b.RPC() + 2*b.Replicating()
}

// Short reports whether the node as a whole is short of memory.
func Short() bool { return short.Load() }

// Scaled returns how much a buffer of some full size may hold now. One that is empty must still take any one item.
func Scaled[N int | int64](size N) N { return size - N(int64(size)*shrinkage.Load()/wholeSize) }

// Weight is Scaled for a buffer whose size is fixed, such as a semaphore: it returns what an item counts for now.
func Weight(size int64) int64 { return size * wholeSize / (wholeSize - shrinkage.Load()) }
