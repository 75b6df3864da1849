package batch

import (
	"context"
	"sync/atomic"

	"golang.org/x/sync/semaphore"

	"github.com/geminga-mq/geminga/internal/memory"
)

type memoryLimit struct {
	*semaphore.Weighted
	size int64
}

var budget atomic.Pointer[memoryLimit]

func init() { SetBudget(memory.Budget(memory.Default).Decompressing()) }

// SetBudget sets how many bytes the process's open entries may take. Those that are open already do not count.
func SetBudget(size int64) { budget.Store(&memoryLimit{semaphore.NewWeighted(size), size}) }

// reserve waits for room. An entry that needs more than there is waits until it is the only one.
func reserve(ctx context.Context, bytes int64) (release func(), err error) {
	r := budget.Load()
	bytes = min(memory.Weight(bytes), r.size)
	if err := r.Acquire(ctx, bytes); err != nil {
		return nil, err
	}
	return func() { r.Release(bytes) }, nil
}
