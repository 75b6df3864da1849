package main

import (
	"context"
	"encoding/json"
	"errors"
	"maps"
	"net/http"
	"os"
	"strings"
)

// The servers that our own checks run against.

func plainStandalone(ctx context.Context, s *shard) (settings, error) {
	return settings{"STANDALONE_PULSAR": pulsarURL, "STANDALONE_HTTP": httpURL}, s.startStandalone(ctx, "")
}

// twoRegionsAndTLS has three nodes in each region, and beside them a standalone that wants tokens.
func twoRegionsAndTLS(ctx context.Context, s *shard) (settings, error) {
	given, err := s.startSecured(ctx)
	if err != nil {
		return nil, err
	}
	regions, err := s.startTwoRegions(ctx, "3")
	maps.Copy(given, regions)
	return given, err
}

// regionsForFailover has an address of each kind that leads to west, and to east once the file FRONT_SWITCH exists.
// Beside them are three regions of another deployment, for automatic failover.
func regionsForFailover(ctx context.Context, s *shard) (settings, error) {
	given, err := s.startTwoRegions(ctx, "1")
	if err != nil {
		return nil, err
	}
	three, err := s.startThreeRegions(ctx, "three-regions")
	if err != nil {
		return nil, err
	}
	maps.Copy(given, three)
	given["FRONT_SWITCH"] = s.path("front-to-east")
	for _, kind := range []string{"PULSAR", "HTTP"} {
		given["FRONT_"+kind], err = openFront(given["WEST_"+kind], given["EAST_"+kind], given["FRONT_SWITCH"])
		if err != nil {
			return nil, err
		}
	}
	return given, nil
}

func (s *shard) startTwoRegions(ctx context.Context, nodes string) (settings, error) {
	given, err := s.startRegions(ctx, "up", "--regions", "west,east", "--nodes", nodes)
	given["DEPLOYMENT"] = s.path("up")
	return given, err
}

var threeRegions = []string{"home", "standby", "third"}

// startThreeRegions has them 80 ms apart, and a service URL of each kind that lists them all.
func (s *shard) startThreeRegions(ctx context.Context, dir string) (settings, error) {
	given, err := s.startRegions(ctx, dir, "--regions", strings.Join(threeRegions, ","), "--rtt", "80ms")
	given["THREE_REGIONS"] = s.path(dir)
	for _, kind := range []string{"PULSAR", "HTTP"} {
		var hosts []string
		for _, region := range threeRegions {
			_, host, _ := strings.Cut(given[strings.ToUpper(region)+"_"+kind], "://")
			hosts = append(hosts, host)
		}
		given["ALL_"+kind] = strings.ToLower(kind) + "://" + strings.Join(hosts, ",")
	}
	return given, err
}

func (s *shard) startRegions(ctx context.Context, dir string, flags ...string) (settings, error) {
	var deployment struct {
		Regions map[string][]struct{ Pulsar, HTTP string }
	}
	described := func() bool {
		description, err := os.ReadFile(s.path(dir + "/testbed.json"))
		return err == nil && json.Unmarshal(description, &deployment) == nil
	}
	err := s.startServer(ctx, described, append([]string{"up", "--base-port", "0", "--dir", s.path(dir)}, flags...)...)
	given := settings{"GEMINGA": s.Geminga}
	for region, nodes := range deployment.Regions {
		given[strings.ToUpper(region)+"_PULSAR"], given[strings.ToUpper(region)+"_HTTP"] = nodes[0].Pulsar, nodes[0].HTTP
	}
	return given, err
}

const securedConfiguration = `
listen: {pulsar: "127.0.0.1:6650", pulsarTLS: "127.0.0.1:6651", http: "127.0.0.1:8080", https: "127.0.0.1:8443"}
advertise: {pulsar: "localhost:6650", pulsarTLS: "localhost:6651", http: "localhost:8080", https: "localhost:8443"}
tls:
  clients: {cert: node/cert.pem, key: node/key.pem}
auth:
  tokens: {secretFile: SECRET}
  superusers: [admin]
`

// startSecured has each key or token in a file that is named as its setting is.
func (s *shard) startSecured(ctx context.Context) (settings, error) {
	given := settings{"SECURED_PULSAR": "pulsar+ssl://localhost:6651", "SECURED_HTTP": "https://localhost:8443", "CA": s.path("made/authority/ca.pem")}
	for _, name := range []string{"SECRET", "PRIVATE_KEY", "PUBLIC_KEY", "ADMINS_TOKEN", "TOKEN", "STRANGERS_TOKEN"} {
		given[name] = s.path(name)
	}
	for _, words := range []string{
		"init --dir made",
		"certs node standalone-1 --region standalone --hosts localhost --authority made/authority --output node",
		"tokens create-secret-key --output SECRET",
		"tokens create-key-pair --output-private-key PRIVATE_KEY --output-public-key PUBLIC_KEY", // for encrypting messages
	} {
		if _, err := output(ctx, s.path(""), s.Geminga, strings.Fields(words)...); err != nil {
			return nil, err
		}
	}
	tokens := map[string]string{}
	for name, role := range map[string]string{"ADMINS_TOKEN": "admin", "TOKEN": "clerk", "STRANGERS_TOKEN": "stranger"} {
		token, err := output(ctx, s.path(""), s.Geminga, "tokens", "create", "--subject", role, "--secret-key", "SECRET")
		if err := errors.Join(err, os.WriteFile(given[name], []byte(token), 0o600)); err != nil {
			return nil, err
		}
		tokens[role] = token
	}
	if err := s.startStandalone(ctx, securedConfiguration); err != nil {
		return nil, err
	}
	return given, call(ctx, http.MethodPost, "/admin/v2/namespaces/public/default/permissions/clerk", tokens["admin"], `["produce", "consume"]`)
}
