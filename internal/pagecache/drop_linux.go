package pagecache

import (
	"os"

	"golang.org/x/sys/unix"
)

func drop(file *os.File) error {
	return os.NewSyscallError("fadvise", unix.Fadvise(int(file.Fd()), 0, 0, unix.FADV_DONTNEED))
}
