package storage

import "slices"

const (
	// A block of a timeIndex is closed at timeBlockBytes. Once there are timeBlocks, pairs are joined and the size doubles.
	timeBlockBytes = 1 << 20
	timeBlocks     = 16
)

// timeIndex divides a ledger's entries into blocks, and has the highest publish time of each. Producers'
// clocks and buffers put those times out of order, so a search cannot bisect, but it can pass over blocks.
type timeIndex struct {
	// Blocks has, for each, how many entries the ledger has up to its end, and the time in Unix milliseconds.
	Blocks [][2]int64 `json:"published,omitempty"`

	// filled is the size of the last block, and doublings how often the blocks have been joined.
	filled    int64
	doublings int
}

// covered returns how many of the ledger's entries are in the index.
func (x *timeIndex) covered() int64 {
	if len(x.Blocks) == 0 {
		return 0
	}
	return x.Blocks[len(x.Blocks)-1][0]
}

// add takes in the next entry.
func (x *timeIndex) add(published int64, size int) {
	if len(x.Blocks) == 0 || x.filled >= timeBlockBytes<<x.doublings {
		if len(x.Blocks) == timeBlocks {
			for i := range timeBlocks / 2 {
				x.Blocks[i] = [2]int64{x.Blocks[2*i+1][0], max(x.Blocks[2*i][1], x.Blocks[2*i+1][1])}
			}
			x.Blocks, x.doublings = x.Blocks[:timeBlocks/2], x.doublings+1
		}
		x.Blocks, x.filled = append(x.Blocks, [2]int64{x.covered(), published}), 0
	}
	last := &x.Blocks[len(x.Blocks)-1]
	last[0], last[1], x.filled = last[0]+1, max(last[1], published), x.filled+int64(size)
}

// next returns the first entry from one on that is not known to be older than a time.
func (x *timeIndex) next(from, millis int64) int64 {
	i := slices.IndexFunc(x.Blocks, func(b [2]int64) bool { return b[0] > from && b[1] >= millis })
	switch {
	case i < 0:
		return max(from, x.covered())
	case i == 0:
		return from
	}
	return max(from, x.Blocks[i-1][0])
}
