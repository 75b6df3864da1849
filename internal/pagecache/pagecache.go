// Package pagecache drops files from the kernel's cache, above all so that what is read from one is what the disk holds.
//
// When a write-back fails, Linux keeps the pages' new contents and calls them clean. A process that starts afterwards
// syncs the file without an error, and reads data that the next boot will not find.
package pagecache

import (
	"errors"
	"math"
	"os"
)

// Evict syncs a file and drops it from the cache, but for pages that some process has mapped.
func Evict(path string) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(file.Sync(), Drop(file, 0, math.MaxInt64), file.Close())
}
