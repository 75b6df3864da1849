package cluster

import (
	"context"
	"fmt"
	"io/fs"
	"math"
	"os"
	"path"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/geminga-mq/geminga/cluster/internal/balance"
	"github.com/geminga-mq/geminga/internal/tasks"
)

const (
	balanceInterval = time.Second
	// A broker sheds after it has had reason to for shedAfter rounds in a row, and what it sheds stays put for
	// shedCooldown. A move interrupts clients; a burst is no reason for one.
	shedAfter    = 5
	shedCooldown = 5 * time.Minute
)

// placement picks owners for bundles, from a snapshot of the serving brokers and their load.
type placement struct {
	host         Host
	brokers      []balance.Broker
	incarnations map[string]int64 // by broker
}

// newPlacement counts bundles from the records, which are fresher than gossip.
func (o *Ownership) newPlacement() placement {
	p := placement{host: o.host, incarnations: map[string]int64{}}
	owned := map[string]int{}
	o.mu.Lock()
	for c := range o.allRecords {
		owned[c.Node]++
	}
	o.mu.Unlock()
	for _, c := range o.node.liveNodes() {
		if c.Phase == phaseServing {
			weight := balance.Weigh(owned[c.Name], c.Load.Topics, c.Load.Rate)
			p.brokers = append(p.brokers, balance.Broker{Name: c.Name, Weight: weight, Overloaded: c.Load.Overloaded})
			p.incarnations[c.Name] = c.Incarnation
		}
	}
	return p
}

// awaitStartingBrokers gives brokers that are about to serve a moment to say so. When a
// region starts, its first namespaces would otherwise land on whichever was quickest.
func (o *Ownership) awaitStartingBrokers(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, 500*time.Millisecond)
	defer cancel()
	for {
		changed := o.node.membersChanged.Next()
		starting := slices.ContainsFunc(o.node.liveNodes(), func(c nodeInfo) bool { return c.Broker && c.Phase == "" })
		if !starting || !tasks.Await(ctx, changed) {
			return
		}
	}
}

func (p placement) only(broker string) placement {
	p.brokers = slices.DeleteFunc(slices.Clone(p.brokers), func(b balance.Broker) bool { return b.Name != broker })
	return p
}

func (p placement) without(broker string) placement {
	p.brokers = slices.DeleteFunc(p.brokers, func(b balance.Broker) bool { return b.Name == broker })
	return p
}

func (p placement) place(bundle Bundle) (bundleRecord, error) {
	i := balance.Place(p.brokers, p.bundle(bundle.Namespace, Activity{}))
	if i < 0 {
		return bundleRecord{}, fmt.Errorf("no broker that may serve namespace %s is up", bundle.Namespace)
	}
	owner := p.brokers[i].Name
	return bundleRecord{bundle: bundle, Node: owner, Incarnation: p.incarnations[owner]}, nil
}

func (p placement) bundle(namespace string, a Activity) balance.Bundle {
	return balance.Bundle{
		Weight:   balance.Weigh(1, a.Topics, a.Rate),
		Eligible: func(broker string) bool { return p.host.Eligible(namespace, broker) },
	}
}

// balance gossips this broker's load, and sheds bundles if it has too much.
func (o *Ownership) balance(context.Context) {
	now, activity := time.Now(), o.host.Activity()
	var total Activity
	for _, a := range activity {
		total.Topics, total.Rate = total.Topics+a.Topics, total.Rate+a.Rate
	}
	load := o.meter.read(now, total)
	o.node.announce(func(c *nodeInfo) { c.Load = load })

	p := o.newPlacement()
	o.mu.Lock()
	defer o.mu.Unlock()
	var movable []*BundleLease
	var bundles []balance.Bundle
	for _, lease := range o.leases {
		c, a := o.records[lease.Bundle.Namespace][lease.Bundle.Low], activity[lease]
		switch namespace := lease.Bundle.Namespace; {
		case lease.Ended():
		case !o.host.Eligible(namespace, o.node.self.Name):
			// With nowhere else to go, it is served here meanwhile.
			if next, err := p.place(lease.Bundle); err == nil {
				o.transfer(lease, next)
			}
		case !c.Shed || now.Sub(c.seenAt) > shedCooldown:
			movable, bundles = append(movable, lease), append(bundles, p.bundle(namespace, a))
		}
	}
	moves := balance.Shed(p.brokers, o.node.self.Name, bundles)
	o.unbalancedRounds++
	if len(moves) > 0 && o.unbalancedRounds < shedAfter {
		return
	}
	o.unbalancedRounds = 0
	o.counts.sheddingRounds.Add(int64(min(len(moves), 1)))
	o.counts.shed.Add(int64(len(moves)))
	for _, move := range moves {
		lease := movable[move.Bundle]
		o.node.logger.Info("shedding a bundle", "namespace", lease.Bundle.Namespace, "bundle", lease.Bundle.String(), "to", move.To)
		o.transfer(lease, bundleRecord{bundle: lease.Bundle, Node: move.To, Incarnation: p.incarnations[move.To], Shed: true})
	}
}

