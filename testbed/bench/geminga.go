package main

import (
	"context"
	"crypto/sha256"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"

	"github.com/geminga-mq/geminga/testbed/internal/deployment"
	"github.com/geminga-mq/geminga/testbed/internal/ports"
)

var regionNames = []string{"east", "west", "south"}

func installGeminga(ctx context.Context, o options) (binary, build string, err error) {
	if o.geminga == "" {
		binary, err = buildGo(ctx, o, "geminga", "github.com/geminga-mq/geminga/cmd/geminga")
	} else if binary, err = exec.LookPath(o.geminga); err == nil {
		binary, err = filepath.Abs(binary)
	}
	if err != nil {
		return "", "", err
	}
	content, err := os.ReadFile(binary)
	if err != nil {
		return "", "", err
	}
	version, err := output(ctx, binary, "version")
	return binary, fmt.Sprintf("%s, SHA-256 %.4x", version, sha256.Sum256(content)), err
}

// gemingaServer is a deployment with default settings.
type gemingaServer struct {
	pulsarAPI
	deployment *deployment.Deployment
	names      []string // of the regions
}

func startGeminga(ctx context.Context, binary, dir string, s shape) (server, error) {
	g := &gemingaServer{pulsarAPI: pulsarAPI{namespace: "public/default"}, names: regionNames[:s.regions]}
	if s.regions > 1 {
		g.namespace = "public/global"
	}
	options := deployment.Options{
		Binary: binary, Dir: dir, Regions: g.names, Nodes: &s.nodes, BasePort: new(0), RTT: s.rtt, Direct: true, Warnings: os.Stderr,
	}
	if s.tls {
		block, err := ports.ClaimAny()
		if err != nil {
			return nil, err
		}
		defer block.Release()
		if _, err := output(ctx, binary, "init", "--regions", g.names[0], "--dir", filepath.Join(dir, "secrets")); err != nil {
			return nil, err
		}
		file := func(name string) string { return filepath.Join(dir, "secrets", g.names[0]+"-1", name) }
		g.authority = file("ca.pem")
		options.PulsarTLS, options.HTTPS = ports.Address(block.First), ports.Address(block.First+1)
		options.Env = []string{
			"GEMINGA_TLS_CERT=" + file("cert.pem"), "GEMINGA_TLS_KEY=" + file("key.pem"), "GEMINGA_TLS_CA=" + g.authority,
		}
	}
	if s.setting != "" {
		options.Env = append(options.Env, s.setting)
	}
	var err error
	g.deployment, err = deployment.Start(ctx, options)
	if err != nil {
		return nil, err
	}
	for _, nodes := range g.deployment.Regions() {
		g.regions = append(g.regions, pulsarRegion{brokerURL: nodes[0].Pulsar, adminURL: nodes[0].HTTP})
	}
	if s.tls {
		g.regions[0].brokerURL = "pulsar+ssl://" + options.PulsarTLS
	}
	if err := g.connect(); err != nil {
		g.close()
		return nil, err
	}
	return g, nil
}

func (g *gemingaServer) inject(ctx context.Context, verb string, targets ...string) error {
	_, err := g.deployment.Inject(ctx, deployment.Fault{Verb: verb, Targets: targets})
	return err
}

func (g *gemingaServer) restart(ctx context.Context, between func() error) error {
	g.disconnect()
	if err := g.inject(ctx, "stop", g.names...); err != nil {
		return err
	}
	if err := between(); err != nil {
		return err
	}
	if err := g.inject(ctx, "start", g.names...); err != nil {
		return err
	}
	return g.connect()
}

func (g *gemingaServer) holdBack(ctx context.Context, _ string) (func() error, error) {
	far := g.names[len(g.names)-1]
	return func() error { return g.inject(ctx, "start", far) }, g.inject(ctx, "stop", far)
}

func (g *gemingaServer) nodes() []deployment.Node { return slices.Concat(g.deployment.Regions()...) }

func (g *gemingaServer) pids() (pids []int) {
	for _, node := range g.nodes() {
		pids = append(pids, node.PID)
	}
	return pids
}

func (g *gemingaServer) close() {
	g.disconnect()
	_ = g.inject(context.Background(), "kill", g.names...) // the data is about to be deleted
	_ = g.deployment.Close()
}
