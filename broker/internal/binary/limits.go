package binary

import (
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/geminga-mq/geminga/broker/internal/topic"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/wire/pb"
)

// The limits on what a client can have the node keep for it. docs/limits.md lists them all.

const (
	// maxLabel bounds a consumer's name and a client's version, which stats show.
	maxLabel = 1024
	// A request is kept until it is answered, so it counts once more for each requestUnit of its size.
	requestUnit = 8 << 10
	// maxReplicateTo bounds a message's replication list, which is stored apart from it.
	maxReplicateTo = 256
)

func checkLabel(what, text string) error {
	if len(text) > maxLabel {
		return errcode.NotAllowed.Errorf("the %s is %d bytes long, and the limit is %d", what, len(text), maxLabel)
	}
	return nil
}

// checkProperties counts a repeated key each time, since the request that is kept has them all.
func checkProperties(owner string, properties []*pb.Property) error {
	return topic.CheckProperties(errcode.NotAllowed, owner, func(yield func(key, value string) bool) {
		for _, property := range properties {
			if !yield(property.GetKey(), property.GetValue()) {
				return
			}
		}
	})
}

// clientSlots counts a node's producers, consumers and topic watchers.
type clientSlots struct {
	limit int64
	used  atomic.Int64
}

// idTable holds one connection's producers, consumers or topic watchers by the ids that its client chose. Each id
// takes one of the node's slots.
type idTable[T any] struct {
	slots   *clientSlots
	limit   int
	errFull error

	// mu also guards the state of the table's owner. By the lock order in package topic, neither that package nor
	// dispatch may be called with it held.
	mu      sync.Mutex
	entries map[uint64]*T
}

func newIDTable[T any](slots *clientSlots, limit int, errFull error) idTable[T] {
	return idTable[T]{entries: map[uint64]*T{}, slots: slots, limit: limit, errFull: errFull}
}

func (t *idTable[T]) get(id uint64) *T {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.entries[id]
}

// where returns the entries that pass a test, which runs with t.mu held.
func (t *idTable[T]) where(test func(*T) bool) []*T {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.DeleteFunc(slices.Collect(maps.Values(t.entries)), func(entry *T) bool { return !test(entry) })
}

func (t *idTable[T]) isEmpty() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return len(t.entries) == 0
}

// put adds an entry, or replaces one. The error for a full node is retryable, since clients that reconnect after a
// bundle has moved would otherwise give up for good. t.mu is held.
func (t *idTable[T]) put(id uint64, entry *T) error {
	switch {
	case t.entries[id] != nil:
	case len(t.entries) >= t.limit:
		return t.errFull
	case t.slots.used.Add(1) > t.slots.limit:
		t.slots.used.Add(-1)
		return fmt.Errorf("the node has reached its limit of %d producers and consumers (broker.maxProducersAndConsumers)", t.slots.limit)
	}
	t.entries[id] = entry
	return nil
}

// add is put for a caller that does not hold t.mu, and remove is free.
func (t *idTable[T]) add(id uint64, entry *T) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.put(id, entry)
}

func (t *idTable[T]) remove(id uint64, entry *T) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.free(id, entry)
}

// free reports false if the id no longer belongs to that entry. t.mu is held.
func (t *idTable[T]) free(id uint64, entry *T) bool {
	if t.entries[id] != entry {
		return false
	}
	delete(t.entries, id)
	t.slots.used.Add(-1)
	return true
}

// freeAll ends the table, and returns what it held.
func (t *idTable[T]) freeAll() map[uint64]*T {
	t.mu.Lock()
	defer t.mu.Unlock()
	all := t.entries
	t.entries = nil
	t.slots.used.Add(-int64(len(all)))
	return all
}
