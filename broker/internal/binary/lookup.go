package binary

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/geminga-mq/geminga/broker/internal/lookup"
	"github.com/geminga-mq/geminga/internal/clientport"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/wire/pb"
)

// LOOKUP and PARTITIONED_METADATA. Every node knows
// every owner, so only a failover redirects a lookup.

// lookupErrorReplier returns a function that answers a failed lookup or partition count. reply sends the command's own
// response.
//
// SERVICE_NOT_READY in that response makes the Go, Java and C++ clients drop the connection, with all its producers and
// consumers. That is right only if this node can serve nobody. Java and C++ retry after METADATA_ERROR. While it
// creates a producer or a consumer, Go retries no failed response, but after any ERROR it tries its next address.
func (c *client) lookupErrorReplier(request uint64, reply func(code *pb.Code, reason *string)) func(error) {
	return func(err error) {
		code, detached := codeOf(err), c.server.options.Node.Detached()
		switch {
		case *code != pb.Code_SERVICE_NOT_READY:
		case c.conn.uses(goLibrary):
			c.conn.fail(request, err)
			if detached {
				c.conn.out.finish() // behind a load balancer, only a new connection leads to another node
			}
			return
		case !detached && !c.conn.isWebSocket():
			code = pb.Code_METADATA_ERROR.Enum()
		}
		reply(code, new(err.Error()))
	}
}

func (c *client) lookup(command *pb.Lookup) {
	request := new(command.GetRequest())
	permission := mayLookUp(ordinaryName(command.GetTopic()))
	c.requests.run(permission, c.lookupErrorReplier(*request, func(code *pb.Code, reason *string) {
		c.conn.out.send(pb.Kind_LOOKUP_RESPONSE, &pb.LookupReply{
			Request: request, Outcome: pb.LookupReply_FAILED.Enum(), Code: code, Reason: reason,
		})
	}), func(ctx context.Context) error {
		to, err := c.server.options.Lookup.Resolve(ctx, lookup.Request{
			Topic: permission.topic, Redirected: command.GetRedirected(),
			Listener: cmp.Or(command.GetListener(), clientport.ListenerOf(c.conn.socket.LocalAddr())),
			// After a redirect, the Go client would go back to its service URL, which is another region's.
			CanRedial: !command.GetRedirected(), RotatesHosts: c.conn.uses(goLibrary),
			Stale: func() bool {
				return c.server.options.Outdated(permission.topic.Namespace, c.conn.opened) && c.onlyLooksUp()
			},
		})
		if errors.Is(err, lookup.ErrStale) {
			c.conn.close()
			return nil
		}
		if err != nil {
			return err
		}
		reply := &pb.LookupReply{Request: request, Outcome: pb.LookupReply_CONNECT.Enum(), Authoritative: new(true)}
		if to.Redirect {
			reply.Outcome = pb.LookupReply_REDIRECT.Enum()
		}
		if to.Dialled {
			// The client only tells its connections apart by the owner's address, and names it in CONNECT.
			to, reply.Relayed = to.AtHost(cmp.Or(to.PulsarTLS, to.Pulsar)), new(true)
		}
		if to.Pulsar != "" {
			reply.Url = &to.Pulsar
		}
		if to.PulsarTLS != "" {
			reply.TlsUrl = &to.PulsarTLS
		}
		// A client reads only the URL of the kind that it came by.
		if secure := c.conn.tls() != nil; secure && reply.TlsUrl == nil || !secure && reply.Url == nil {
			return fmt.Errorf("%s has the topic, and is reached only at %s%s", to, to.Pulsar, to.PulsarTLS)
		}
		c.conn.out.send(pb.Kind_LOOKUP_RESPONSE, reply)
		return nil
	})
}

// onlyLooksUp reports whether the connection may have come through a balancer. One with producers or
// consumers was made to this node's own address, so dialling again would change nothing, or is the relay's to close.
func (c *client) onlyLooksUp() bool {
	return c.producers.isEmpty() && c.consumers.isEmpty() && c.relay.isIdle()
}

func (c *client) partitions(command *pb.Partitions) {
	request := new(command.GetRequest())
	permission := mayLookUp(command.GetTopic())
	c.requests.run(permission, c.lookupErrorReplier(*request, func(code *pb.Code, reason *string) {
		c.conn.out.send(pb.Kind_PARTITIONED_METADATA_RESPONSE, &pb.PartitionsReply{
			Request: request, Failed: new(true), Code: code, Reason: reason,
		})
	}), func(ctx context.Context) error {
		count, err := c.partitionsOf(ctx, permission.topic, command.GetMayCreate())
		if err != nil {
			return err
		}
		c.conn.out.send(pb.Kind_PARTITIONED_METADATA_RESPONSE, &pb.PartitionsReply{
			Request: request, Failed: new(false), Count: new(uint32(count)),
		})
		return nil
	})
}

// partitionsOf refuses a topic that does not exist, unless the client may create it.
func (c *clientContext) partitionsOf(ctx context.Context, name names.Topic, mayCreate bool) (int, error) {
	topics := c.server.options.Lookup
	count, err := topics.Partitions(ctx, name, mayCreate)
	if err != nil || count > 0 || mayCreate {
		return count, err
	}
	exists, err := topics.Exists(ctx, name)
	if err == nil && !exists {
		err = errcode.NotFound.Errorf("topic %s does not exist", name)
	}
	return 0, err
}
