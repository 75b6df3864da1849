package pagecache

import (
	"os"

	"golang.org/x/sys/unix"
)

// Drop takes a range of a file out of the cache, but for pages that are dirty or mapped.
func Drop(file *os.File, from, end int64) error {
	return os.NewSyscallError("fadvise", unix.Fadvise(int(file.Fd()), from, end-from, unix.FADV_DONTNEED))
}
