package drill

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"hash/fnv"
	"math/rand/v2"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"

	"github.com/geminga-mq/geminga/testbed/internal/deployment"
	"github.com/geminga-mq/geminga/testbed/internal/disk"
	"github.com/geminga-mq/geminga/testbed/internal/judge"
	"github.com/geminga-mq/geminga/testbed/internal/plan"
	"github.com/geminga-mq/geminga/testbed/internal/ports"
	"github.com/geminga-mq/geminga/testbed/internal/proxy"
	"github.com/geminga-mq/geminga/testbed/internal/review"
	"github.com/geminga-mq/geminga/testbed/internal/skew"
	"github.com/geminga-mq/geminga/testbed/internal/workload"
)

// The nodes' ledgers and volumes are so small that every fault meets some being closed, trimmed and removed.
const ledgerSize, volumeSize = 256 << 10, 1 << 20

// Run carries out a plan on a deployment of its own.
func Run(ctx context.Context, binaries Binaries, p plan.Plan, options Options) review.Result {
	// A drill draws the same numbers whether it is run alone or with others.
	name := fnv.New64a()
	name.Write([]byte(p.Name))
	random := rand.New(rand.NewPCG(options.Seed, name.Sum64()))
	e := &exercise{Options: options, plan: p.Expand(random), random: random}
	// Only this program can be given another clock, and only on some machines. Chaos does without.
	if self, _ := os.Executable(); !p.Uses("skew") && e.plan.Uses("skew") && (binaries.Current != self || skew.Check() != nil) {
		e.plan.Steps = slices.DeleteFunc(e.plan.Steps, func(s plan.Step) bool { return s.Verb == "skew" })
	}
	e.result.Deployment = fmt.Sprintf("Regions: %d. Nodes in each: %d. Round trip: %v.", len(p.Regions), e.plan.Nodes, p.RTT)
	if p.Bandwidth > 0 {
		e.result.Deployment += fmt.Sprintf(" Bandwidth: %v.", p.Bandwidth)
	}
	if e.plan.Automatic() {
		e.result.Deployment += fmt.Sprintf(" autoFailover: %s, after %d s. remoteAcks: %d.", strings.Join(e.plan.AutoFailover, ", "), p.AfterSeconds, e.plan.RemoteAcks)
	}
	return e.conduct(ctx, func() (err error) {
		e.site = &site{binaries: binaries, outages: map[string]judge.Break{}}
		defer func() { err = cmp.Or(err, e.site.close()) }()
		if err := e.site.open(ctx, e.dir, &e.plan); err != nil {
			return err
		}
		e.admin = admin{addresses: e.site.addresses, send: loopback.Do, patience: e.plan.Patience}
		e.namespace = &namespace{admin: e.admin, name: "public/global", regions: e.plan.Regions}
		e.client, e.direct = e.site.client, e.site.direct
		return e.run(ctx)
	})
}

// site is a deployment of the drill's own: its nodes, the state of each, and the addresses that clients are given.
type site struct {
	*deployment.Deployment
	binaries Binaries
	nodes    []*node
	crashes  notes
	// balancer leads to each node that runs, of any region, and balanced is the region whose clients use it. Both are for autoFailover.
	balancer *proxy.Proxy
	balanced string
	// outages has the regions of which no node runs.
	outages map[string]judge.Break
}

type node struct {
	deployment.Node
	disk *disk.Disk // nil unless the plan needs one
	// front stands for the service URL that an operator can point elsewhere. Clients make their lookups through it.
	// It is nil unless the plan needs it: without it lookups share a connection with all else, and can upset that.
	front  *proxy.Proxy
	offset time.Duration // of its clock
	binary string

	down, paused, wiped, filled bool
	// unlisted is set until its region has grown, and putBack from when its folder was replaced by the copy until it starts.
	unlisted, putBack bool
	// relieve ends its starvation. It is nil if there is none.
	relieve func()
}

func (s *site) open(ctx context.Context, dir string, p *plan.Plan) (err error) {
	binary := s.binaries.Current
	if p.Uses("upgrade") {
		binary = s.binaries.Previous
		if binary == "" {
			return notRun{errors.New("it needs the previous release: give --previous")}
		}
	}
	if p.Uses("skew") {
		if err := skew.Check(); err != nil {
			return notRun{err}
		}
	}
	options := deployment.Options{
		Binary: binary, Dir: dir, DataRoot: filepath.Join(dir, "disks"),
		Regions: p.Regions, Nodes: &p.Nodes, BasePort: new(0), RTT: p.RTT, Bandwidth: p.Bandwidth, Warnings: &s.crashes,
		Env: []string{fmt.Sprint("GEMINGA_STORAGE_LEDGER_SIZE=", ledgerSize), fmt.Sprint("GEMINGA_STORAGE_VOLUME_SIZE=", volumeSize)},
	}
	if p.Uses("hoard") {
		options.Env = append(options.Env, hoardSettings...)
	}
	if p.Uses("fill-metadata") {
		options.Env = append(options.Env, smallMetadataQuota)
	}
	for _, region := range p.Regions {
		if p.Grows(region) {
			options.Small = append(options.Small, region)
		}
		for i, name := range p.NodesOf(region) {
			n := &node{binary: binary, unlisted: i > 0 && p.Grows(region)}
			s.nodes = append(s.nodes, n)
			if !p.Uses("power-off", "fill", "free") {
				continue
			}
			n.disk, err = disk.New(filepath.Join(options.DataRoot, name))
			if errors.As(err, new(disk.UnavailableError)) {
				return notRun{err}
			} else if err != nil {
				return err
			}
		}
	}
	s.Deployment, err = deployment.Start(ctx, options)
	if err != nil {
		return err
	}
	for i, started := range slices.Concat(s.Regions()...) {
		s.nodes[i].Node = started
		if !p.Uses("force-failover", "repoint") {
			continue
		}
		s.nodes[i].front, err = openFront(s.nodes[i])
		if err != nil {
			return err
		}
	}
	if p.Automatic() {
		s.balanced = p.Regions[1]
		s.balancer, err = openFront(s.nodes[0])
		s.balance()
	}
	return err
}

