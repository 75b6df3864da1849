package main

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/wire"
	"github.com/geminga-mq/geminga/internal/wire/pb"
)

const (
	probeTimeout = 5 * time.Second
	maxProbeBody = 1 << 20
)

// probe fails at once if no node is at the address, where the client would go on trying in silence.
func (s *nodeClient) probe(ctx context.Context) error {
	address, err := s.address()
	if err != nil {
		return err
	}
	if err := s.load(); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, min(probeTimeout, time.Duration(s.timeout)))
	defer cancel()
	if isHTTP(address) {
		err = s.probeHTTP(ctx, address)
	} else {
		err = s.probePulsar(ctx, address)
	}
	var (
		network   *net.OpError
		untrusted *tls.CertificateVerificationError
	)
	switch {
	case errors.Is(err, context.DeadlineExceeded), errors.Is(err, os.ErrDeadlineExceeded):
		return fmt.Errorf("%s does not answer; check the node, or name another with --url", address)
	case errors.Is(err, context.Canceled):
		return errInterrupted
	case errors.As(err, &untrusted):
		return fmt.Errorf("the certificate of %s is not trusted (%w); name its CA with --tls-ca, and its host as the certificate does", address, untrusted.Err)
	case errors.As(err, &network) && network.Op == "remote error":
		return fmt.Errorf("%s refused the TLS connection (%w); check the port, and any --tls-cert", address, network.Err)
	case errors.As(err, &network) && network.Op == "dial":
		return fmt.Errorf("cannot reach %s (%w); start a node, or name another with --url", address, cmp.Or(errors.Unwrap(network.Err), network.Err))
	}
	return err
}

func isHTTP(address *url.URL) bool { return strings.HasPrefix(address.Scheme, "http") }

func (s *nodeClient) probeHTTP(ctx context.Context, address *url.URL) error {
	status, body, err := s.call(ctx, http.MethodGet, address, "admin/v2/brokers/health")
	switch {
	case errors.Is(err, http.ErrSchemeMismatch):
		return fmt.Errorf("%s has no TLS; write http://%s", address, address.Host)
	case err != nil && s.httpOnly:
		return fmt.Errorf("%s does not speak HTTP (%w); give --url a node's HTTP port, such as 8080 or 8443", address, err)
	case err != nil:
		return fmt.Errorf("%s does not speak HTTP (%w); if it is a node's client port, write pulsar://%s", address, err, address.Host)
	case status == http.StatusBadRequest && bytes.Contains(body, []byte("HTTPS server")):
		return fmt.Errorf("%s needs TLS; write https://%s", address, address.Host)
	case status == http.StatusNotFound:
		return fmt.Errorf("%s is some other web server; name a node with --url", address)
	}
	return nil
}

func (s *nodeClient) probePulsar(ctx context.Context, address *url.URL) error {
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", address.Host)
	if err != nil {
		return err
	}
	defer conn.Close()
	if address.Scheme == "pulsar+ssl" {
		config := s.tls.Clone()
		config.ServerName = address.Hostname()
		conn = tls.Client(conn, config)
	}
	defer context.AfterFunc(ctx, func() { _ = conn.SetDeadline(time.Now()) })()
	// The line end in the name makes a web server answer, where it would wait for the rest of a request.
	hello := &pb.Connect{ClientVersion: new("geminga probe\n")}
	hello.Method, hello.Secret = s.connectAuth()
	_, err = conn.Write(wire.AppendFrame(nil, pb.Kind_CONNECT, hello, nil))
	answer := make([]byte, 4)
	if err == nil {
		_, err = io.ReadFull(conn, answer)
	}
	switch {
	case errors.As(err, new(tls.RecordHeaderError)):
		return fmt.Errorf("%s has no TLS; write pulsar://%s", address, address.Host)
	case errors.Is(err, io.EOF) && address.Scheme == "pulsar":
		return fmt.Errorf("%s does not speak Pulsar's protocol; if it is a TLS port, write pulsar+ssl://%s", address, address.Host)
	case err != nil:
		return fmt.Errorf("%s does not speak Pulsar's protocol: %w", address, err)
	case string(answer) == "HTTP" && address.Scheme == "pulsar+ssl":
		return fmt.Errorf("%s is an HTTPS port; write https://%s", address, address.Host)
	case string(answer) == "HTTP":
		return fmt.Errorf("%s is an HTTP port; write http://%s", address, address.Host)
	}
	// The client would take a refusal of its credentials for a reason to try again.
	var failure pb.Failure
	frame, err := wire.NewReader(io.MultiReader(bytes.NewReader(answer), conn), maxProbeBody).Next()
	if err == nil && frame.Kind == pb.Kind_ERROR && frame.Decode(&failure) == nil {
		return fmt.Errorf("%s refused the connection: %s", address, withAdvice(failure.GetReason()))
	}
	return nil
}

func (s *nodeClient) call(ctx context.Context, method string, address *url.URL, path string) (status int, body []byte, err error) {
	request, err := http.NewRequestWithContext(ctx, method, address.JoinPath(path).String(), nil)
	if err != nil {
		return 0, nil, err
	}
	status, _, body, err = s.do(request, maxProbeBody)
	return status, body, err
}

// do makes a request with the user's credentials, and reads at most limit bytes of the answer.
func (s *nodeClient) do(request *http.Request, limit int64) (status int, header http.Header, body []byte, err error) {
	response, err := s.send(request)
	if err != nil {
		return 0, nil, nil, errors.Unwrap(err) // without the URL
	}
	defer response.Body.Close()
	body, err = io.ReadAll(io.LimitReader(response.Body, limit))
	return response.StatusCode, response.Header, body, err
}

// checkRegions refuses a region that the topic is not copied to, which the protocol would accept and
// copy nothing to. It passes if the lists cannot be had: the binary protocol has no way to ask for them.
func (s *nodeClient) checkRegions(ctx context.Context, topic string, regions []string) error {
	address, err := s.address()
	if err != nil || len(regions) == 0 || !isHTTP(address) {
		return err
	}
	name, err := names.ParseTopic(topic)
	if err != nil {
		return err
	}
	var statuses []struct{ Name, State string }
	var replication []string
	if cmp.Or(
		s.callAdmin(ctx, http.MethodGet, "geminga/v1/regions", &statuses),
		s.callAdmin(ctx, http.MethodGet, "admin/v2/namespaces/"+name.Namespace.Path()+"/replication", &replication),
	) != nil {
		return nil
	}
	var known []string
	var home string
	for _, status := range statuses {
		known = append(known, status.Name)
		if status.State == "local" {
			home = status.Name
		}
	}
	for _, region := range regions {
		if !slices.Contains(known, region) {
			return usagef("there is no region %q; the regions are %s", region, strings.Join(known, ", "))
		}
		if region != home && (!slices.Contains(replication, region) || !slices.Contains(replication, home)) {
			return fmt.Errorf("the namespace %s is not replicated from %s to %s", name.Namespace, home, region)
		}
	}
	return nil
}
