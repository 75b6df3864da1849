// Package fuzztest holds the properties that every parser's fuzz target checks.
package fuzztest

import (
	"reflect"
	"runtime/metrics"
	"testing"
)

// A parser may allocate slack, and perByte for each byte of its input. That is ample for a list whose
// items take a byte each, and far below what believing a claimed length costs.
const (
	slack   = 8 << 20
	perByte = 2 << 10
)

// CheckAllocations fails if parse allocates out of proportion to an input of that size.
func CheckAllocations(t *testing.T, size int, parse func()) {
	t.Helper()
	// The count is the whole process's, so only an excess that repeats is the parser's.
	if limit := uint64(slack + perByte*size); allocated(parse) > limit {
		if used := allocated(parse); used > limit {
			t.Fatalf("an input of %d bytes took %d bytes of memory", size, used)
		}
	}
}

func allocated(run func()) uint64 {
	sample := []metrics.Sample{{Name: "/gc/heap/allocs:bytes"}}
	metrics.Read(sample)
	before := sample[0].Value.Uint64()
	run()
	metrics.Read(sample)
	return sample[0].Value.Uint64() - before
}

// Decode returns what a decoder makes of the input, and whether it accepted that. It also runs CheckAllocations.
func Decode[I string | []byte, T any](t *testing.T, input I, decode func(I) (T, error)) (value T, ok bool) {
	t.Helper()
	CheckAllocations(t, len(input), func() {
		var err error
		value, err = decode(input)
		ok = err == nil
	})
	return value, ok
}

// RoundTrip is Decode, and fails unless what was accepted reads the same once it has been written again.
func RoundTrip[I string | []byte, T any](t *testing.T, input I, decode func(I) (T, error), encode func(T) I) (value T, ok bool) {
	t.Helper()
	value, ok = Decode(t, input, decode)
	if !ok {
		return value, false
	}
	if again, err := decode(encode(value)); err != nil || !reflect.DeepEqual(again, value) {
		t.Fatalf("read %+v\nwhich, written, reads as %+v (error: %v)", value, again, err)
	}
	return value, true
}
