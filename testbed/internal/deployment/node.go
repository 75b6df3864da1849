package deployment

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/geminga-mq/geminga/testbed/internal/ports"
	"github.com/geminga-mq/geminga/testbed/internal/process"
)

const (
	startTimeout = time.Minute
	stopGrace    = 20 * time.Second
	pollInterval = 10 * time.Millisecond
)

// loopback ignores proxy variables and keeps no connection that could hold up a node's stop.
var loopback = &http.Client{Transport: &http.Transport{DisableKeepAlives: true}}

type nodePorts struct{ pulsar, http, node, geo int }

func (p nodePorts) free() error {
	for _, port := range []int{p.pulsar, p.http, p.node, p.geo} {
		if err := ports.Free(port); err != nil {
			return err
		}
	}
	return nil
}

// node is one `geminga serve`, running or not.
type node struct {
	name, region, dir string
	data, binary      string
	direct            bool
	block             *ports.Block
	ports             nodePorts
	run               *run // the latest; nil before the first
	// blank is set until the node has served with the data that it has now.
	blank atomic.Bool
}

// run is one life of a node's process.
type run struct {
	*process.Process
	logStart int64
	// meantToLive is set from when its start has succeeded until the testbed ends it.
	meantToLive atomic.Bool
}

func (n *node) configPath() string { return filepath.Join(n.dir, "geminga.yaml") }
func (n *node) dataDir() string    { return n.data }
func (n *node) logPath() string    { return filepath.Join(n.dir, "geminga.log") }
func (n *node) pulsarURL() string  { return "pulsar://" + ports.Address(n.ports.pulsar) }
func (n *node) httpURL() string    { return "http://" + ports.Address(n.ports.http) }
func (n *node) alive() bool        { return n.run != nil && n.run.Alive() }

// advertised is where the other nodes of the region dial this one: as a rule, a proxy.
func (n *node) advertised() string {
	if n.direct {
		return ports.Address(n.ports.node)
	}
	return n.block.Listener().Addr().String()
}

func (n *node) spawn(env []string) error {
	log, err := os.OpenFile(n.logPath(), os.O_CREATE|os.O_WRONLY|os.O_APPEND, 0o644)
	if err != nil {
		return err
	}
	defer log.Close()
	logStart, err := log.Seek(0, io.SeekEnd)
	if err != nil {
		return err
	}
	cmd := exec.Command(n.binary, "serve", "--config", n.configPath())
	cmd.Env = append(slices.DeleteFunc(os.Environ(), overridesLayout), env...)
	cmd.Stdout, cmd.Stderr = log, log
	p, err := process.Start(cmd)
	if err != nil {
		return err
	}
	n.run = &run{Process: p, logStart: logStart}
	return nil
}

// overridesLayout reports whether a variable could give every node the same name, folder or port.
// Those that only tune a node are passed on.
func overridesLayout(variable string) bool {
	rest, ours := strings.CutPrefix(variable, "GEMINGA_")
	section, _, _ := strings.Cut(rest, "_")
	return ours && !slices.Contains([]string{"LOG", "METRICS", "STORAGE", "BROKER", "METADATA", "MEMORY"}, section)
}

// await polls until a run reaches a state.
func (n *node) await(ctx context.Context, r *run, reached func(context.Context) bool) error {
	for !reached(ctx) {
		select {
		case <-r.Ended():
			return fmt.Errorf("%s did not start: %s", n.name, n.causeOfEnd(r))
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-time.After(pollInterval):
		}
	}
	return nil
}

// listening holds from early in a node's start, before it looks for the others.
func (n *node) listening(ctx context.Context) bool {
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", ports.Address(n.ports.http))
	return err == nil && conn.Close() == nil
}

func (n *node) healthy(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, n.httpURL()+"/admin/v2/brokers/ready", nil)
	if err != nil {
		return false
	}
	response, err := loopback.Do(request)
	if err != nil {
		return false
	}
	response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return false
	}
	n.blank.Store(false)
	return true
}

// causeOfEnd gives the sentence with which a run ended or, if it left none, how it ended.
func (n *node) causeOfEnd(r *run) string {
	if text, err := os.ReadFile(n.logPath()); err == nil && int64(len(text)) > r.logStart {
		text = bytes.TrimSpace(text[r.logStart:])
		if sentence, ok := bytes.CutPrefix(text[bytes.LastIndexByte(text, '\n')+1:], []byte("geminga: ")); ok {
			return string(sentence)
		}
	}
	if err := r.Outcome(); err != nil {
		return fmt.Sprintf("%v; see %s", err, n.logPath())
	}
	return "it was told to stop"
}

func (n *node) kill() error {
	if n.alive() {
		n.run.meantToLive.Store(false)
		n.run.Kill()
	}
	return nil
}

func (n *node) stop() error {
	if !n.alive() {
		return nil
	}
	n.run.meantToLive.Store(false)
	if err := n.run.Stop(stopGrace); err != nil {
		return fmt.Errorf("%s did not stop cleanly (%w); see %s", n.name, err, n.logPath())
	}
	return nil
}

func (n *node) pause() error {
	if !n.alive() {
		return fmt.Errorf("%s is not running", n.name)
	}
	if err := n.run.Pause(); err != nil {
		return fmt.Errorf("cannot pause %s: %w", n.name, err)
	}
	return nil
}

func (n *node) resume() error {
	if !n.alive() {
		return fmt.Errorf("%s is not running", n.name)
	}
	n.run.Resume()
	return nil
}
