package deployment

import (
	"cmp"
	"slices"
)

// listed leaves out the nodes that their region has yet to grow by.
func (d *Deployment) listed(nodes []*node) []*node {
	return slices.DeleteFunc(slices.Clone(nodes), func(n *node) bool {
		return slices.Contains(d.options.Small, n.region) && n.name != nodeName(n.region, 0)
	})
}

// Grow lists all the nodes of a small region in each one's configuration. It starts none.
func (d *Deployment) Grow(region string) (err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.options.Small = slices.DeleteFunc(slices.Clone(d.options.Small), func(small string) bool { return small == region })
	for _, n := range d.nodesOf(region) {
		err = cmp.Or(err, d.writeConfig(n))
	}
	return err
}
