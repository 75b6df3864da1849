// Package deployment runs several regions on this machine, one process per node, and injects faults into them.
//
// Its folder holds:
//
//	lock          held while a deployment runs here
//	layout.json   the regions, nodes and ports, for the next run
//	testbed.json  the addresses, for scripts; present only while the deployment is up
//	control.json  where faults are sent, and the secret for it
//	NODE/         geminga.yaml, geminga.log and data/
package deployment

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"sync"
	"time"

	"github.com/gofrs/flock"

	"github.com/geminga-mq/geminga/testbed/internal/proxy"
)

const manifestFile = "testbed.json"

// Options describe a deployment.
type Options struct {
	Binary   string
	Dir      string
	Regions  []string // nil: as last time in Dir, or three
	Nodes    *int     // nil: as last time in Dir, or 1
	BasePort *int     // nil: as last time in Dir, or 6650; 0 picks free ports
	RTT      time.Duration
	Warnings io.Writer // told when a node ends by itself
	DataRoot string    // holds NODE/data; empty: Dir
	Env      []string  // more variables for every node
	Small    []string  // regions that are their first node alone until Grow
	Direct   bool      // the nodes of a region dial each other with no proxy between: faster, but no cut parts them
	// PulsarTLS and HTTPS are further addresses for a deployment of one node, to which Env gives a certificate.
	PulsarTLS, HTTPS string
	// Bandwidth limits each direction between two regions.
	Bandwidth proxy.Bandwidth
}

// Deployment is a set of regions and the links between them.
type Deployment struct {
	// Restored says that the folder held a deployment already.
	Restored bool

	options Options
	lock    *flock.Flock
	regions []region
	nodes   []*node // of all regions
	network network
	control *control

	mu       sync.Mutex // one fault at a time
	watchers sync.WaitGroup
}

type region struct {
	name  string
	nodes []*node
}

// Start returns once every node serves.
func Start(ctx context.Context, options Options) (_ *Deployment, err error) {
	options.Dir, err = filepath.Abs(options.Dir)
	if err != nil {
		return nil, err
	}
	d := &Deployment{options: options}
	if err := d.lockFolder(); err != nil {
		return nil, err
	}
	if err = d.prepare(); err == nil {
		_, err = d.start(ctx, d.listed(d.nodes))
	}
	if err != nil {
		_ = d.Close() // the reason for not starting matters more
		return nil, err
	}
	return d, nil
}

func (d *Deployment) path(name string) string { return filepath.Join(d.options.Dir, name) }

func (d *Deployment) lockFolder() error {
	dir := d.options.Dir
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return fmt.Errorf("cannot use %s as a folder: %w", dir, errors.Unwrap(err))
	}
	d.lock = flock.New(d.path("lock"))
	locked, err := d.lock.TryLock()
	if err == nil && !locked {
		return fmt.Errorf("the folder %s is in use by another `geminga up`; stop that one, or use another --dir", dir)
	}
	return err
}

// prepare gives every node its ports, its links and its configuration.
func (d *Deployment) prepare() error {
	if err := d.withdraw(); err != nil {
		return err
	}
	plan, restored, err := planLayout(d.options)
	if err != nil {
		return err
	}
	d.Restored = restored
	for _, name := range plan.Regions {
		r := region{name: name}
		for i := range plan.Nodes {
			n := &node{name: nodeName(name, i), region: name, dir: d.path(nodeName(name, i)), binary: d.options.Binary, direct: d.options.Direct}
			n.data = filepath.Join(cmp.Or(d.options.DataRoot, d.options.Dir), n.name, "data")
			_, err := os.Stat(n.dataDir())
			n.blank.Store(err != nil)
			r.nodes = append(r.nodes, n)
		}
		d.regions, d.nodes = append(d.regions, r), append(d.nodes, r.nodes...)
	}
	for i, n := range d.nodes {
		if err := plan.assignPorts(n, i); err != nil {
			return err
		}
	}
	if err := d.network.connect(d.nodes, d.options.RTT, d.options.Bandwidth); err != nil {
		return err
	}
	for _, n := range d.nodes {
		if err := d.writeConfig(n); err != nil {
			return err
		}
	}
	return writeJSON(d.path(layoutFile), plan, 0o644)
}

// each acts on all the nodes at once, and returns the error of the first that had one.
func each(nodes []*node, act func(*node) error) error {
	errs := make([]error, len(nodes))
	var group sync.WaitGroup
	for i, n := range nodes {
		group.Go(func() { errs[i] = act(n) })
	}
	group.Wait()
	return cmp.Or(errs...)
}

// Node says where a node is. Its JSON form is that of testbed.json.
type Node struct {
	Name   string `json:"name"`
	Region string `json:"region"`
	Pulsar string `json:"pulsar"`
	HTTP   string `json:"http"`
	Dir    string `json:"dir"`
	Data   string `json:"data"`
	Log    string `json:"log"`
	PID    int    `json:"pid,omitempty"` // absent after a kill or stop
}

// Regions lists the nodes of each region, in the order in which the regions were named.
func (d *Deployment) Regions() [][]Node {
	d.mu.Lock()
	defer d.mu.Unlock()
	var regions [][]Node
	for _, r := range d.regions {
		regions = append(regions, r.describe())
	}
	return regions
}

func (r region) describe() []Node {
	var nodes []Node
	for _, n := range r.nodes {
		node := Node{Name: n.name, Region: n.region, Pulsar: n.pulsarURL(), HTTP: n.httpURL(), Dir: n.dir, Data: n.data, Log: n.logPath()}
		if n.alive() {
			node.PID = n.run.PID()
		}
		nodes = append(nodes, node)
	}
	return nodes
}

// UseBinary has a node run another program from its next start.
func (d *Deployment) UseBinary(target, binary string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, n := range d.nodesOf(target) {
		n.binary = binary
	}
}

// Publish starts to take faults from other processes, then writes testbed.json.
func (d *Deployment) Publish() (err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.control, err = serveControl(d)
	if err != nil {
		return err
	}
	return d.writeManifest()
}

func (d *Deployment) writeManifest() error {
	regions := map[string][]Node{}
	for _, r := range d.regions {
		regions[r.name] = r.describe()
	}
	return writeJSON(d.path(manifestFile), map[string]any{"regions": regions}, 0o644)
}

// withdraw removes the files that say a deployment is up.
func (d *Deployment) withdraw() error {
	for _, name := range []string{manifestFile, controlFile} {
		if err := os.Remove(d.path(name)); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return nil
}

// Close stops every node. Even if it returns an error, none is left.
func (d *Deployment) Close() error {
	if d.control != nil {
		d.control.close()
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	err := cmp.Or(d.withdraw(), each(d.nodes, (*node).stop))
	d.watchers.Wait()
	d.network.close()
	for _, n := range d.nodes {
		if n.block != nil {
			n.block.Release()
		}
	}
	return cmp.Or(err, d.lock.Unlock())
}
