package replicator

// Count returns how many subscriptions are replicated, or still have a tombstone.
func (subs *Subscriptions) Count() int {
	subs.mu.Lock()
	defer subs.mu.Unlock()
	return len(subs.byName)
}
