package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"regexp"
	"runtime"
	"strings"
	"time"

	"github.com/prometheus/procfs"
)

const sampleInterval = 50 * time.Millisecond

// footprint is what some processes have used and hold, summed.
type footprint struct {
	cpuSeconds          float64
	anonymous, resident uint64
}

func footprintOf(pids ...int) (sum footprint, err error) {
	for _, pid := range pids {
		proc, err := procfs.NewProc(pid)
		if err != nil {
			return sum, fmt.Errorf("a server has ended, or there is no /proc: %w", err)
		}
		stat, statErr := proc.Stat()
		status, statusErr := proc.NewStatus()
		if err := errors.Join(statErr, statusErr); err != nil {
			return sum, err
		}
		sum.cpuSeconds += stat.CPUTime()
		// A JVM's collector may keep the heap in shared memory, which no file backs either.
		sum.anonymous += status.RssAnon + status.RssShmem
		sum.resident += status.VmRSS
	}
	return sum, nil
}

// measure times work, which returns how many messages it moved, and watches the servers meanwhile.
func (t *trial) measure(ctx context.Context, work func() (int64, error)) (figures, error) {
	var pids []int
	if t.server != nil {
		pids = t.server.pids()
	}
	if t.profile && t.system.name == ours {
		defer t.startProfiles(ctx)()
	}
	before, serverErr := footprintOf(pids...)
	clientBefore, clientErr := footprintOf(os.Getpid())
	if err := errors.Join(serverErr, clientErr); err != nil {
		return nil, err
	}
	stop, peaks := make(chan struct{}), make(chan footprint)
	go func() { peaks <- watchMemory(pids, before, stop) }()

	began := time.Now()
	messages, err := work()
	took := time.Since(began)

	after, serverErr := footprintOf(pids...)
	clientAfter, clientErr := footprintOf(os.Getpid())
	close(stop)
	peak := <-peaks
	if err := errors.Join(err, serverErr, clientErr); err != nil {
		return nil, err
	} else if messages == 0 {
		return nil, errors.New("no message was moved")
	}
	n := float64(messages)
	measured := figures{count: n, seconds: took.Seconds(), rate: n / took.Seconds(), clientCPU: (clientAfter.cpuSeconds - clientBefore.cpuSeconds) * 1e6 / n}
	if len(pids) > 0 {
		measured[serverCPU] = (after.cpuSeconds - before.cpuSeconds) * 1e6 / n
		measured[anonymous] = float64(max(peak.anonymous, after.anonymous)) / 1e6
		measured[resident] = float64(max(peak.resident, after.resident)) / 1e6
	}
	return measured, nil
}

func watchMemory(pids []int, peak footprint, stop <-chan struct{}) footprint {
	for tick := time.Tick(sampleInterval); ; {
		select {
		case <-stop:
			return peak
		case <-tick:
			now, _ := footprintOf(pids...) // measure notices a server that has ended
			peak.anonymous, peak.resident = max(peak.anonymous, now.anonymous), max(peak.resident, now.resident)
		}
	}
}

// cpuModel stands in for procfs's own parser, which builds only on Linux.
var cpuModel = regexp.MustCompile(`(?m)^model name\s*: (.+)$`)

func describeMachine() string {
	text := fmt.Sprintf("%d cores", runtime.NumCPU())
	if cpus, err := os.ReadFile("/proc/cpuinfo"); err == nil {
		if model := cpuModel.FindSubmatch(cpus); model != nil {
			text += " of " + string(model[1])
		}
	}
	if fs, err := procfs.NewDefaultFS(); err == nil {
		if memory, err := fs.Meminfo(); err == nil && memory.MemTotalBytes != nil {
			text += fmt.Sprintf(", %.0f GiB of memory", float64(*memory.MemTotalBytes)/(1<<30))
		}
	}
	if release, err := os.ReadFile("/proc/sys/kernel/osrelease"); err == nil {
		text += ", Linux " + strings.TrimSpace(string(release))
	}
	return text + ", " + runtime.Version()
}
