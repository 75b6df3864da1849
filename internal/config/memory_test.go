package config

import (
	"strings"
	"testing"
)

func TestBudgetAndBuffersFollowEachOther(t *testing.T) {
	for text, want := range map[string][3]Size{
		"":                             {GiB, 32 * MiB, 64 * MiB},
		"memoryBudget: 8GiB":           {8 * GiB, 256 * MiB, 512 * MiB},
		"storage: {cacheSize: 960MiB}": {3 * GiB, 960 * MiB, 64 * MiB},
		"memoryBudget: 256MiB\nbroker: {maxMessageSize: 32MiB}": {256 * MiB, 8 * MiB, 32 * MiB},
	} {
		c, err := load(t, minimal+text, Sources{})
		if got := [3]Size{c.MemoryBudget, c.Storage.CacheSize, c.Broker.PublishBuffer}; err != nil || got != want {
			t.Errorf("%q: got %v, %v, want %v", text, got, err, want)
		}
	}
	for text, want := range map[string]string{
		"memoryBudget: 100MiB":                             "memoryBudget is 100MiB, but must be from 256MiB",
		"memoryBudget: 1GiB\nstorage: {cacheSize: 960MiB}": "memoryBudget is 1GiB, but must be at least 3GiB",
	} {
		if _, err := load(t, minimal+text, Sources{}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v", text, err)
		}
	}
}
