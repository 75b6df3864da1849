// Package adminrpc is the one way in which an admin operation calls another node of its region: [Call].
//
// A call is a request to one of the admin API's own routes, sent through the port between nodes. Until its upgrade is
// finalized, a region may have nodes of version 1, which answer nothing else and send the same. So the routes must serve
// forwarded calls in any case, and a second transport would be a second code path for every operation.
//
// # Invariants
//
//   - A request is authorised once. A call carries its [Caller], which is trusted only on the port between nodes.
//   - A forwarded call is never forwarded again or retried, so nodes that disagree on an owner cannot loop.
//   - A refusal comes back with its text, and with the most general code of its HTTP status.
package adminrpc

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"math/rand/v2"
	"net"
	"net/http"
	"net/http/httptrace"
	"strings"
	"sync/atomic"
	"time"

	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/auth"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/tasks"
)

const (
	// Service is where the admin API listens on the port between nodes.
	Service = "admin"
	// CallerHeader has the identity of a caller whose request the sender has authorised.
	CallerHeader = "X-Geminga-Caller"

	// QueryTimeout keeps a node that has just died from holding up a request that asks every broker.
	QueryTimeout = 2 * time.Second

	callTimeout      = 30 * time.Second
	retryTimeout     = 10 * time.Second // outlasts a takeover
	idleTimeout      = 30 * time.Second // below the server's own
	maxIdlePerNode   = 16
	maxResponseBytes = 64 << 20
)

// ErrNoAnswer is from a node that was sent the request, and so may have acted on it.
var ErrNoAnswer = errors.New("did not answer")

// Caller is who asks for an operation. The zero value is the region itself, which has no role.
type Caller struct {
	auth.Identity
	// Forwarded says that another node took the request and let it in as a whole, and asks this one only for its part.
	Forwarded bool
}

// NameIn names the caller in a tenant's records. It is empty if there is no authentication.
func (c Caller) NameIn(tenant string) string { return cmp.Or(c.RoleIn(tenant), c.Name()) }

// Client has a node's connections to the admin API of the others.
type Client struct {
	node *cluster.Node
	dial func(ctx context.Context, node, service string) (net.Conn, error)
	// Reads share connections. A change dials its own: on one that has lain idle, a node that is out of reach could not
	// be told from one that made the change and did not answer.
	reads, changes *http.Transport
}

// nodeKey is the key of a context's value: the name of the node to dial.
type nodeKey struct{}

// NewClient returns a client that must be closed.
func NewClient(node *cluster.Node) *Client {
	c := &Client{node: node, dial: node.Dial}
	dial := func(ctx context.Context, _, _ string) (net.Conn, error) {
		return c.dial(ctx, ctx.Value(nodeKey{}).(string), Service)
	}
	c.reads = &http.Transport{DialContext: dial, MaxIdleConnsPerHost: maxIdlePerNode, IdleConnTimeout: idleTimeout}
	c.changes = &http.Transport{DialContext: dial, DisableKeepAlives: true}
	return c
}

// Close closes the connections that are not in use, and ends the dials that nobody waits for.
func (c *Client) Close() {
	c.reads.CloseIdleConnections()
	c.changes.CloseIdleConnections()
}

// DialAnyBroker connects to the admin API of a broker chosen at random.
func (c *Client) DialAnyBroker(ctx context.Context, _, _ string) (conn net.Conn, err error) {
	brokers := c.node.LiveBrokers()
	err = errors.New("none is up")
	for _, i := range rand.Perm(len(brokers)) {
		if conn, err = c.dial(ctx, brokers[i].Name, Service); err == nil {
			break
		}
	}
	return conn, err
}

// Call sends a request, such as "GET /geminga/v1/nodes", to another node. The body and the result travel as JSON.
func Call[T any](ctx context.Context, c *Client, caller Caller, to cluster.Member, request string, body any) (T, error) {
	var none, result T
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	encoded, err := json.Marshal(body)
	if err != nil {
		return none, err
	}
	identity, _ := json.Marshal(caller.Identity) // strings always encode
	answer, err := c.Send(ctx, to, request, "node", http.Header{"Content-Type": {"application/json"}, CallerHeader: {string(identity)}}, encoded)
	switch {
	case err != nil || answer.Status == http.StatusNoContent:
		return none, err
	case answer.Status != http.StatusOK:
		return none, answer.Refusal(to)
	}
	if err := json.Unmarshal(answer.Body, &result); err != nil {
		return none, fmt.Errorf("the answer of node %s could not be read: %w", to.Name, err)
	}
	return result, nil
}

