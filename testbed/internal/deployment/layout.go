package deployment

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/geminga-mq/geminga/testbed/internal/ports"
)

const (
	layoutFile    = "layout.json"
	layoutVersion = 2

	// maxNodes in a region keeps a slip of the hand from swamping the machine.
	maxNodes = 15

	defaultBasePort = 6650
	// httpOffset puts a node's HTTP port as far above its Pulsar port as 8080 is above 6650.
	httpOffset = 8080 - 6650
	// reclaimTimeout gives the nodes of a deployment that was just killed time to go.
	reclaimTimeout = time.Second
)

var defaultRegions = []string{"us-west", "eu-central", "ap-south"}

// layout is what a folder remembers from one run to the next.
type layout struct {
	Version  int            `json:"version"`
	Regions  []string       `json:"regions"`
	Nodes    int            `json:"nodes"` // in each region; version 1 had one
	BasePort int            `json:"basePort"`
	Blocks   map[string]int `json:"blocks"` // by node, the first port of its block
}

// planLayout merges the options into what the folder remembers. It reports whether there was anything.
func planLayout(options Options) (plan layout, restored bool, err error) {
	path := filepath.Join(options.Dir, layoutFile)
	text, err := os.ReadFile(path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		plan = layout{Regions: options.Regions, Nodes: 1, BasePort: defaultBasePort}
		if options.Nodes != nil {
			plan.Nodes = *options.Nodes
		}
		if plan.Regions == nil {
			plan.Regions = defaultRegions
		}
	case err != nil:
		return plan, false, err
	default:
		restored, plan.Nodes = true, 1
		err := json.Unmarshal(text, &plan)
		if plan.Version > layoutVersion {
			return plan, true, fmt.Errorf("%s has format version %d, and this build knows only %d", path, plan.Version, layoutVersion)
		}
		if err := cmp.Or(err, CheckNodes(plan.Nodes)); err != nil {
			return plan, true, fmt.Errorf("%s is damaged: %w", path, err)
		}
		if err := CheckRegions(plan.Regions, plan.Nodes); err != nil {
			return plan, true, fmt.Errorf("%s is damaged: %w", path, err)
		}
		if options.Nodes != nil && *options.Nodes != plan.Nodes {
			return plan, true, fmt.Errorf("%s was first run with --nodes %d; leave out --nodes, or use another --dir", options.Dir, plan.Nodes)
		}
		if options.Regions != nil && !slices.Equal(slices.Sorted(slices.Values(options.Regions)), slices.Sorted(slices.Values(plan.Regions))) {
			return plan, true, fmt.Errorf("%s holds the regions %s; leave out --regions, or use another --dir",
				options.Dir, strings.Join(plan.Regions, ","))
		}
	}
	if options.BasePort != nil {
		plan.BasePort = *options.BasePort
	}
	if plan.Blocks == nil {
		plan.Blocks = map[string]int{}
	}
	plan.Version = layoutVersion
	return plan, restored, CheckRegions(plan.Regions, plan.Nodes)
}

// CheckNodes says why a region cannot have so many nodes.
func CheckNodes(nodes int) error {
	switch {
	case nodes < 1:
		return errors.New("a region needs at least one node")
	case nodes == 2:
		return errors.New("a region of two nodes could not recover from losing either; use 1, or 3 and more")
	case nodes > maxNodes:
		return fmt.Errorf("a region on one machine has at most %d nodes", maxNodes)
	}
	return nil
}

// CheckRegions says why these names would not give every region and node a target and a folder of its own.
func CheckRegions(regions []string, nodes int) error {
	if len(regions) == 0 {
		return errors.New("there must be at least one region")
	}
	seen := map[string]bool{}
	for _, region := range regions {
		if region == "" || strings.ContainsRune(region, filepath.Separator) {
			return fmt.Errorf("%q cannot name a region", region)
		}
		names := []string{region}
		for i := range nodes {
			names = append(names, nodeName(region, i))
		}
		for _, name := range names {
			folded := strings.ToLower(name) // as macOS does with folders
			if seen[folded] {
				return fmt.Errorf("the name %s comes twice among the regions and their nodes", name)
			}
			seen[folded] = true
		}
	}
	return nil
}

func nodeName(region string, i int) string { return fmt.Sprintf("%s-%d", region, i+1) }

// assignPorts gives the deployment's ith node the ports that it had before. If another program has
// since taken a port that the testbed chose by itself, it chooses again.
func (l *layout) assignPorts(n *node, i int) (err error) {
	if first, ok := l.Blocks[n.name]; ok {
		for deadline := time.Now().Add(reclaimTimeout); time.Now().Before(deadline); time.Sleep(pollInterval) {
			n.block, err = ports.Claim(first)
			if err == nil {
				break
			}
		}
	}
	if n.block == nil {
		n.block, err = ports.ClaimAny()
		if err != nil {
			return err
		}
	}
	first := n.block.First
	l.Blocks[n.name] = first
	n.ports = nodePorts{pulsar: first, http: first + 1, node: first + 2, geo: first + 3}
	if l.BasePort == 0 {
		return nil
	}
	n.ports.pulsar, n.ports.http = l.BasePort+i, l.BasePort+httpOffset+i
	if n.ports.http > 65535 {
		return fmt.Errorf("with base port %d, %s would serve HTTP on %d, which is no port", l.BasePort, n.name, n.ports.http)
	}
	if err := n.ports.free(); err != nil {
		return fmt.Errorf("%w; stop what listens there, or pass --base-port 0 to pick free ports", err)
	}
	return nil
}

// writeJSON replaces a file in one step, so that a reader never sees part of it.
func writeJSON(path string, value any, mode fs.FileMode) error {
	text, err := json.MarshalIndent(value, "", "  ")
	if err != nil {
		return err
	}
	draft, err := os.CreateTemp(filepath.Dir(path), ".draft-*")
	if err != nil {
		return err
	}
	defer os.Remove(draft.Name())
	_, err = draft.Write(append(text, '\n'))
	if err := cmp.Or(err, draft.Chmod(mode), draft.Sync(), draft.Close()); err != nil {
		return err
	}
	return os.Rename(draft.Name(), path)
}
