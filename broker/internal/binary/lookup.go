package binary

import (
	"context"
	"fmt"

	"github.com/geminga-mq/geminga/broker/internal/topic"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/wire/pb"
)

// LOOKUP and PARTITIONED_METADATA. Every node knows
// every owner, so only a failover redirects a lookup.

// transactionCoordinatorTopic is the topic that a client with transactions asks for first.
const transactionCoordinatorTopic = "persistent://pulsar/system/transaction_coordinator_assign"

func parseTopic(name string) (names.Topic, error) {
	if name == transactionCoordinatorTopic {
		return names.Topic{}, errTransactions
	}
	parsed, err := names.ParseTopic(name)
	if err != nil {
		return parsed, &protocolError{pb.Code_INVALID_TOPIC_NAME, err.Error()}
	}
	return parsed, nil
}

func (c *conn) openTopic(ctx context.Context, name string, create bool) (*topic.Topic, error) {
	parsed, err := parseTopic(name)
	if err != nil {
		return nil, err
	}
	if c.session.Load().currentIdentity().Superuser {
		ctx = topic.ForSuperuser(ctx)
	}
	return c.server.options.Topics.OpenForClient(ctx, parsed, create)
}

// lookupErrorReplier returns a function that answers a failed lookup or partition count. reply sends the command's own
// response.
//
// SERVICE_NOT_READY in that response makes the Go, Java and C++ clients drop the connection, with all its producers and
// consumers. That is right only if this node can serve nobody. Java and C++ retry after METADATA_ERROR. While it
// creates a producer or a consumer, Go retries no failed response, but after any ERROR it tries its next address.
func (c *conn) lookupErrorReplier(request uint64, reply func(code *pb.Code, reason *string)) func(error) {
	return func(err error) {
		code, detached := codeOf(err), c.server.options.Topics.Detached()
		switch {
		case *code != pb.Code_SERVICE_NOT_READY:
		case c.library == goLibrary:
			c.fail(request, err)
			if detached {
				c.out.finish() // behind a load balancer, only a new connection leads to another node
			}
			return
		case !detached && !c.isRelayed():
			code = pb.Code_METADATA_ERROR.Enum()
		}
		reply(code, new(err.Error()))
	}
}

func (c *conn) lookup(command *pb.Lookup) {
	request := new(command.GetRequest())
	c.runAsync(mayLookUp(command.GetTopic()), c.lookupErrorReplier(*request, func(code *pb.Code, reason *string) {
		c.out.send(pb.Kind_LOOKUP_RESPONSE, &pb.LookupReply{
			Request: request, Outcome: pb.LookupReply_FAILED.Enum(), Code: code, Reason: reason,
		})
	}), func(ctx context.Context) error {
		if command.GetListener() != "" {
			return notSupported("named listeners are")
		}
		name, err := parseTopic(command.GetTopic())
		if err != nil {
			return err
		}
		reply := &pb.LookupReply{Request: request, Outcome: pb.LookupReply_CONNECT.Enum(), Authoritative: new(true)}
		var where, plain, secured string
		if region, moved := c.server.options.Topics.RedirectRegion(ctx, name, command.GetRedirected()); moved {
			where, plain, secured = "region "+region.Name, region.Pulsar, region.PulsarTLS
			reply.Outcome = pb.LookupReply_REDIRECT.Enum()
		} else if !command.GetRedirected() && c.server.options.Outdated(name.Namespace, c.opened) && c.onlyLooksUp() {
			c.close()
			return nil
		} else {
			owner, _, err := c.server.options.Topics.Locate(ctx, name)
			if err != nil {
				return err
			}
			where, plain, secured = "node "+owner.Name, owner.Pulsar, owner.PulsarTLS
		}
		if plain != "" {
			reply.Url = &plain
		}
		if secured != "" {
			reply.TlsUrl = &secured
		}
		// A client reads only the URL of the kind that it came by.
		if secure := c.tls() != nil; secure && reply.TlsUrl == nil || !secure && reply.Url == nil {
			return fmt.Errorf("%s has the topic, and is reached only at %s%s", where, plain, secured)
		}
		c.out.send(pb.Kind_LOOKUP_RESPONSE, reply)
		return nil
	})
}

// onlyLooksUp reports whether the connection may have come through a balancer. One with producers or
// consumers was made to this node's own address, so dialling again would change nothing.
func (c *conn) onlyLooksUp() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return len(c.producers)+len(c.consumers) == 0
}

func (c *conn) partitions(command *pb.Partitions) {
	request, topics := new(command.GetRequest()), c.server.options.Topics
	c.runAsync(mayLookUp(command.GetTopic()), c.lookupErrorReplier(*request, func(code *pb.Code, reason *string) {
		c.out.send(pb.Kind_PARTITIONED_METADATA_RESPONSE, &pb.PartitionsReply{
			Request: request, Failed: new(true), Code: code, Reason: reason,
		})
	}), func(ctx context.Context) error {
		name, err := parseTopic(command.GetTopic())
		if err != nil {
			return err
		}
		count, err := topics.PartitionsForClient(ctx, name, command.GetMayCreate())
		if err != nil {
			return err
		}
		if count == 0 && !command.GetMayCreate() {
			if exists, err := topics.Exists(ctx, name); err != nil {
				return err
			} else if !exists {
				return &protocolError{pb.Code_TOPIC_NOT_FOUND, fmt.Sprintf("topic %s does not exist", name)}
			}
		}
		c.out.send(pb.Kind_PARTITIONED_METADATA_RESPONSE, &pb.PartitionsReply{
			Request: request, Failed: new(false), Count: new(uint32(count)),
		})
		return nil
	})
}
