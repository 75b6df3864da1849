package cluster

// StartRevision returns the revision that the metadata store had when this node started. A record with a higher one was
// written while the node was running, so it does not come from a restored backup.
func (n *Node) StartRevision() int64 { return n.self.Incarnation }
