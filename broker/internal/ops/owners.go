package ops

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"regexp"
	"strings"

	"github.com/geminga-mq/geminga/broker/internal/adminrpc"
	"github.com/geminga-mq/geminga/broker/internal/registry"
	"github.com/geminga-mq/geminga/broker/internal/topic"
	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/names"
)

// ownerCall is the request that asks a topic's owner for the same work.
type ownerCall struct {
	route string
	body  any
}

var placeholder = regexp.MustCompile(`\{\w+\}`)

// call fills in the names in braces that follow the topic's own. A string is the name of a subscription, which Pulsar's
// admin API has escaped twice.
func call(route string, values ...any) ownerCall {
	method, rest, _ := strings.Cut(route, TopicPath)
	rest = placeholder.ReplaceAllStringFunc(rest, func(string) string {
		value := values[0]
		values = values[1:]
		if subscription, ok := value.(string); ok {
			return url.PathEscape(names.Escape(subscription))
		}
		return fmt.Sprint(value)
	})
	return ownerCall{route: method + TopicPath + rest}
}

func (c ownerCall) withQuery(format string, args ...any) ownerCall {
	c.route += "?" + fmt.Sprintf(format, args...)
	return c
}

func (c ownerCall) withBody(body any) ownerCall {
	c.body = body
	return c
}

// on returns the method and the URI of the call for a topic.
func (c ownerCall) on(name names.Topic) string {
	return strings.Replace(c.route, TopicPath, "/admin/v2/"+name.Domain()+"/"+name.Namespace.Path()+"/"+names.Escape(name.Local), 1)
}

// owners gets work on a topic done by the node that owns it.
type owners struct {
	ownership *cluster.Ownership
	registry  *registry.Registry
	rpc       *adminrpc.Client
}

// atOwner calls here if this node owns the topic, and otherwise forwards the call to the owner. If the topic moves
// meanwhile, it retries at the new owner.
func atOwner[T any](ctx context.Context, o *owners, caller adminrpc.Caller, name names.Topic, c ownerCall, here func() (T, error)) (result T, err error) {
	unanswered := false
	err = adminrpc.Retry(ctx, caller, func() error {
		owner, lease, err := o.ownership.Locate(ctx, name.Namespace.String(), name.String())
		switch {
		case err != nil:
		case lease != nil:
			result, err = here()
		case caller.Forwarded:
			err = fmt.Errorf("topic %s is moving to node %s: try again", name, owner.Name)
		default:
			result, err = adminrpc.Call[T](ctx, o.rpc, caller, owner, c.on(name), c.body)
			unanswered = unanswered || errors.Is(err, adminrpc.ErrNoAnswer)
		}
		return err
	})
	// An owner may have done the work and died before it could say so.
	if method, _, _ := strings.Cut(c.route, " "); unanswered && method == http.MethodPut {
		err = errcode.Ignore(errcode.Exists, err)
	} else if unanswered && method == http.MethodDelete {
		err = errcode.Ignore(errcode.NotFound, err)
	}
	return result, err
}

// do is atOwner for work that has no result.
func (o *owners) do(ctx context.Context, caller adminrpc.Caller, name names.Topic, c ownerCall, here func() error) error {
	_, err := atOwner(ctx, o, caller, name, c, func() (struct{}, error) { return struct{}{}, here() })
	return err
}

// withTopic is atOwner for work on the open topic.
func withTopic[T any](ctx context.Context, o *owners, caller adminrpc.Caller, name names.Topic, c ownerCall, work func(*topic.Topic) (T, error)) (T, error) {
	return atOwner(ctx, o, caller, name, c, func() (result T, err error) {
		t, err := o.registry.Open(ctx, name, false)
		if err != nil {
			return result, err
		}
		return work(t)
	})
}

// change is withTopic for work that has no result.
func (o *owners) change(ctx context.Context, caller adminrpc.Caller, name names.Topic, c ownerCall, work func(*topic.Topic) error) error {
	_, err := withTopic(ctx, o, caller, name, c, func(t *topic.Topic) (struct{}, error) { return struct{}{}, work(t) })
	return err
}