// Send is Call for a request that is passed on as it is. It stops waiting once gossip has given the node up, since one
// that is paused or cut off never closes the connection.
func (c *Client) Send(ctx context.Context, to cluster.Member, request, host string, header http.Header, body []byte) (answer Response, err error) {
	ctx, cancel := c.node.WhileAlive(context.WithValue(ctx, nodeKey{}, to.Name), to.Name)
	defer cancel()
	var connected atomic.Bool
	traced := httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{GotConn: func(httptrace.GotConnInfo) { connected.Store(true) }})
	method, uri, _ := strings.Cut(request, " ")
	// The URL's host only tells the nodes' connections apart.
	out, err := http.NewRequestWithContext(traced, method, fmt.Sprintf("http://node-%x%s", to.Name, uri), bytes.NewReader(body))
	if err != nil {
		return answer, fmt.Errorf("cannot address node %s: %w", to.Name, err)
	}
	out.Host, out.Header = host, header
	transport := c.changes
	if method == http.MethodGet {
		transport = c.reads
	}
	response, err := transport.RoundTrip(out)
	if err == nil {
		defer response.Body.Close()
		answer = Response{Status: response.StatusCode, Header: response.Header}
		answer.Body, err = io.ReadAll(io.LimitReader(response.Body, maxResponseBytes+1))
	}
	switch {
	case err != nil && connected.Load():
		err = fmt.Errorf("node %s %w: %w", to.Name, ErrNoAnswer, err)
	case err != nil:
		err = fmt.Errorf("node %s cannot be reached: %w", to.Name, err)
	case len(answer.Body) > maxResponseBytes:
		err = errcode.ResponseTooLarge.Errorf("the answer of node %s is over %d bytes: ask it at %s", to.Name, maxResponseBytes, cmp.Or(to.HTTPS, to.HTTP))
	}
	return answer, err
}

// Response is a whole HTTP response, which can be served again.
type Response struct {
	Status int
	Header http.Header
	Body   []byte
}

func (r Response) Refusal(from cluster.Member) error {
	var refusal struct{ Reason string }
	_ = json.Unmarshal(r.Body, &refusal) // the status is enough
	return errcode.FromHTTPStatus(r.Status).Errorf("%s", cmp.Or(refusal.Reason, fmt.Sprintf("node %s answered %d", from.Name, r.Status)))
}

func (r Response) ServeHTTP(w http.ResponseWriter, _ *http.Request) {
	maps.Copy(w.Header(), r.Header)
	w.WriteHeader(r.Status)
	_, _ = w.Write(r.Body) // the client has gone
}

// Retry repeats work for a while if it fails with a temporary error. A forwarded call is tried once, because the node
// that sent it will try again, at whichever is the owner by then.
func Retry(ctx context.Context, caller Caller, work func() error) error {
	if caller.Forwarded {
		return work()
	}
	ctx, cancel := context.WithTimeout(ctx, retryTimeout)
	defer cancel()
	return tasks.Retry(ctx, tasks.Backoff{Min: 20 * time.Millisecond, Max: 500 * time.Millisecond}, work)
}

// AwaitVisible returns once every broker's answer to a request shows a change, or after QueryTimeout. Nodes learn of
// each other and of owners by watching the store, and so a moment after the write.
func AwaitVisible[T any](ctx context.Context, c *Client, caller Caller, request string, shows func(T) bool) {
	ctx, cancel := context.WithTimeout(ctx, QueryTimeout)
	defer cancel()
	_ = tasks.All(c.node.LiveBrokers(), func(broker cluster.Member) error { // the change is made, whoever is slow to see it
		return Retry(ctx, caller, func() error {
			if answer, err := Call[T](ctx, c, caller, broker, request, nil); err != nil || shows(answer) {
				return nil
			}
			return errors.New("it does not show the change yet")
		})
	})
}
