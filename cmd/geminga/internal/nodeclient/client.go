// Package nodeclient calls a node on behalf of a command, through the admin API or with the stock Pulsar client.
//
// A [Client] holds the flags that name the node and the caller. A command probes the node first, so that a wrong
// address fails at once. Every error is one sentence that says what to do next.
package nodeclient

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"net/url"
	"os"
	"strings"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"
	"github.com/apache/pulsar-client-go/pulsar/log"
	"github.com/spf13/cobra"

	"github.com/geminga-mq/geminga/cmd/geminga/internal/cli"
	"github.com/geminga-mq/geminga/internal/config"
)

const (
	// DefaultURL is the node that a command calls unless it is told of another.
	DefaultURL   = "http://localhost:8080"
	closeTimeout = 2 * time.Second
)

var defaultPorts = map[string]string{"http": "80", "https": "443", "pulsar": "6650", "pulsar+ssl": "6651"}

// Client calls a node on behalf of a command. It holds the flags that name the node and the caller.
type Client struct {
	credentials
	URL     string
	Timeout config.Duration
	// httpOnly says that the command cannot use a client port.
	httpOnly bool
}

// Register adds the flags that name the node and the caller to a command.
func (c *Client) Register(cmd *cobra.Command) {
	c.Timeout = config.Duration(30 * time.Second)
	flags := cmd.Flags()
	flags.StringVar(&c.URL, "url", "", "a node's http(s):// or pulsar(+ssl):// `address` (default $GEMINGA_URL, or "+DefaultURL+")")
	c.credentials.register(cmd)
	flags.Var(&c.Timeout, "timeout", "how long to wait for each answer from the server")
}

// Address is the node's, with its scheme and port.
func (c *Client) Address() (*url.URL, error) {
	given := strings.TrimSpace(cmp.Or(c.URL, os.Getenv("GEMINGA_URL"), DefaultURL))
	text := given
	if !strings.Contains(text, "://") {
		text = "http://" + text
	}
	u, err := url.Parse(text)
	if err != nil || u.Hostname() == "" || defaultPorts[u.Scheme] == "" || strings.Trim(u.Path, "/") != "" {
		return nil, cli.Usagef("%q is no node's address; write http://host:port or pulsar://host:port", given)
	}
	return &url.URL{Scheme: u.Scheme, Host: net.JoinHostPort(u.Hostname(), cmp.Or(u.Port(), defaultPorts[u.Scheme]))}, nil
}

// Connect returns a client for a node that answers. Call Disconnect when done with it.
func (c *Client) Connect(ctx context.Context) (pulsar.Client, error) {
	return c.ConnectWithLogger(ctx, log.DefaultNopLogger())
}

// ConnectWithLogger is Connect for a command that reads the client's log.
func (c *Client) ConnectWithLogger(ctx context.Context, logger log.Logger) (pulsar.Client, error) {
	address, err := c.Address()
	if err != nil {
		return nil, err
	}
	if c.Timeout == 0 {
		return nil, cli.Usagef("--timeout must be more than 0")
	}
	if err := c.Probe(ctx); err != nil {
		return nil, err
	}
	options := pulsar.ClientOptions{
		URL:               address.String(),
		ConnectionTimeout: ProbeTimeout,
		OperationTimeout:  time.Duration(c.Timeout),
		Logger:            logger,
	}
	if err := c.Apply(&options); err != nil {
		return nil, err
	}
	return pulsar.NewClient(options)
}

// Disconnect closes a client, but does not wait long for a node that has gone.
func Disconnect(client pulsar.Client) {
	_, _ = CallWithTimeout(context.Background(), closeTimeout, func() (any, error) { client.Close(); return nil, nil })
}

// CallWithTimeout adds a deadline and cancellation to a call of the Pulsar client, which takes no context.
func CallWithTimeout[T any](ctx context.Context, timeout time.Duration, call func() (T, error)) (T, error) {
	deadline := time.Now().Add(timeout)
	// The client tries a refused lookup again for just as long, and only then gives the server's words.
	waiting, cancel := context.WithDeadline(ctx, deadline.Add(timeout/20))
	defer cancel()
	value, err := cli.Await(waiting, call)
	if err != nil && ctx.Err() == nil && !time.Now().Before(deadline) && !FromServer(err) {
		err = fmt.Errorf("no answer came within %v", timeout)
	}
	return value, err
}
