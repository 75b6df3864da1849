package replicator

// Count returns how many subscriptions are replicated, or have ended so lately that the end is still kept.
func (a *Subscriptions) Count() int {
	a.mu.Lock()
	defer a.mu.Unlock()
	return len(a.byName)
}
