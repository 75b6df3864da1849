package main

import (
	"context"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"github.com/geminga-mq/geminga/testbed/internal/ports"
	"github.com/geminga-mq/geminga/testbed/internal/process"
)

const startTimeout = 3 * time.Minute

// output runs a program to its end, and returns what it printed.
func output(ctx context.Context, program string, args ...string) (string, error) {
	text, err := exec.CommandContext(ctx, program, args...).CombinedOutput()
	if err != nil {
		return "", fmt.Errorf("%s: %w\n%s", filepath.Base(program), err, text[max(0, len(text)-4000):])
	}
	return strings.TrimSpace(string(text)), nil
}

// buildGo builds a command of this module, or one that it requires, as a release would be built.
func buildGo(ctx context.Context, o options, name, pkg string) (string, error) {
	binary := filepath.Join(o.cache, name)
	_, err := output(ctx, "go", "build", "-buildvcs=false", "-o", binary, pkg)
	return binary, err
}

// A peerNode is one process of a peer, with a folder and a few ports of its own.
type peerNode struct {
	dir   string
	block *ports.Block
	run   *process.Process
}

type peerNodes []*peerNode

func newPeerNodes(dir string, n int) (nodes peerNodes, err error) {
	for i := range n {
		node := &peerNode{dir: filepath.Join(dir, fmt.Sprint("node-", i+1))}
		if err = os.Mkdir(node.dir, 0o755); err == nil {
			node.block, err = ports.ClaimAny()
		}
		if err != nil {
			nodes.close()
			return nil, err
		}
		nodes = append(nodes, node)
	}
	return nodes, nil
}

func (n *peerNode) port(i int) int          { return n.block.First + i }
func (n *peerNode) address(i int) string    { return ports.Address(n.port(i)) }
func (n *peerNode) path(name string) string { return filepath.Join(n.dir, name) }

func (n *peerNode) configure(lines ...string) (path string, err error) {
	return n.path("server.conf"), os.WriteFile(n.path("server.conf"), []byte(strings.Join(lines, "\n")+"\n"), 0o644)
}

func (n *peerNode) start(program string, args ...string) error {
	log, err := os.OpenFile(n.path("server.log"), os.O_CREATE|os.O_WRONLY|os.O_APPEND, 0o644)
	if err != nil {
		return err
	}
	defer log.Close()
	cmd := exec.Command(program, args...)
	cmd.Dir, cmd.Stdout, cmd.Stderr = n.dir, log, log
	n.run, err = process.Start(cmd)
	return err
}

// awaitListening returns once every node takes connections on its first port, which is the clients'.
func (nodes peerNodes) awaitListening(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, startTimeout)
	defer cancel()
	for _, n := range nodes {
		for {
			conn, err := new(net.Dialer).DialContext(ctx, "tcp", n.address(0))
			if err == nil {
				conn.Close()
				break
			}
			select {
			case <-n.run.Ended():
				return fmt.Errorf("a server ended as it started: %v", n.run.Outcome())
			case <-ctx.Done():
				return fmt.Errorf("a server did not start: %w", err)
			case <-time.After(pollInterval):
			}
		}
	}
	return nil
}

func (nodes peerNodes) pids() (pids []int) {
	for _, n := range nodes {
		pids = append(pids, n.run.PID())
	}
	return pids
}

func (nodes peerNodes) close() {
	for _, n := range nodes {
		if n.run != nil {
			n.run.Kill()
		}
		n.block.Release()
	}
}
