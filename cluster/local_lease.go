package cluster

// LocalLease returns this node's lease of a topic's bundle, if it has that, and whether the namespace has bundles yet.
// Unlike Locate, it never waits and changes nothing.
func (o *Ownership) LocalLease(namespace, topic string) (lease *BundleLease, hasBundle bool) {
	o.mu.Lock()
	defer o.mu.Unlock()
	c, found := o.find(namespace, func(b Bundle) bool { return b.Contains(topic) })
	if !found {
		return nil, false
	}
	return o.leases[c.bundle.key()], true
}
