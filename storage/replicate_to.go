package storage

import (
	"cmp"
	"maps"
	"slices"

	"github.com/RoaringBitmap/roaring/v2/roaring64"

	"github.com/geminga-mq/geminga/internal/stored"
	"github.com/geminga-mq/geminga/storage/internal/acks"
)

const (
	// Producers choose the names on a message's replication list. One beyond these bounds counts as not listed.
	maxListedRegions, maxListedName = 256, 256
	// blockSpan is how many consecutive indexes share one messageStats.
	blockSpan = 256
)

// replicateToIndex is the part of a summary that says which messages are not for every region. With it, the log can
// tell what a peer will never get without reading an entry.
type replicateToIndex struct {
	// restricted has the indexes of the messages that are local or have a replication list.
	restricted roaring64.Bitmap
	// listed has those of them that each region is to have.
	listed map[string]*roaring64.Bitmap
	// knownFrom is the index from which these are complete. A snapshot of version 1 lacks them.
	knownFrom int64

	// blockStats counts the restricted messages of each block from blockStatsFrom on, so that they need not be read.
	// It is not saved.
	blockStats     map[int64]messageStats
	blockStatsFrom int64
}

// messageStats counts some entries, their messages and their bytes.
type messageStats struct {
	MessageCount
	entries int
	// oldest is the earliest of their times, or zero if there is none.
	oldest int64
}

func statsOf(e *Entry) messageStats {
	return messageStats{MessageCount{int64(e.Count), int64(len(e.Data))}, 1, e.Time}
}

func (m messageStats) plus(more messageStats) messageStats {
	return messageStats{
		m.MessageCount.plus(more.MessageCount), m.entries + more.entries,
		min(cmp.Or(m.oldest, more.oldest), cmp.Or(more.oldest, m.oldest)),
	}
}

func (x *replicateToIndex) add(e *Entry) {
	if !e.HasMessages() || !e.Local && e.ReplicateTo == nil {
		return
	}
	x.restricted.Add(uint64(e.Index))
	if !e.Local {
		x.list(e.Origin.Region, e.Index)
		for _, region := range e.ReplicateTo {
			x.list(region, e.Index)
		}
	}
	if block := e.Index / blockSpan; block*blockSpan >= x.blockStatsFrom {
		setKey(&x.blockStats, block, x.blockStats[block].plus(statsOf(e)))
	}
}

func (x *replicateToIndex) list(region string, index int64) {
	if x.listed[region] == nil {
		if len(x.listed) == maxListedRegions || len(region) > maxListedName {
			return
		}
		setKey(&x.listed, region, roaring64.New())
	}
	x.listed[region].Add(uint64(index))
}

// withheld returns the messages that a region is not to have.
func (x *replicateToIndex) withheld(region string) *roaring64.Bitmap {
	return roaring64.AndNot(&x.restricted, cmp.Or(x.listed[region], roaring64.New()))
}

func (x *replicateToIndex) forget(first int64) {
	x.restricted.RemoveRange(0, uint64(first))
	maps.DeleteFunc(x.listed, func(_ string, indexes *roaring64.Bitmap) bool {
		indexes.RemoveRange(0, uint64(first))
		return indexes.IsEmpty()
	})
	maps.DeleteFunc(x.blockStats, func(block int64, _ messageStats) bool { return block < first/blockSpan })
}

func (x *replicateToIndex) bytes() int64 {
	if x.restricted.IsEmpty() {
		return 0
	}
	const perBlock = 64
	size := x.restricted.GetSizeInBytes()
	for _, indexes := range x.listed {
		size += indexes.GetSizeInBytes()
	}
	return int64(size) + perBlock*int64(len(x.blockStats))
}

// encode returns a snapshot's section: known from | unless there are none, bitmap of the restricted | to the end, region | bitmap.
func (x *replicateToIndex) encode() []byte {
	dst := stored.AppendInt(nil, x.knownFrom)
	if x.restricted.IsEmpty() {
		return dst
	}
	dst = acks.AppendBitmap(dst, &x.restricted)
	for _, region := range slices.Sorted(maps.Keys(x.listed)) {
		dst = acks.AppendBitmap(stored.AppendBytes(dst, region), x.listed[region])
	}
	return dst
}

func (x *replicateToIndex) decode(section []byte) (err error) {
	if len(section) == 0 {
		return nil
	}
	fields := stored.Read(section)
	x.knownFrom = fields.Int()
	if len(fields.Rest()) > 0 {
		restricted, err := acks.ReadBitmap(&fields)
		if err != nil {
			return err
		}
		x.restricted, x.listed = *restricted, map[string]*roaring64.Bitmap{}
	}
	for err == nil && len(fields.Rest()) > 0 {
		region := fields.Text()
		x.listed[region], err = acks.ReadBitmap(&fields)
	}
	return cmp.Or(err, fields.Err())
}
