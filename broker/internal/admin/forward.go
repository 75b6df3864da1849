package admin

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/tasks"
)

const (
	// Nodes call each other through the port between nodes. The two headers below are trusted only on that port.
	nodeService = "admin"
	nodeURL     = "http://node"
	// callerHeader has the identity of a caller whose request the sender has authorised. Such a call is
	// not forwarded again, so nodes that disagree on an owner cannot loop.
	callerHeader = "X-Geminga-Caller"
	// commonNameHeader has the common name in the certificate of a caller whose request is only relayed.
	commonNameHeader = "X-Geminga-Certified"

	forwardTimeout   = 30 * time.Second
	maxResponseBytes = 64 << 20
	livenessInterval = 100 * time.Millisecond

	// Work that fails with a temporary error is retried for this long, which outlasts a takeover.
	retryTimeout           = 10 * time.Second
	minBackoff, maxBackoff = 20 * time.Millisecond, 500 * time.Millisecond

	maxConcurrency = 16 // topics that one request works on
)

// forwardedCall is the request that asks another node for the same work. For a topic, path follows the topic's own.
type forwardedCall struct {
	method, path string
	body         any
}

// noContent is the result of a call that answers 204.
type noContent struct{}

// permanentError wraps an error that retry must return at once.
type permanentError struct{ error }

func (f permanentError) Unwrap() error { return f.error }

// retry repeats work while it fails with 503. A forwarded request is tried once, because the node that
// sent it will try again, at whichever is the owner by then.
func retry(r *request, work func() error) error {
	started := time.Now()
	for pause := minBackoff; ; pause = min(2*pause, maxBackoff) {
		err := work()
		if err == nil || statusOf(err) != http.StatusServiceUnavailable || errors.As(err, new(permanentError)) ||
			r.forwarded() || time.Since(started) > retryTimeout || !tasks.Sleep(r.ctx, pause) {
			return err
		}
	}
}

// atOwner calls the function here if this node owns the topic, and otherwise forwards the call to the owner. If the
// topic moves meanwhile, it retries at the new owner.
func atOwner[T any](a *api, r *request, name names.Topic, c forwardedCall, here func() (T, error)) (result T, err error) {
	c.path = v2 + "/" + name.Domain() + "/" + name.Namespace.Path() + "/" + names.Escape(name.Local) + c.path
	unanswered := false
	err = retry(r, func() error {
		owner, lease, err := a.Ownership.Locate(r.ctx, name.Namespace.String(), name.String())
		switch {
		case err != nil:
		case lease != nil:
			result, err = here()
		case r.forwarded():
			err = statusErrorf(http.StatusServiceUnavailable, "topic %s is moving to node %s: try again", name, owner.Name)
		default:
			var answer T // a partly decoded answer must not leak into the next attempt
			err = a.forward(r, owner, c, &answer)
			result, unanswered = answer, unanswered || errors.Is(err, errNoAnswer)
		}
		return err
	})
	// An owner may have done the work and died before it could say so.
	if unanswered && c.method == put {
		err = ignoreStatus(http.StatusConflict, err)
	} else if unanswered && c.method == del {
		err = ignoreStatus(http.StatusNotFound, err)
	}
	return result, err
}

// doAtOwner is atOwner for work that has no result.
func (a *api) doAtOwner(r *request, name names.Topic, c forwardedCall, here func() error) error {
	_, err := atOwner(a, r, name, c, func() (noContent, error) { return noContent{}, here() })
	return err
}

func (r *request) forwarded() bool { return r.preauthorized }

// forward makes a call to another node. Its refusal comes back with its own status and reason.
func (a *api) forward(r *request, to cluster.Member, c forwardedCall, result any) error {
	ctx, cancel := context.WithTimeout(r.ctx, forwardTimeout)
	defer cancel()
	body, err := json.Marshal(c.body)
	if err != nil {
		return err
	}
	out, err := http.NewRequestWithContext(ctx, c.method, nodeURL+c.path, bytes.NewReader(body))
	if err != nil {
		return fmt.Errorf("cannot address node %s: %w", to.Name, err)
	}
	out.Header.Set("Content-Type", "application/json")
	caller, err := json.Marshal(r.caller)
	if err != nil {
		return err
	}
	out.Header.Set(callerHeader, string(caller))
	answer, err := a.roundTrip(out, to)
	switch {
	case err != nil:
		return err
	case answer.status == http.StatusNoContent:
		return nil
	case answer.status != http.StatusOK:
		return answer.asError(to)
	}
	if err := json.Unmarshal(answer.body, result); err != nil {
		return fmt.Errorf("the answer of node %s could not be read: %w", to.Name, err)
	}
	return nil
}

