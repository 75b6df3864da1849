package cluster

import (
	"math"
	"runtime"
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
