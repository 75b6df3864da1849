package replicator

// Remembered returns how many subscriptions are replicated, or have ended so lately that the end is still kept.
func (a *Subscriptions) Remembered() int {
	a.mu.Lock()
	defer a.mu.Unlock()
	return len(a.followers)
}
