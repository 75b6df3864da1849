package config

import (
	"cmp"
	"fmt"

	"github.com/geminga-mq/geminga/internal/memory"
)

// resolveMemory sizes the budget and the two buffers that have settings, each from those that were given.
func (l *loader) resolveMemory() error {
	c := &l.config
	given := func(key string) bool { return l.setAt[key] != "" }
	budget := memory.Budget(c.MemoryBudget)
	if !given("storage.cacheSize") {
		c.Storage.CacheSize = Size(budget.Cache())
	}
	if !given("broker.publishBuffer") {
		c.Broker.PublishBuffer = max(Size(budget.Publishing()), c.Broker.MaxMessageSize)
	}
	if err := cmp.Or(
		checkRange(l, "memoryBudget", c.MemoryBudget, 256*MiB, 16*TiB),
		checkRange(l, "storage.cacheSize", c.Storage.CacheSize, MiB, TiB),
		checkRange(l, "broker.publishBuffer", c.Broker.PublishBuffer, c.Broker.MaxMessageSize, TiB),
	); err != nil {
		return err
	}
	needed := 3 * (c.Storage.CacheSize + c.Broker.PublishBuffer)
	if !given("memoryBudget") {
		c.MemoryBudget = max(c.MemoryBudget, needed)
	} else if c.MemoryBudget < needed {
		return l.errorAt("memoryBudget", fmt.Errorf("memoryBudget is %v, but must be at least %v: three times storage.cacheSize and broker.publishBuffer together", c.MemoryBudget, needed))
	}
	return nil
}
