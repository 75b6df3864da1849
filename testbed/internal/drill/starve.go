package drill

import (
	"context"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"syscall"
	"time"

	"github.com/geminga-mq/geminga/testbed/internal/deployment"
	"github.com/geminga-mq/geminga/testbed/internal/poll"
)

// A starved node runs for a slice, and is then stopped for up to shortStop. One stop
// in longStopEvery is for up to longStop, which outlasts an election and a gossip probe.
const (
	timeSlice           = 40 * time.Millisecond
	shortStop, longStop = 300 * time.Millisecond, 2500 * time.Millisecond
	longStopEvery       = 12
)

// starve needs no privilege, and takes no CPU from other programs: each node is stopped and continued, at moments of its own.
func (in *injector) starve(nodes []*node) error {
	running := slices.Concat(in.site.Regions()...)
	for _, n := range nodes {
		pid := running[slices.IndexFunc(running, func(other deployment.Node) bool { return other.Name == n.Name })].PID
		if pid == 0 || n.paused {
			return fmt.Errorf("%s is not running", n.Name)
		} else if n.relieve != nil {
			continue
		}
		process, err := os.FindProcess(pid)
		if err != nil {
			return err
		}
		ctx, cancel := context.WithCancel(context.Background())
		random, done := rand.New(rand.NewPCG(in.random.Uint64(), 0)), make(chan struct{})
		n.relieve = func() { cancel(); <-done }
		go func() {
			defer close(done)
			throttle(ctx, process, random)
		}()
	}
	return nil
}

// throttle leaves the process running.
func throttle(ctx context.Context, process *os.Process, random *rand.Rand) {
	for poll.Sleep(ctx, timeSlice) == nil && process.Signal(syscall.SIGSTOP) == nil {
		longest := shortStop
		if random.IntN(longStopEvery) == 0 {
			longest = longStop
		}
		_ = poll.Sleep(ctx, time.Duration(random.Int64N(int64(longest)))) // the loop ends with ctx
		if process.Signal(syscall.SIGCONT) != nil {
			return
		}
	}
}

func relieve(nodes []*node) {
	for _, n := range nodes {
		if n.relieve != nil {
			n.relieve()
			n.relieve = nil
		}
	}
}
