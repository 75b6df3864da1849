package acks

import (
	"encoding/binary"
	"errors"
	"math"
	"math/bits"

	"github.com/geminga-mq/geminga/internal/stored"
)

// The library believes what a bitmap's bytes claim: it allocates by their counts, and panics later on
// disorder. Its own validation comes after the allocation and is quadratic in the runs. So the portable
// format is walked here first. It is little-endian:
//
//	bitmap:     u64 number of parts | for each: u32 high bits, part
//	part:       u32 cookie | u32 number of containers, or with runs a bit for each | for each: u16 key, u16 count less 1
//	            | u32 offsets | containers
//	container:  u16 values, or 8 KiB of bits, or u16 number of runs | for each: u16 start, u16 length less 1
const (
	plainCookie = 12346
	runCookie   = 12347 // in the low half; the high half is the number of containers less 1
	// A part with runs has offsets only from this many containers on.
	offsetsFrom = 4
	maxValues   = 4096 // a container with more is of bits
)

var errBitmap = errors.New("its bitmap is malformed")

// validateBitmap returns a bitmap's encoding without any empty part, or an error if it is not a set of indexes.
func validateBitmap(encoded []byte) ([]byte, error) {
	f := stored.Read(encoded)
	sound, kept, before := make([]byte, 8, max(8, len(encoded))), uint64(0), int64(-1)
	for parts := littleEndian(&f, 8); parts != 0; parts-- {
		part := f.Rest()
		high := littleEndian(&f, 4)
		containers, ok := walkPart(&f)
		if !ok || f.Err() != nil || high <= before || high > math.MaxInt32 {
			return nil, errBitmap
		}
		before = high
		if containers > 0 {
			sound, kept = append(sound, part[:len(part)-len(f.Rest())]...), kept+1
		}
	}
	binary.LittleEndian.PutUint64(sound, kept)
	return sound, f.Err()
}

func walkPart(f *stored.Fields) (containers int, ok bool) {
	var isRun []byte
	switch cookie := littleEndian(f, 4); {
	case cookie == plainCookie:
		containers = int(min(littleEndian(f, 4), math.MaxUint16+2)) // so many cannot be in order
	case cookie&math.MaxUint16 == runCookie:
		containers = int(cookie>>16) + 1
		isRun = f.Take((containers + 7) / 8)
	default:
		return 0, false
	}
	headers := stored.Read(f.Take(4 * containers))
	if isRun == nil || containers >= offsetsFrom {
		f.Take(4 * containers)
	}
	before := int64(-1)
	for i := 0; i < containers && f.Err() == nil; i++ {
		key, count := littleEndian(&headers, 2), littleEndian(&headers, 2)+1
		if key <= before || !walkContainer(f, count, isRun != nil && isRun[i/8]&(1<<(i%8)) != 0) {
			return 0, false
		}
		before = key
	}
	return containers, true
}

func walkContainer(f *stored.Fields, count int64, ofRuns bool) bool {
	if !ofRuns && count > maxValues {
		for _, b := range f.Take(2 * maxValues) {
			count -= int64(bits.OnesCount8(b))
		}
		return count == 0
	}
	if ofRuns {
		count = littleEndian(f, 2)
	}
	last := int64(-1)
	for range count {
		start := littleEndian(f, 2)
		if start <= last {
			return false
		}
		last = start
		if ofRuns {
			last += littleEndian(f, 2)
		}
	}
	return 0 <= last && last <= math.MaxUint16
}

func littleEndian(f *stored.Fields, size int) (n int64) {
	for i, b := range f.Take(size) {
		n |= int64(b) << (8 * i)
	}
	return n
}
