package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"strings"

	"github.com/geminga-mq/geminga/testbed/internal/deployment"
	"github.com/geminga-mq/geminga/testbed/internal/proxy"
)

var (
	javaSingleAddressSuite   = singleAddressSuite("java-relayed", "the Java client", currentJava, "SingleAddress")
	pythonSingleAddressSuite = singleAddressSuite("python-relayed", "the Python client", pythonProgram{}, "single_address")
)

func singleAddressSuite(name, client string, p program, group string) suite {
	var regions *deployment.Deployment
	start := func(ctx context.Context, s *shard) (given settings, err error) {
		regions, err = deployment.Start(ctx, deployment.Options{
			Binary: s.Geminga, Dir: s.path("up"), Regions: []string{"west", "east", "third"}, Small: []string{"east", "third"},
			Nodes: new(3), BasePort: new(0), Direct: true, Env: []string{"GEMINGA_BROKER_SINGLE_ADDRESS=true"}, Warnings: os.Stderr,
		})
		if err != nil {
			return nil, err
		}
		return putBehindBalancers(ctx, s, regions)
	}
	checks := programSuite(name, client+", through one port for each region and through a named listener", p, start, group)
	run := checks.run
	checks.slow, checks.run = true, func(ctx context.Context, s *shard) error {
		err := run(ctx, s)
		if regions != nil {
			err = errors.Join(err, regions.Close())
		}
		return err
	}
	return checks
}

// balancerSource is the address from which the balancers dial, by which a check tells that a client came through one.
var balancerSource = net.IPv4(127, 0, 0, 2)

// listenerConfiguration advertises a default address at which nothing listens.
const listenerConfiguration = `
advertise: {pulsar: "127.0.0.1:6651"}
listeners: [{name: outside, advertise: "pulsar://%s"}]
`

// putBehindBalancers gives each region one port for both protocols, and adds a standalone with a named listener. Only
// west has three nodes. The balancers serve until the shard's process ends.
func putBehindBalancers(ctx context.Context, s *shard, regions *deployment.Deployment) (settings, error) {
	outside, err := proxy.StartBalancer(balancerSource, "127.0.0.1:6650")
	if err != nil {
		return nil, err
	}
	if err := s.startStandalone(ctx, fmt.Sprintf(listenerConfiguration, outside.Address())); err != nil {
		return nil, err
	}
	given := settings{
		"GEMINGA": s.Geminga, "DEPLOYMENT": s.path("up"), "SOURCE": balancerSource.String(),
		"STANDALONE_PULSAR": pulsarURL, "STANDALONE_HTTP": httpURL,
	}
	var all []string
	for _, nodes := range regions.Regions() {
		region := nodes[0].Region
		var targets []string
		for _, n := range nodes {
			targets = append(targets, strings.TrimPrefix(n.Pulsar, "pulsar://"))
		}
		balancer, err := proxy.StartBalancer(balancerSource, targets...)
		if err != nil {
			return nil, err
		}
		pulsar, web := "pulsar://"+balancer.Address(), "http://"+balancer.Address()
		given[strings.ToUpper(region)+"_PULSAR"], given[strings.ToUpper(region)+"_HTTP"] = pulsar, web
		all = append(all, balancer.Address())
		body := fmt.Sprintf(`{"brokerServiceUrl": %q, "serviceUrl": %q}`, pulsar, web)
		if err := callAt(ctx, web, http.MethodPost, "/admin/v2/clusters/"+region, "", body); err != nil {
			return nil, err
		}
	}
	given["ALL_PULSAR"], given["ALL_HTTP"] = "pulsar://"+strings.Join(all, ","), "http://"+strings.Join(all, ",")
	return given, regions.Publish()
}
