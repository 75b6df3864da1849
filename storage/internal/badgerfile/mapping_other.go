//go:build !linux

package badgerfile

import "os"

// The advice answers habits of Linux's page cache. Elsewhere there is none to give.
type mapping struct{}

func findMappings(...string) []mapping { return nil }

func (mapping) forWriting()     {}
func (mapping) forReading(bool) {}
func (mapping) release()        {}

func (m mapping) part(_, _ int64) mapping { return m }

// syncMapped takes two steps: only Linux promises that a file's sync covers its mappings, and on
// macOS only a file's sync empties the drive's cache.
func syncMapped(db *DB, file *os.File) error {
	if err := db.Sync(); err != nil {
		return err
	}
	return file.Sync()
}
