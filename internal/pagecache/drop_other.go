//go:build !linux

package pagecache

import "os"

// Other systems have no such call.
func drop(*os.File) error { return nil }