func openFront(n *node) (*proxy.Proxy, error) {
	listener, err := net.Listen("tcp", ports.Address(0))
	if err != nil {
		return nil, err
	}
	return proxy.Start(listener, n.clientAddress(), 0, proxy.Fixed(proxy.Link{Out: new(proxy.Gate), Back: new(proxy.Gate)})), nil
}

// balance stands for the balancer's health check, which knows of dead and frozen nodes, and nothing of cuts.
func (s *site) balance() {
	if running := s.clientAddresses(func(n *node) bool { return !n.down && !n.paused && !n.unlisted }); s.balancer != nil && len(running) > 0 {
		s.balancer.Balance(running[0], running[1:]...)
	}
}

func (s *site) clientAddresses(wanted func(*node) bool) (addresses []string) {
	for _, n := range s.nodes {
		if wanted(n) {
			addresses = append(addresses, n.clientAddress())
		}
	}
	return addresses
}

func (n *node) clientAddress() string { return strings.TrimPrefix(n.Pulsar, "pulsar://") }

func (s *site) close() (err error) {
	relieve(s.nodes)
	if s.Deployment != nil {
		// Their data is about to go, so the nodes need not hand it over.
		_, err = s.Inject(context.Background(), deployment.Fault{Verb: "kill", Targets: s.names(func(n *node) bool { return n.Name != "" })})
		err = cmp.Or(err, s.Close())
	}
	if s.balancer != nil {
		s.balancer.Close()
	}
	for _, n := range s.nodes {
		if n.front != nil {
			n.front.Close()
		}
		if n.disk != nil {
			err = cmp.Or(err, n.disk.Close())
		}
	}
	return err
}

// nodesOf returns the nodes that targets name, by themselves or by their region.
func (s *site) nodesOf(targets ...string) []*node {
	return slices.DeleteFunc(slices.Clone(s.nodes), func(n *node) bool {
		return n.unlisted || !slices.Contains(targets, n.Name) && !slices.Contains(targets, n.Region)
	})
}

func (s *site) names(wanted func(*node) bool) (names []string) {
	for _, n := range s.nodes {
		if wanted(n) {
			names = append(names, n.Name)
		}
	}
	return names
}

func (s *site) addresses(region string) (addresses []string) {
	for _, n := range s.nodesOf(region) {
		if !n.down && !n.paused {
			addresses = append(addresses, n.HTTP)
		}
	}
	return addresses
}

func serviceURL(addresses ...string) pulsar.ClientOptions {
	return pulsar.ClientOptions{URL: "pulsar://" + strings.Join(addresses, ",")}
}

func (s *site) direct(region string) pulsar.ClientOptions {
	return serviceURL(s.clientAddresses(func(n *node) bool { return n.Region == region })...)
}

func (s *site) client(region string) pulsar.ClientOptions {
	switch {
	case region == s.balanced:
		return serviceURL(s.balancer.Address())
	case s.balancer != nil:
		return serviceURL(s.clientAddresses(func(*node) bool { return true })...)
	case s.nodes[0].front == nil:
		return s.direct(region)
	}
	var fronts []string
	for _, n := range s.nodes {
		if n.Region == region {
			fronts = append(fronts, n.front.Address())
		}
	}
	return serviceURL(fronts...)
}

func (s *site) pointClients(of, at string) {
	targets := s.nodesOf(at)
	for i, n := range slices.DeleteFunc(slices.Clone(s.nodes), func(n *node) bool { return n.Region != of }) {
		n.front.Redirect(targets[i%len(targets)].clientAddress())
	}
}

// panics returns the first line of each node's log that tells of one. The HTTP server, for one, outlives them.
func (s *site) panics() (lines []string) {
	for _, n := range s.nodes {
		text, err := os.ReadFile(n.Log)
		if err != nil && !n.unlisted {
			lines = append(lines, err.Error())
		}
		for line := range strings.Lines(string(text)) {
			if strings.Contains(line, "panic") {
				lines = append(lines, fmt.Sprintf("%s logged %.200q; see %s", n.Name, line, n.Log))
				break
			}
		}
	}
	return lines
}

// notes collects the lines that are written to it.
type notes struct {
	mu   sync.Mutex
	kept []string
}

func (n *notes) Write(line []byte) (int, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.kept = append(n.kept, strings.TrimPrefix(strings.TrimSpace(string(line)), "geminga: "))
	return len(line), nil
}

func (n *notes) lines() []string {
	n.mu.Lock()
	defer n.mu.Unlock()
	return slices.Clone(n.kept)
}

// owner names the node that owns a namespace's first topic. After a failover it may be in another region.
func (s *site) owner(ctx context.Context, asked admin, namespace, region string) (string, error) {
	var owner struct{ BrokerURL string }
	path := "/lookup/v2/topic/persistent/" + namespace + "/" + workload.Ordered
	if err := asked.call(ctx, region, http.MethodGet, path, nil, &owner); err != nil {
		return "", err
	}
	i := slices.IndexFunc(s.nodes, func(n *node) bool { return n.Pulsar == owner.BrokerURL })
	if i < 0 {
		return "", fmt.Errorf("the lookup names %q, which is no node", owner.BrokerURL)
	}
	return s.nodes[i].Name, nil
}
