//go:build !linux

package pagecache

import "os"

// Drop does nothing, since other systems have no such call.
func Drop(_ *os.File, _, _ int64) error { return nil }
