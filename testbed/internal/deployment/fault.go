package deployment

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
)

// Fault is a verb and its targets. A target is a node's name, or a region's for all its nodes.
type Fault struct {
	Verb    string   `json:"verb"`
	Targets []string `json:"targets"`
}

// InvalidError says that a fault was asked for wrongly, as opposed to having failed.
type InvalidError string

func (e InvalidError) Error() string { return string(e) }

func invalid(format string, args ...any) error { return InvalidError(fmt.Sprintf(format, args...)) }

// Check says what is wrong with a fault, whatever the deployment.
func (f Fault) Check() error {
	switch count := len(f.Targets); f.Verb {
	case "kill", "stop", "start", "pause", "resume", "isolate", "wipe", "corrupt":
		if count == 0 {
			return invalid("%s needs a target: a region or a node", f.Verb)
		}
	case "cut", "cut-one-way":
		if count != 2 {
			return invalid("cut needs two targets, one for each side")
		}
	case "heal":
		if count != 0 {
			return invalid("heal takes no target: it undoes every cut")
		}
	default:
		return invalid("there is no fault %q; use kill, stop, start, pause, resume, cut, isolate, heal, wipe or corrupt", f.Verb)
	}
	return nil
}

// Inject returns once the fault is in effect, perhaps with a remark for the user. One that is in effect already succeeds.
func (d *Deployment) Inject(ctx context.Context, f Fault) (remark string, err error) {
	if err := f.Check(); err != nil {
		return "", err
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if err := ctx.Err(); err != nil {
		return "", err
	}
	for _, target := range f.Targets {
		if len(d.nodesOf(target)) == 0 {
			return "", d.unknownTarget(target)
		}
	}
	switch nodes := d.listed(d.nodesOf(f.Targets...)); f.Verb {
	case "kill":
		err = each(nodes, (*node).kill)
	case "stop":
		err = each(nodes, (*node).stop)
	case "start":
		remark, err = d.start(ctx, nodes)
	case "pause":
		return "", each(nodes, (*node).pause)
	case "resume":
		return "", each(nodes, (*node).resume)
	case "wipe":
		return "", wipe(nodes)
	case "corrupt":
		return corrupt(nodes)
	default:
		return "", d.rewire(f)
	}
	return remark, cmp.Or(err, d.writeManifest()) // process ids have changed
}

func (d *Deployment) rewire(f Fault) error {
	switch f.Verb {
	case "heal":
		d.network.heal()
	case "isolate":
		for _, target := range f.Targets {
			inside := d.nodesOf(target)
			outside := slices.DeleteFunc(slices.Clone(d.nodes), func(n *node) bool { return slices.Contains(inside, n) })
			d.network.cut(inside, outside)
			d.network.cut(outside, inside)
		}
	default:
		one, other := d.nodesOf(f.Targets[0]), d.nodesOf(f.Targets[1])
		if len(one)+len(other) != len(d.nodesOf(f.Targets...)) {
			return invalid("%s and %s have a node in common, so there is nothing between them", f.Targets[0], f.Targets[1])
		}
		d.network.cut(one, other)
		if f.Verb == "cut" {
			d.network.cut(other, one)
		}
	}
	return nil
}

// CutOff reports whether no node of a region can send to any other region.
func (d *Deployment) CutOff(region string) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	for way, gate := range d.network.gates {
		if way.from.region == region && way.to.region != region && gate.IsOpen() {
			return false
		}
	}
	return true
}

func (d *Deployment) nodesOf(targets ...string) []*node {
	return slices.DeleteFunc(slices.Clone(d.nodes), func(n *node) bool {
		return !slices.Contains(targets, n.name) && !slices.Contains(targets, n.region)
	})
}

func (d *Deployment) unknownTarget(target string) error {
	var known []string
	for _, r := range d.regions {
		known = append(known, r.name)
		for _, n := range r.nodes {
			known = append(known, n.name)
		}
	}
	return invalid("there is no region or node %q; the targets are %s", target, strings.Join(known, ", "))
}
