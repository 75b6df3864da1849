package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/prometheus/procfs"

	"github.com/geminga-mq/geminga/testbed/internal/process"
)

const sampleEvery = 10 * time.Millisecond

var serving = regexp.MustCompile(`serves clients at pulsar://(\S+) and the admin API at (\S+)\n`)

// usage is a process's memory. What is resident but not anonymous is mapped files: the program, and page cache.
type usage struct{ anonymous, resident int64 }

// node is a running `geminga standalone`.
type node struct {
	process       *process.Process
	logFile       string
	address, http string
	peak          chan usage    // gets one value, when the process has ended
	overBudget    chan struct{} // closed once the node has taken more than its budget

	mu      sync.Mutex
	closers []func()
}

func startNode(ctx context.Context, geminga, dir string, budget int64) (*node, error) {
	if err := os.Mkdir(dir, 0o700); err != nil {
		return nil, err
	}
	log, err := os.Create(filepath.Join(dir, "node.log"))
	if err != nil {
		return nil, err
	}
	defer log.Close()
	cmd := exec.Command(geminga, "standalone", "--dir", filepath.Join(dir, "data"), "--pulsar-port", "0", "--http-port", "0",
		"--set", fmt.Sprint("memoryBudget=", budget))
	cmd.Stdout, cmd.Stderr = log, log
	cmd.Env = []string{} // neither GEMINGA_* nor GOMEMLIMIT of the caller's
	n := &node{logFile: log.Name(), peak: make(chan usage, 1), overBudget: make(chan struct{})}
	n.process, err = process.Start(cmd)
	if err != nil {
		return nil, err
	}
	go n.watch(budget)
	err = until(ctx, func() (bool, error) {
		if doors := serving.FindStringSubmatch(n.log()); doors != nil {
			n.address, n.http = doors[1], doors[2]
		} else if !n.process.Alive() {
			return false, fmt.Errorf("the node did not start: %s", n.log())
		}
		return n.http != "", nil
	})
	if err != nil {
		n.process.Kill()
		return nil, err
	}
	return n, nil
}

func (n *node) log() string {
	text, _ := os.ReadFile(n.logFile) // it only adds detail
	return string(text)
}

func (n *node) watch(budget int64) {
	var peak usage
	tell := sync.OnceFunc(func() { close(n.overBudget) })
	for ; n.process.Alive(); time.Sleep(sampleEvery) {
		if p, err := procfs.NewProc(n.process.PID()); err == nil {
			status, _ := p.NewStatus() // stop notices if there never was one
			peak = usage{max(peak.anonymous, int64(status.RssAnon)), max(peak.resident, int64(status.VmHWM))}
		}
		if peak.anonymous > budget {
			tell()
		}
	}
	n.peak <- peak
}

// atEnd has something closed when the scenario is over.
func (n *node) atEnd(closer func()) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.closers = append(n.closers, closer)
}

func (n *node) stop() (usage, error) {
	for _, closer := range slices.Backward(n.closers) {
		closer()
	}
	err := n.process.Stop(time.Minute)
	peak := <-n.peak
	if err != nil {
		return peak, fmt.Errorf("the node ended badly: %w", err)
	} else if peak.anonymous == 0 {
		return peak, errors.New("the node's memory could not be read: that needs Linux's /proc")
	}
	return peak, nil
}

// call makes an HTTP call with a JSON body, which may be empty.
func (n *node) call(ctx context.Context, method, path, body string) ([]byte, error) {
	request, err := http.NewRequestWithContext(ctx, method, n.http+path, strings.NewReader(body))
	if err != nil {
		return nil, err
	}
	request.Header.Set("Content-Type", "application/json")
	request.Close = true // an idle connection would look like a leak
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	answer, err := io.ReadAll(response.Body)
	if err == nil && response.StatusCode >= http.StatusMultipleChoices {
		err = fmt.Errorf("%s %s: %s %s", method, path, response.Status, answer)
	}
	return answer, err
}

// metrics returns the values of some metrics that have one series each.
func (n *node) metrics(ctx context.Context, names ...string) ([]int64, error) {
	page, err := n.call(ctx, http.MethodGet, "/metrics", "")
	if err != nil {
		return nil, err
	}
	values := make([]int64, len(names))
	for i, name := range names {
		found := regexp.MustCompile(`(?m)^` + name + `(?:\{.*\})? (\S+)$`).FindSubmatch(page)
		if found == nil {
			return nil, fmt.Errorf("the node has no metric %s", name)
		}
		value, err := strconv.ParseFloat(string(found[1]), 64)
		if err != nil || math.IsNaN(value) {
			return nil, fmt.Errorf("the metric %s is %s", name, found[1])
		}
		values[i] = int64(value)
	}
	return values, nil
}

// until asks again and again, until the answer is yes or an error.
func until(ctx context.Context, done func() (bool, error)) error {
	for pause := 10 * time.Millisecond; ; pause = min(2*pause, 500*time.Millisecond) {
		if ok, err := done(); ok || err != nil {
			return err
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(pause):
		}
	}
}
