package topic

import "github.com/geminga-mq/geminga/cluster"

// Self returns this node, with the addresses that a lookup gives for it.
func (r *Registry) Self() cluster.Member { return r.node.Self() }
