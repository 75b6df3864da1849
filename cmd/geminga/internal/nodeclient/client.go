// Package nodeclient calls a node on behalf of a command, through the admin API or with the stock Pulsar client.
//
// A [Client] holds the flags that name the node and the caller. The node is probed first, so that a wrong
// address fails at once. Every error is one sentence that says what to do next.
package nodeclient

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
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

	"github.com/apache/pulsar-client-go/pulsar"
	"github.com/apache/pulsar-client-go/pulsar/log"
	"github.com/spf13/cobra"

	"github.com/geminga-mq/geminga/cmd/geminga/internal/cli"
	"github.com/geminga-mq/geminga/internal/names"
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
	URL      string
	Timeout  time.Duration
	httpOnly bool // the command cannot use a client port
	probed   bool
}

// New adds the flags that name the node and the caller to a command.
func New(cmd *cobra.Command) *Client {
	c, flags := new(Client), cmd.Flags()
	flags.StringVar(&c.URL, "url", "", "a node's http(s):// or pulsar(+ssl):// `address` (default $GEMINGA_URL, or "+DefaultURL+")")
	flags.Var(cli.Duration(&c.Timeout, 30*time.Second), "timeout", "how long to wait for each answer from the server")
	flags.StringVar(&c.token, "token", "", "authentication `token` (default $GEMINGA_TOKEN)")
	flags.StringVar(&c.tokenFile, "token-file", "", "`file` that holds the token (default $GEMINGA_TOKEN_FILE)")
	flags.StringVar(&c.user, "user", "", "`name` to sign in with, in place of a token")
	flags.StringVar(&c.passwordFile, "password-file", "", "`file` that holds the password of --user")
	flags.StringVar(&c.ca, "tls-ca", "", "PEM `file` of the authorities to trust (default $GEMINGA_CA_FILE, or the system's)")
	flags.StringVar(&c.cert, "tls-cert", "", "PEM `file` of a client certificate")
	flags.StringVar(&c.key, "tls-key", "", "PEM `file` of its key")
	return c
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
func (c *Client) Connect(ctx context.Context, logger log.Logger) (pulsar.Client, error) {
	if err := c.Probe(ctx); err != nil {
		return nil, err
	}
	address, _ := c.Address() // the probe has checked it
	options := pulsar.ClientOptions{
		URL:               address.String(),
		ConnectionTimeout: ProbeTimeout,
		OperationTimeout:  c.Timeout,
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

const maxResponseBytes = 256 << 20

// NewAdmin is New for a command that needs the admin API. Its first call probes the node, and must be made alone.
func NewAdmin(cmd *cobra.Command) *Client {
	c := New(cmd)
	c.httpOnly = true
	cmd.Flags().Lookup("url").Usage = "a node's http(s):// `address` (default $GEMINGA_URL, or " + DefaultURL + ")"
	return c
}

// ErrUnanswered marks a call that may or may not have been acted on.
var ErrUnanswered = errors.New("did not answer")

type Response struct {
	Status int
	Header http.Header
	Body   []byte
}

// Do calls a route, which may have a query. It sends a body that is not nil as JSON, and returns a refusal as an
// error in the server's words.
func (c *Client) Do(ctx context.Context, method, route string, body any) (response Response, err error) {
	address, err := c.Address()
	if c.httpOnly && !c.probed {
		err = c.Probe(ctx)
	}
	if err != nil {
		return response, err
	}
	var text []byte
	if body != nil {
		if text, err = json.Marshal(body); err != nil {
			return response, err
		}
	}
	ctx, cancel := context.WithTimeout(ctx, c.Timeout)
	defer cancel()
	response, err = c.roundTrip(ctx, method, address.String()+"/"+route, text, maxResponseBytes)
	switch {
	case errors.Is(ctx.Err(), context.Canceled):
		err = cli.ErrInterrupted
	case errors.Is(err, context.DeadlineExceeded):
		err = fmt.Errorf("%s %w in time; check the node, or allow more with --timeout", address, ErrUnanswered)
	case err != nil:
		err = fmt.Errorf("%s %w (%w); check the node, or name another with --url", address, ErrUnanswered, err)
	case response.Status >= http.StatusMultipleChoices:
		err = refusalOf(response.Status, response.Body)
	}
	return response, err
}

// Call is Do, and decodes the answer into each of the results.
func (c *Client) Call(ctx context.Context, method, route string, body any, results ...any) error {
	response, err := c.Do(ctx, method, route, body)
	for _, result := range results {
		if err == nil && json.Unmarshal(response.Body, result) != nil {
			address, _ := c.Address() // Do has checked it
			err = fmt.Errorf("the answer of %s cannot be read; check that --url names a node of this version", address)
		}
	}
	return err
}

func (c *Client) Get(ctx context.Context, route string, results ...any) error {
	return c.Call(ctx, http.MethodGet, route, nil, results...)
}

// roundTrip makes a request with the user's credentials, and reads at most limit bytes of the answer.
func (c *Client) roundTrip(ctx context.Context, method, target string, body []byte, limit int64) (Response, error) {
	request, err := http.NewRequestWithContext(ctx, method, target, bytes.NewReader(body))
	if err != nil {
		return Response{}, err
	}
	if body != nil {
		request.Header.Set("Content-Type", "application/json")
	}
	response, err := c.Send(request)
	if err != nil {
		return Response{}, errors.Unwrap(err) // without the URL
	}
	defer response.Body.Close()
	body, err = io.ReadAll(io.LimitReader(response.Body, limit))
	return Response{response.StatusCode, response.Header, body}, err
}

// Regions lists the regions that the node knows, and says which is its own.
func (c *Client) Regions(ctx context.Context) (known []string, local string, err error) {
	var regions []struct{ Name, State string }
	err = c.Get(ctx, "geminga/v1/regions", &regions)
	for _, region := range regions {
		known = append(known, region.Name)
		if region.State == "local" {
			local = region.Name
		}
	}
	return known, local, err
}

// CheckRegions refuses a region that the topic is not copied to, which the protocol would accept and
// copy nothing to. It passes if the lists cannot be had: the binary protocol has no way to ask for them.
func (c *Client) CheckRegions(ctx context.Context, namespace names.Namespace, regions []string) error {
	address, err := c.Address()
	if err != nil || len(regions) == 0 || !isHTTP(address) {
		return err
	}
	known, home, err := c.Regions(ctx)
	var replication []string
	if err != nil || c.Get(ctx, "admin/v2/namespaces/"+namespace.Path()+"/replication", &replication) != nil {
		return nil
	}
	for _, region := range regions {
		if !slices.Contains(known, region) {
			return cli.Usagef("there is no region %q; the regions are %s", region, strings.Join(known, ", "))
		}
		if region != home && (!slices.Contains(replication, region) || !slices.Contains(replication, home)) {
			return fmt.Errorf("the namespace %s is not replicated from %s to %s", namespace, home, region)
		}
	}
	return nil
}

// PathOf checks an argument, and returns it as part of a path.
func PathOf(kind, argument string) (string, error) {
	switch kind {
	case "TOPIC":
		topic, err := names.ParseTopic(argument)
		return topic.Path(), cli.Usage(err)
	case "NAMESPACE":
		namespace, err := names.ParseNamespace(argument)
		return namespace.Path(), cli.Usage(err)
	}
	return argument, cli.Usage(names.Check(strings.ToLower(kind), argument))
}

// credentials holds the flags with which a command proves who runs it, and checks the node.
type credentials struct {
	token, tokenFile   string
	user, passwordFile string
	ca, cert, key      string

	password string
	tls      *tls.Config // nil until they are loaded
}

// load reads the files that the flags name, once.
func (c *credentials) load() (err error) {
	switch {
	case c.tls != nil:
		return nil
	case (c.cert == "") != (c.key == ""):
		return cli.Usagef("--tls-cert and --tls-key go together")
	case (c.user == "") != (c.passwordFile == ""):
		return cli.Usagef("--user and --password-file go together")
	case cli.CountNonEmpty(c.token, c.tokenFile, c.user) > 1:
		return cli.Usagef("give only one of --token, --token-file and --user")
	case cli.CountNonEmpty(c.token, c.tokenFile, c.user, c.cert) == 0:
		c.token = os.Getenv("GEMINGA_TOKEN")
		if c.token == "" {
			c.tokenFile = os.Getenv("GEMINGA_TOKEN_FILE")
		}
	}
	if c.tokenFile != "" {
		c.token, err = cli.ReadSecretFile("--token-file", c.tokenFile)
	} else if c.user != "" {
		c.password, err = cli.ReadSecretFile("--password-file", c.passwordFile)
	}
	if err != nil {
		return err
	}
	c.token = strings.TrimSpace(c.token)
	config := new(tls.Config)
	if ca := cmp.Or(c.ca, os.Getenv("GEMINGA_CA_FILE")); ca != "" {
		text, err := os.ReadFile(ca)
		if err != nil {
			return fmt.Errorf("--tls-ca: %w", err)
		}
		config.RootCAs = x509.NewCertPool()
		if !config.RootCAs.AppendCertsFromPEM(text) {
			return fmt.Errorf("--tls-ca: %s holds no certificate in PEM form", ca)
		}
	}
	if c.cert != "" {
		pair, err := tls.LoadX509KeyPair(c.cert, c.key)
		if err != nil {
			return fmt.Errorf("--tls-cert and --tls-key: %w", err)
		}
		config.Certificates = []tls.Certificate{pair}
	}
	c.tls = config
	return nil
}

func (c *credentials) Send(request *http.Request) (*http.Response, error) {
	if err := c.load(); err != nil {
		return nil, &url.Error{Op: request.Method, URL: request.URL.String(), Err: err}
	}
	if c.token != "" {
		request.Header.Set("Authorization", "Bearer "+c.token)
	} else if c.user != "" {
		request.SetBasicAuth(c.user, c.password)
	}
	transport := &http.Transport{Proxy: http.ProxyFromEnvironment, TLSClientConfig: c.tls, DisableKeepAlives: true}
	return (&http.Client{Transport: transport}).Do(request)
}

// connectAuth returns the credentials, once loaded, as the binary protocol carries them.
func (c *credentials) connectAuth() (method *string, secret []byte) {
	switch {
	case c.token != "":
		return new("token"), []byte(c.token)
	case c.user != "":
		return new("basic"), []byte(c.user + ":" + c.password)
	case c.cert != "":
		return new("tls"), nil
	}
	return nil, nil
}

// Apply gives the credentials, once loaded, to a client.
func (c *credentials) Apply(options *pulsar.ClientOptions) (err error) {
	// The client's lookups over HTTPS heed only the settings that name files.
	// It checks each node's name anyway. With TLSValidateHostname, it would want the name in --url of every node.
	options.TLSTrustCertsFilePath = cmp.Or(c.ca, os.Getenv("GEMINGA_CA_FILE"))
	options.TLSCertificateFile, options.TLSKeyFilePath = c.cert, c.key
	switch {
	case c.token != "":
		options.Authentication = pulsar.NewAuthenticationToken(c.token)
	case c.user != "":
		options.Authentication, err = pulsar.NewAuthenticationBasic(c.user, c.password)
	case c.cert != "":
		options.Authentication = pulsar.NewAuthenticationTLS(c.cert, c.key)
	}
	return err
}
