package badgerfile

import (
	"bytes"
	"fmt"
	"os"
	"syscall"
)

// mapping is where Badger has mapped a file. Whoever uses one keeps Badger from unmapping it
// meanwhile. Advice is only an optimisation, so its failures are ignored.
type mapping struct{ start, end uintptr }

// findMappings goes by file name, since Badger does not expose them.
func findMappings(paths ...string) (found []mapping) {
	maps, err := os.ReadFile("/proc/self/maps")
	if err != nil {
		return nil
	}
	for _, path := range paths {
		suffix := []byte(" " + path + "\n")
		for line := range bytes.Lines(maps) {
			if !bytes.HasSuffix(line, suffix) {
				continue
			}
			var m mapping
			if _, err := fmt.Sscanf(string(line), "%x-%x", &m.start, &m.end); err == nil {
				found = append(found, m)
			}
		}
	}
	return found
}

// forWriting keeps the kernel from mapping a log in large folios, each of which a sync writes
// whole: without it a 1 KB commit sends some 350 KB to the device.
func (m mapping) forWriting() { m.advise(syscall.MADV_RANDOM) }

// forReading gives a finished log its read-ahead back. For a sweep the kernel reads on in the background
// and in large folios, at a quarter of the processor time, but would do so for scattered reads as well.
func (m mapping) forReading(sweep bool) {
	if sweep {
		m.advise(syscall.MADV_SEQUENTIAL)
	} else {
		m.advise(syscall.MADV_NORMAL)
	}
}

// part returns the pages that hold a range of the file, which Badger maps from its start.
func (m mapping) part(from, end int64) mapping {
	page := int64(os.Getpagesize())
	return mapping{min(m.start+uintptr(from/page*page), m.end), min(m.start+uintptr(roundUp(end, page)), m.end)}
}

// release takes the pages out of the process's resident set. They stay in the page cache.
func (m mapping) release() { m.advise(syscall.MADV_DONTNEED) }

func (m mapping) advise(advice uintptr) {
	_, _, _ = syscall.Syscall(syscall.SYS_MADVISE, m.start, m.end-m.start, advice)
}

// syncMapped makes durable what was written to a file through db's mapping of it.
func syncMapped(_ *DB, file *os.File) error {
	return os.NewSyscallError("fdatasync", syscall.Fdatasync(int(file.Fd())))
}
