package binary

import (
	"testing"
)

// 0xe3069283 is the published check value of CRC32C. Java prints a hash with its low byte first.
func TestHashIsWrittenAsJavaWritesIt(t *testing.T) {
	if got := hashOf([]string{"123456789"}); got != "839206e3" {
		t.Errorf("got %s", got)
	}
}