// A node that has used more than pressureLimit of its CPU or memory counts as
// overloaded for overloadCooldown, so that what it sheds is not handed straight back.
const (
	pressureLimit    = 0.85
	overloadCooldown = 5 * time.Minute
	// smoothing is the share that a new reading has in the running average.
	smoothing = 0.2
)

type Activity struct {
	Topics int `json:"topics"`
	// Rate is messages in and out per second.
	Rate float64 `json:"rate"`
}

// Load is what a broker gossips about how busy it is.
type Load struct {
	Activity
	// CPU is the share of its cores that the process uses, and Memory the share of its container's, or else the machine's, that is in use.
	CPU        float64 `json:"cpu"`
	Memory     float64 `json:"memory"`
	Overloaded bool    `json:"overloaded,omitempty"`
}

type loadMeter struct {
	at           time.Time
	cpuTime      time.Duration
	cpu          float64
	overloadedAt time.Time
}

// read rounds its figures, so that an idle node has nothing new to gossip.
func (g *loadMeter) read(now time.Time, total Activity) Load {
	spent := cpuTime()
	if !g.at.IsZero() {
		share := float64(spent-g.cpuTime) / float64(now.Sub(g.at)) / float64(runtime.GOMAXPROCS(0))
		g.cpu += smoothing * (share - g.cpu)
	}
	g.at, g.cpuTime = now, spent

	total.Rate = math.Round(total.Rate)
	load := Load{Activity: total, CPU: math.Round(g.cpu*20) / 20, Memory: math.Round(memoryShare(os.DirFS("/"))*20) / 20}
	if max(load.CPU, load.Memory) > pressureLimit {
		g.overloadedAt = now
	}
	load.Overloaded = now.Sub(g.overloadedAt) < overloadCooldown
	return load
}

func cpuTime() time.Duration {
	var usage syscall.Rusage
	_ = syscall.Getrusage(syscall.RUSAGE_SELF, &usage) // it fails only for wrong arguments
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}

// cgroupFiles names the memory controller's files in one version of control groups.
type cgroupFiles struct {
	root, limit, usage string
	// reclaimable are the lines of memory.stat that count as free, as they do for the machine: a bookie fills the page cache.
	reclaimable []string
}

var (
	cgroupV2 = cgroupFiles{"sys/fs/cgroup", "memory.max", "memory.current", []string{"active_file", "inactive_file", "slab_reclaimable"}}
	cgroupV1 = cgroupFiles{"sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", []string{"total_active_file", "total_inactive_file"}}
)

// memoryShare is the share that is in use of the limit on this process's control group, or without one of the
// machine's memory. It is zero where there is no /proc.
func memoryShare(root fs.FS) float64 {
	machine := readNumbers(root, "proc/meminfo")
	total := machine["MemTotal:"]
	if total == 0 {
		return 0
	}
	share, limited := 0.0, false
	groups, _ := fs.ReadFile(root, "proc/self/cgroup")
	for line := range strings.Lines(string(groups)) {
		fields, files := strings.SplitN(strings.TrimSpace(line), ":", 3), cgroupV2
		if len(fields) != 3 {
			continue
		} else if slices.Contains(strings.Split(fields[1], ","), "memory") {
			files = cgroupV1
		} else if fields[1] != "" {
			continue
		}
		// The limit may be a parent's, and a container may see its own group as the root.
		for group, more := path.Join("/", fields[2]), true; more; group, more = path.Dir(group), group != "/" {
			if used, ok := files.share(root, path.Join(files.root, group), total*1024); ok {
				share, limited = max(share, used), true
			}
		}
	}
	if available, known := machine["MemAvailable:"]; known && !limited {
		share = 1 - available/total
	}
	return min(max(share, 0), 1)
}

// share reports false for a group with no limit below the machine's memory.
func (f cgroupFiles) share(root fs.FS, dir string, machine float64) (share float64, limited bool) {
	limit := readNumber(root, path.Join(dir, f.limit))
	if limit == 0 || limit >= machine {
		return 0, false
	}
	used, stat := readNumber(root, path.Join(dir, f.usage)), readNumbers(root, path.Join(dir, "memory.stat"))
	for _, name := range f.reclaimable {
		used -= stat[name]
	}
	return used / limit, true
}

// readNumber gives zero for a file that is missing or holds no number, such as "max".
func readNumber(root fs.FS, name string) float64 {
	data, _ := fs.ReadFile(root, name)
	number, _ := strconv.ParseUint(strings.TrimSpace(string(data)), 10, 64)
	return float64(number)
}

// readNumbers reads lines that start with a name and a number.
func readNumbers(root fs.FS, name string) map[string]float64 {
	data, _ := fs.ReadFile(root, name)
	numbers := map[string]float64{}
	for line := range strings.Lines(string(data)) {
		if fields := strings.Fields(line); len(fields) >= 2 {
			number, _ := strconv.ParseUint(fields[1], 10, 64)
			numbers[fields[0]] = float64(number)
		}
	}
	return numbers
}
