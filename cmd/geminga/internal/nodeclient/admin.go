package nodeclient

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/geminga-mq/geminga/cmd/geminga/internal/cli"
	"github.com/geminga-mq/geminga/internal/names"
)

const maxResponseBytes = 256 << 20

// RegisterAdmin is Register for a command that needs the admin API.
func (c *Client) RegisterAdmin(cmd *cobra.Command) {
	c.Register(cmd)
	c.httpOnly = true
	cmd.Flags().Lookup("url").Usage = "a node's http(s):// `address` (default $GEMINGA_URL, or " + DefaultURL + ")"
}

// ProbeAdmin is Probe for a command that needs the admin API.
func (c *Client) ProbeAdmin(ctx context.Context) error {
	address, err := c.Address()
	switch {
	case err != nil:
		return err
	case !isHTTP(address):
		return cli.Usagef("this command needs a node's http:// address, not %s", address)
	case c.Timeout == 0:
		return cli.Usagef("--timeout must be more than 0")
	}
	return c.Probe(ctx)
}

// ErrUnanswered marks a call that may or may not have been acted on.
var ErrUnanswered = errors.New("did not answer")

// Response is the answer of a route.
type Response struct {
	Status int
	Header http.Header
	Body   []byte
}

// Do calls a route, which may have a query. It sends a body that is not nil as JSON, and returns a refusal as an
// error in the server's words.
func (c *Client) Do(ctx context.Context, method, route string, body any) (response Response, err error) {
	address, err := c.Address()
	if err != nil {
		return response, err
	}
	var text []byte
	if body != nil {
		if text, err = json.Marshal(body); err != nil {
			return response, err
		}
	}
	ctx, cancel := context.WithTimeout(ctx, time.Duration(c.Timeout))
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

// Get is Call for reading a route.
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
func (c *Client) CheckRegions(ctx context.Context, topic string, regions []string) error {
	address, err := c.Address()
	if err != nil || len(regions) == 0 || !isHTTP(address) {
		return err
	}
	name, err := names.ParseTopic(topic)
	if err != nil {
		return err
	}
	known, home, err := c.Regions(ctx)
	var replication []string
	if err != nil || c.Get(ctx, "admin/v2/namespaces/"+name.Namespace.Path()+"/replication", &replication) != nil {
		return nil
	}
	for _, region := range regions {
		if !slices.Contains(known, region) {
			return cli.Usagef("there is no region %q; the regions are %s", region, strings.Join(known, ", "))
		}
		if region != home && (!slices.Contains(replication, region) || !slices.Contains(replication, home)) {
			return fmt.Errorf("the namespace %s is not replicated from %s to %s", name.Namespace, home, region)
		}
	}
	return nil
}

// PathOf checks an argument, and returns it as part of a path.
func PathOf(kind, argument string) (string, error) {
	switch kind {
	case "TOPIC":
		topic, err := names.ParseTopic(argument)
		domain, _, _ := strings.Cut(topic.String(), ":")
		return domain + "/" + topic.Namespace.Path() + "/" + names.Escape(topic.Local), err
	case "NAMESPACE":
		namespace, err := names.ParseNamespace(argument)
		return namespace.Path(), err
	}
	return argument, names.Check(strings.ToLower(kind), argument)
}
