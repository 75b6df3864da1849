package main

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"slices"
	"strings"
	"time"

	"github.com/geminga-mq/geminga/testbed/internal/ports"
	"github.com/geminga-mq/geminga/testbed/internal/process"
)

const (
	// A shard has its network to itself, so its first server is where Pulsar's would be.
	pulsarURL = "pulsar://localhost:6650"
	httpURL   = "http://localhost:8080"

	startTimeout = 4 * time.Minute
	stopGrace    = time.Minute
)

var loopback = &http.Client{Transport: &http.Transport{DisableKeepAlives: true}, Timeout: time.Minute}

// A server is a process that runs until its shard ends.
type server struct {
	*process.Process
	log     string
	foreign bool // it is not Geminga, so how it stops is not judged
}

// startStandalone starts `geminga standalone` on empty data, with the given configuration file's text.
// That must leave the plain HTTP port open.
func (s *shard) startStandalone(ctx context.Context, configuration string) error {
	if err := os.WriteFile(s.path("geminga.yaml"), []byte(configuration), 0o644); err != nil {
		return err
	}
	healthy := func() bool { return call(ctx, http.MethodGet, "/admin/v2/brokers/health", "", "") == nil }
	return s.startServer(ctx, healthy, "standalone", "--dir", s.path("data"), "--config", s.path("geminga.yaml"))
}

// startServer runs geminga with the given arguments, and waits until it is ready.
func (s *shard) startServer(ctx context.Context, ready func() bool, args ...string) error {
	if !slices.ContainsFunc(s.servers, func(earlier *server) bool { return !earlier.foreign }) {
		if err := s.ensureFree(6650, 6651, 8080, 8081, 8443); err != nil {
			return err
		}
	}
	return s.serve(ctx, new(server), exec.Command(s.Geminga, args...), ready)
}

// ensureFree keeps tests that have no network of their own from reaching somebody's broker, and changing it.
func (s *shard) ensureFree(wanted ...int) error {
	if s.Isolated {
		return nil
	}
	for _, port := range wanted {
		if err := ports.Free(port); err != nil {
			return err
		}
	}
	return nil
}

func (s *shard) serve(ctx context.Context, started *server, cmd *exec.Cmd, ready func() bool) error {
	name := fmt.Sprint("server-", len(s.servers)+1)
	child, err := s.spawn(name, cmd)
	if err != nil {
		return err
	}
	started.Process, started.log = child, s.path(name+".log")
	s.servers = append(s.servers, started)

	ctx, cancel := context.WithTimeoutCause(ctx, startTimeout, fmt.Errorf("%s did not serve within %v; see %s", name, startTimeout, started.log))
	defer cancel()
	for !ready() {
		select {
		case <-child.Ended():
			return fmt.Errorf("%s did not start", name)
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-time.After(50 * time.Millisecond):
		}
	}
	return nil
}

// stop returns an error if the server had ended by itself, or does not stop cleanly.
func (s *server) stop() error {
	if s.foreign && s.Alive() {
		s.Kill()
		return nil
	}
	if err := s.Stop(stopGrace); err != nil {
		log, _ := os.ReadFile(s.log) // it only adds detail
		return fmt.Errorf("a server ended badly (%w); %s ends:\n%s", err, s.log, lastLines(string(log), 20))
	}
	return nil
}

// call makes an admin call to the shard's first server. The token and the JSON body may be empty.
func call(ctx context.Context, method, path, token, body string) error {
	return callAt(ctx, httpURL, method, path, token, body)
}

func callAt(ctx context.Context, server, method, path, token, body string) error {
	request, err := http.NewRequestWithContext(ctx, method, server+path, strings.NewReader(body))
	if err != nil {
		return err
	}
	request.Header.Set("Content-Type", "application/json")
	if token != "" {
		request.Header.Set("Authorization", "Bearer "+token)
	}
	response, err := loopback.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode >= http.StatusMultipleChoices {
		reason, _ := io.ReadAll(response.Body) // it only adds detail
		return fmt.Errorf("%s %s: %s %s", method, path, response.Status, reason)
	}
	return nil
}
