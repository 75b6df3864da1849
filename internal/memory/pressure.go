package memory

import "sync/atomic"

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
