package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/url"
	"os"
	"regexp"
	"strings"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"
	"github.com/apache/pulsar-client-go/pulsar/log"
	"github.com/spf13/cobra"

	"github.com/geminga-mq/geminga/internal/config"
	"github.com/geminga-mq/geminga/internal/names"
)

const (
	defaultURL   = "http://localhost:8080"
	closeTimeout = 2 * time.Second
)

var defaultPorts = map[string]string{"http": "80", "https": "443", "pulsar": "6650", "pulsar+ssl": "6651"}

// nodeClient calls a node on behalf of a command. It holds the flags that name the node and the caller.
type nodeClient struct {
	credentials
	url     string
	timeout config.Duration
	// httpOnly says that the command cannot use a client port.
	httpOnly bool
}

func (s *nodeClient) register(cmd *cobra.Command) {
	s.timeout = config.Duration(30 * time.Second)
	flags := cmd.Flags()
	flags.StringVar(&s.url, "url", "", "a node's http(s):// or pulsar(+ssl):// `address` (default $GEMINGA_URL, or "+defaultURL+")")
	s.credentials.register(cmd)
	flags.Var(&s.timeout, "timeout", "how long to wait for each answer from the server")
}

func (s *nodeClient) address() (*url.URL, error) {
	given := strings.TrimSpace(cmp.Or(s.url, os.Getenv("GEMINGA_URL"), defaultURL))
	text := given
	if !strings.Contains(text, "://") {
		text = "http://" + text
	}
	u, err := url.Parse(text)
	if err != nil || u.Hostname() == "" || defaultPorts[u.Scheme] == "" || strings.Trim(u.Path, "/") != "" {
		return nil, usagef("%q is no node's address; write http://host:port or pulsar://host:port", given)
	}
	return &url.URL{Scheme: u.Scheme, Host: net.JoinHostPort(u.Hostname(), cmp.Or(u.Port(), defaultPorts[u.Scheme]))}, nil
}

// connect returns a client for a node that answers. Call disconnect when done with it.
func (s *nodeClient) connect(ctx context.Context) (pulsar.Client, error) {
	return s.connectWithLogger(ctx, log.DefaultNopLogger())
}

func (s *nodeClient) connectWithLogger(ctx context.Context, logger log.Logger) (pulsar.Client, error) {
	address, err := s.address()
	if err != nil {
		return nil, err
	}
	if s.timeout == 0 {
		return nil, usagef("--timeout must be more than 0")
	}
	if err := s.probe(ctx); err != nil {
		return nil, err
	}
	options := pulsar.ClientOptions{
		URL:               address.String(),
		ConnectionTimeout: probeTimeout,
		OperationTimeout:  time.Duration(s.timeout),
		Logger:            logger,
	}
	if err := s.apply(&options); err != nil {
		return nil, err
	}
	return pulsar.NewClient(options)
}

// disconnect closes a client, but does not wait long for a node that has gone.
func disconnect(client pulsar.Client) {
	_, _ = callWithTimeout(context.Background(), closeTimeout, func() (any, error) { client.Close(); return nil, nil })
}

// callWithTimeout adds a deadline and cancellation to a call of the Pulsar client, which takes no context. A call that
// is abandoned ends with the program.
func callWithTimeout[T any](ctx context.Context, timeout time.Duration, call func() (T, error)) (none T, err error) {
	type result struct {
		value T
		err   error
	}
	done := make(chan result, 1)
	go func() {
		value, err := call()
		done <- result{value, err}
	}()
	select {
	case r := <-done:
		return r.value, r.err
	case <-time.After(timeout):
		// The client tries a refused lookup again for just as long, and only then gives the server's words.
		select {
		case r := <-done:
			if r.err == nil || clientWrapping.MatchString(r.err.Error()) {
				return r.value, r.err
			}
		case <-time.After(timeout / 20):
		}
		return none, fmt.Errorf("no answer came within %v", timeout)
	case <-ctx.Done():
		return none, errInterrupted
	}
}

var errInterrupted = errors.New("interrupted")

// clientWrapping matches what the client puts before the server's own words.
var clientWrapping = regexp.MustCompile(`(?s)^.*?(?:server error: \w+: |Code: \d+, Reason: )`)

// serverReason gives the server's words from an error of the client.
func serverReason(err error) string {
	text := clientWrapping.ReplaceAllString(err.Error(), "")
	if text == "TopicNotFound" { // from a lookup, the client keeps only the code
		return "the topic or its namespace does not exist"
	}
	if text == `parse "": empty url` { // a lookup had no address of the kind that the client wanted
		return "the broker takes clients only with TLS, or only without; change the scheme and port of --url"
	}
	var body struct{ Reason string }
	if json.Unmarshal([]byte(text), &body) == nil && body.Reason != "" {
		return body.Reason
	}
	return text
}

// topicArgument returns the full name of the topic that is a command's only argument.
func topicArgument(cmd *cobra.Command, args []string) (string, error) {
	if len(args) != 1 {
		return "", usagef("%s takes one topic; see `%s --help`", cmd.Name(), cmd.CommandPath())
	}
	topic, err := names.ParseTopic(args[0])
	if err != nil {
		return "", usageError{err}
	}
	return topic.String(), nil
}
