package cluster

import "context"

// Brokers returns the name of every registered broker, dead or alive. Unlike [Node.RegisteredNodes] it reads the store,
// so it leaves out none that had joined before the call.
func (n *Node) Brokers(ctx context.Context) (names []string, err error) {
	records, err := n.store.List(ctx, nodesPrefix)
	for _, record := range records {
		var c nodeInfo
		if err := nodeInfoFormat.Unmarshal(record.Value, &c); err != nil {
			return nil, err
		}
		if c.Broker {
			names = append(names, c.Name)
		}
	}
	return names, err
}
