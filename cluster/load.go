package cluster

import (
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
)

// A node that has used more than pressureLimit of its CPU or memory counts as
// overloaded for overloadMemory, so that what it sheds is not handed straight back.
const (
	pressureLimit    = 0.85
	overloadCooldown = 5 * time.Minute
	// smoothing is the share that a new reading has in the running average.
	smoothing = 0.2
)

// Activity is how busy a bundle, or a whole broker, is.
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

// loadMeter measures this process.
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
	load := Load{Activity: total, CPU: math.Round(g.cpu*20) / 20, Memory: math.Round(memoryInUse()*20) / 20}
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

// memoryInUse is the share that is in use of the limit on this process's control group, or without one of the
// machine's memory. It is zero where there is no /proc.
func memoryInUse() float64 { return memoryShare(os.DirFS("/")) }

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
	return parseNumber(strings.TrimSpace(string(data)))
}

// readNumbers reads lines that start with a name and a number.
func readNumbers(root fs.FS, name string) map[string]float64 {
	data, _ := fs.ReadFile(root, name)
	numbers := map[string]float64{}
	for line := range strings.Lines(string(data)) {
		if fields := strings.Fields(line); len(fields) >= 2 {
			numbers[fields[0]] = parseNumber(fields[1])
		}
	}
	return numbers
}

func parseNumber(text string) float64 {
	number, _ := strconv.ParseUint(text, 10, 64)
	return float64(number)
}
