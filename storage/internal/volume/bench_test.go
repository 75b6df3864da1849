package volume

import (
	"fmt"
	"io"
	"testing"
)

func benchStore(b *testing.B) *Store {
	s, err := Open(Options{Dir: b.TempDir()})
	if err != nil {
		b.Fatal(err)
	}
	b.Cleanup(func() { _ = s.Close() })
	return s
}

// pump appends count entries, each as a batch, with at most window of them in flight.
func pump(b *testing.B, s *Store, count, size, ledgers, window int) {
	entries := [][]byte{make([]byte, size)}
	_, _ = io.ReadFull(incompressible(int64(size)), entries[0])
	slots := make(chan struct{}, window)
	done := func(err error) {
		if err != nil {
			b.Error(err)
		}
		<-slots
	}
	for i := range count {
		slots <- struct{}{}
		s.Append(Batch{Ledger: int64(i % ledgers), First: int64(i / ledgers), Entries: entries}, done)
	}
	for range window {
		slots <- struct{}{}
	}
}

func BenchmarkAppend(b *testing.B) {
	for _, c := range []struct{ size, ledgers, window int }{
		{100, 1, 1},
		{1 << 10, 1, 1},
		{100, 1, 10_000},
		{1 << 10, 1, 8000},
		{1 << 10, 1000, 8000},
		{1 << 10, 1000, 16},
		{128 << 10, 1, 64},
	} {
		b.Run(fmt.Sprintf("size=%d/ledgers=%d/window=%d", c.size, c.ledgers, c.window), func(b *testing.B) {
			s := benchStore(b)
			b.SetBytes(int64(c.size))
			b.ReportAllocs()
			b.ResetTimer()
			pump(b, s, b.N, c.size, c.ledgers, c.window)
		})
	}
}

func BenchmarkRead(b *testing.B) {
	for _, size := range []int{1 << 10, 128 << 10} {
		b.Run(fmt.Sprintf("size=%d", size), func(b *testing.B) {
			s := benchStore(b)
			count, perRead := 64<<20/size, 1<<20/size
			pump(b, s, count, size, 1, 4*perRead)
			b.SetBytes(1 << 20)
			b.ReportAllocs()
			for first := 0; b.Loop(); first = (first + perRead) % count {
				if entries, err := s.Read(0, int64(first), int64(count), 1<<20); len(entries) != perRead {
					b.Fatalf("read %d entries: %v", len(entries), err)
				}
			}
		})
	}
}
