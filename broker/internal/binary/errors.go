package binary

import (
	"errors"
	"fmt"

	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/wire"
	"github.com/geminga-mq/geminga/internal/wire/pb"
)

// Clients give up for good on most error codes, some even while reconnecting. So every temporary error is sent as
// SERVICE_NOT_READY, which they all retry. The Go client also searches the error's text for the names of codes, so keep
// them out of it.

var (
	errConnOverloaded  = fmt.Errorf("this connection has reached its limit of %d requests under way: try again", connRequests)
	errNodeOverloaded  = fmt.Errorf("the node has reached its limit of %d requests under way: try again", nodeRequests)
	errPending         = errors.New("an earlier request with this id is still under way")
	errClosed          = errors.New("it was closed while it was being opened")
	errTooMany         = errcode.NotAllowed.Errorf("a connection may have at most %d producers and as many consumers", maxAttached)
	errTooManyWatchers = errcode.NotAllowed.Errorf("a connection may have at most %d topic watchers", maxWatchers)
	errNoConsumer      = errcode.NoConsumer.Errorf("the consumer is not attached on this connection")

	errTransactions = notSupported("transactions are")
)

// notSupported refuses a feature that is not implemented. The subject includes its verb: "transactions are".
func notSupported(subject string) error {
	return errcode.NotAllowed.Errorf("%s not supported", subject)
}

// busyAs gives a topic's Busy error the code for producers or for consumers.
func busyAs(code errcode.Code, err error) error {
	if errcode.Of(err) == errcode.Busy {
		return code.Wrap(err)
	}
	return err
}

func codeOf(err error) *pb.Code { return errcode.Of(err).Pulsar().Enum() }

func (c *conn) succeed(request uint64) {
	c.out.send(pb.Kind_SUCCESS, &pb.Request{Request: &request})
}

func failureOf(request uint64, err error) *pb.Failure {
	return &pb.Failure{Request: &request, Code: codeOf(err), Reason: new(err.Error())}
}

func (c *conn) fail(request uint64, err error) { c.out.send(pb.Kind_ERROR, failureOf(request, err)) }

// errorReplier returns a function that answers a request with an error, in a response of that kind.
func (c *conn) errorReplier(reply pb.Kind, request uint64) func(error) {
	return func(err error) { c.out.send(reply, failureOf(request, err)) }
}

// refuseUnsupported answers a command of a feature that is not implemented. Any other is an error.
func (c *conn) refuseUnsupported(frame wire.Frame) error {
	switch frame.Kind {
	case pb.Kind_TC_CLIENT_CONNECT_REQUEST, pb.Kind_NEW_TXN, pb.Kind_ADD_PARTITION_TO_TXN, pb.Kind_ADD_SUBSCRIPTION_TO_TXN,
		pb.Kind_END_TXN, pb.Kind_END_TXN_ON_PARTITION, pb.Kind_END_TXN_ON_SUBSCRIPTION:
	default:
		return fmt.Errorf("%w: command %v is not expected from a client here", wire.ErrMalformed, frame.Kind)
	}
	// They all start with their request id.
	return decodeAndHandle(frame, func(command *pb.Request) {
		c.fail(command.GetRequest(), fmt.Errorf("%v: %w", frame.Kind, errTransactions))
	})
}
