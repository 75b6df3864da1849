package nodeclient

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
	"strings"
	"time"

	"github.com/geminga-mq/geminga/cmd/geminga/internal/cli"
	"github.com/geminga-mq/geminga/internal/wire"
	"github.com/geminga-mq/geminga/internal/wire/pb"
)

const (
	// ProbeTimeout is how long a node may take to show that it is there.
	ProbeTimeout = 5 * time.Second
	maxProbeBody = 1 << 20
)

// Probe fails at once if no node is at the address, where the client would go on trying in silence.
func (c *Client) Probe(ctx context.Context) error {
	address, err := c.Address()
	switch {
	case err != nil:
		return err
	case c.httpOnly && !isHTTP(address):
		return cli.Usagef("this command needs a node's http:// address, not %s", address)
	case c.Timeout == 0:
		return cli.Usagef("--timeout must be more than 0")
	}
	c.probed = true
	if err := c.load(); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, min(ProbeTimeout, c.Timeout))
	defer cancel()
	if isHTTP(address) {
		err = c.probeHTTP(ctx, address)
	} else {
		err = c.probePulsar(ctx, address)
	}
	network, _ := errors.AsType[*net.OpError](err)
	untrusted, _ := errors.AsType[*tls.CertificateVerificationError](err)
	switch {
	case errors.Is(err, context.DeadlineExceeded), errors.Is(err, os.ErrDeadlineExceeded):
		return fmt.Errorf("%s does not answer; check the node, or name another with --url", address)
	case errors.Is(err, context.Canceled):
		return cli.ErrInterrupted
	case untrusted != nil:
		return fmt.Errorf("the certificate of %s is not trusted (%w); name its CA with --tls-ca, and its host as the certificate does", address, untrusted.Err)
	case network != nil && network.Op == "remote error":
		return fmt.Errorf("%s refused the TLS connection (%w); check the port, and any --tls-cert", address, network.Err)
	case network != nil && network.Op == "dial":
		return fmt.Errorf("cannot reach %s (%w); start a node, or name another with --url", address, cmp.Or(errors.Unwrap(network.Err), network.Err))
	}
	return err
}

func isHTTP(address *url.URL) bool { return strings.HasPrefix(address.Scheme, "http") }

func (c *Client) probeHTTP(ctx context.Context, address *url.URL) error {
	response, err := c.roundTrip(ctx, http.MethodGet, address.String()+"/admin/v2/brokers/health", nil, maxProbeBody)
	switch {
	case errors.Is(err, http.ErrSchemeMismatch):
		return fmt.Errorf("%s has no TLS; write http://%s", address, address.Host)
	case err != nil && c.httpOnly:
		return fmt.Errorf("%s does not speak HTTP (%w); give --url a node's HTTP port, such as 8080 or 8443", address, err)
	case err != nil:
		return fmt.Errorf("%s does not speak HTTP (%w); if it is a node's client port, write pulsar://%s", address, err, address.Host)
	case response.Status == http.StatusBadRequest && bytes.Contains(response.Body, []byte("HTTPS server")):
		return fmt.Errorf("%s needs TLS; write https://%s", address, address.Host)
	case response.Status == http.StatusNotFound:
		return fmt.Errorf("%s is some other web server; name a node with --url", address)
	}
	return nil
}

func (c *Client) probePulsar(ctx context.Context, address *url.URL) error {
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", address.Host)
	if err != nil {
		return err
	}
	defer conn.Close()
	if address.Scheme == "pulsar+ssl" {
		config := c.tls.Clone()
		config.ServerName = address.Hostname()
		conn = tls.Client(conn, config)
	}
	defer context.AfterFunc(ctx, func() { _ = conn.SetDeadline(time.Now()) })()
	// The line end in the name makes a web server answer, where it would wait for the rest of a request.
	hello := &pb.Connect{ClientVersion: new("geminga probe\n")}
	hello.Method, hello.Secret = c.connectAuth()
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