// errNoAnswer is from a node that was sent the request, and so may have acted on it.
var errNoAnswer = errors.New("did not answer")

// roundTrip returns a node's whole answer. It stops waiting once gossip has given the node up, since
// one that is paused or cut off never closes the connection.
func (a *api) roundTrip(out *http.Request, to cluster.Member) (answer rawResponse, err error) {
	ctx, cancel := context.WithCancelCause(out.Context())
	var watcher sync.WaitGroup
	defer watcher.Wait()
	defer cancel(nil)
	watcher.Go(func() {
		for tasks.Sleep(ctx, livenessInterval) {
			if !a.Node.Alive(to.Name) {
				cancel(errors.New("it is down"))
			}
		}
	})
	var connected atomic.Bool
	// It keeps no connection that something would have to close.
	transport := &http.Transport{DisableKeepAlives: true, DialContext: func(context.Context, string, string) (net.Conn, error) {
		conn, err := a.dial(ctx, to.Name, nodeService)
		connected.Store(err == nil)
		return conn, err
	}}
	response, err := transport.RoundTrip(out.WithContext(ctx))
	if err == nil {
		defer response.Body.Close()
		answer = rawResponse{status: response.StatusCode, header: response.Header}
		answer.body, err = io.ReadAll(io.LimitReader(response.Body, maxResponseBytes+1))
	}
	switch {
	case err != nil && connected.Load():
		err = fmt.Errorf("node %s %w: %w", to.Name, errNoAnswer, err)
	case err != nil:
		err = fmt.Errorf("node %s cannot be reached: %w", to.Name, err)
	case len(answer.body) > maxResponseBytes:
		err = statusErrorf(http.StatusBadGateway, "the answer of node %s is over %d bytes: ask it at %s", to.Name, maxResponseBytes, cmp.Or(to.HTTPS, to.HTTP))
	}
	return answer, err
}

// rawResponse is another node's answer.
type rawResponse struct {
	status int
	header http.Header
	body   []byte
}

func (r rawResponse) asError(from cluster.Member) error {
	var refusal struct{ Reason string }
	_ = json.Unmarshal(r.body, &refusal) // the status is enough
	return statusErrorf(r.status, "%s", cmp.Or(refusal.Reason, fmt.Sprintf("node %s answered %d", from.Name, r.status)))
}

func (r rawResponse) ServeHTTP(w http.ResponseWriter, _ *http.Request) {
	maps.Copy(w.Header(), r.header)
	w.WriteHeader(r.status)
	_, _ = w.Write(r.body) // the client has gone
}

// awaitVisible returns once every broker's answer at a path shows a change, or after brokerQueryTimeout. Nodes learn
// of each other and of owners by watching the store, and so a moment after the write.
func awaitVisible[T any](a *api, r *request, path string, shows func(T) bool) {
	limited, cancel := r.withTimeout(brokerQueryTimeout)
	defer cancel()
	_ = forEach(a.brokers(), func(broker cluster.Member) error { // the change is made, whoever is slow to see it
		return retry(limited, func() error {
			var answer T
			if err := a.forward(limited, broker, forwardedCall{method: get, path: path}, &answer); err != nil || shows(answer) {
				return nil
			}
			return errors.New("it does not show the change yet")
		})
	})
}

// forEach does some work for every item, a few at a time, and returns the first error.
func forEach[T any](items []T, work func(T) error) error {
	var mu sync.Mutex
	var first error
	tasks.Each(items, maxConcurrency, func(item T) {
		err := work(item)
		mu.Lock()
		defer mu.Unlock()
		first = cmp.Or(first, err)
	})
	return first
}

// mapConcurrently is forEach for work that has results, which keep the items' order.
func mapConcurrently[T, R any](items []T, work func(T) (R, error)) ([]R, error) {
	results, indexes := make([]R, len(items)), make([]int, len(items))
	for i := range indexes {
		indexes[i] = i
	}
	return results, forEach(indexes, func(i int) (err error) {
		results[i], err = work(items[i])
		return err
	})
}

// ignoreStatus drops an error that has the given status.
func ignoreStatus(status int, err error) error {
	if err != nil && statusOf(err) == status {
		return nil
	}
	return err
}
