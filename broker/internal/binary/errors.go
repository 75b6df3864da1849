package binary

import (
	"errors"
	"fmt"

	"github.com/geminga-mq/geminga/broker/internal/topic"
	"github.com/geminga-mq/geminga/internal/wire/pb"
)

// Clients give up for good on most error codes, some even while reconnecting. So every temporary error is sent as
// SERVICE_NOT_READY, which they all retry. The Go client also searches the error's text for the names of codes, so keep
// them out of it.

// protocolError is an error that has its protocol code already.
type protocolError struct {
	code   pb.Code
	reason string
}

func (r *protocolError) Error() string { return r.reason }

var (
	errConnOverloaded = fmt.Errorf("this connection has reached its limit of %d requests under way: try again", connRequests)
	errNodeOverloaded = fmt.Errorf("the node has reached its limit of %d requests under way: try again", nodeRequests)
	errPending        = errors.New("an earlier request with this id is still under way")
	errClosed         = errors.New("it was closed while it was being opened")
	errTooMany        = notAllowed("a connection may have at most %d producers and as many consumers", maxAttached)
	errNoConsumer     = &protocolError{pb.Code_CONSUMER_NOT_FOUND, "the consumer is not attached on this connection"}

	errTransactions = notSupported("transactions are")
)

func notAllowed(format string, args ...any) error {
	return &protocolError{pb.Code_NOT_ALLOWED, fmt.Sprintf(format, args...)}
}

// notSupported refuses a feature that is not implemented. The subject includes its verb: "transactions are".
func notSupported(subject string) error { return notAllowed("%s not supported", subject) }

// busyAs gives a topic's Busy error the code for producers or for consumers.
func busyAs(code pb.Code, err error) error {
	if topic.CodeOf(err) == topic.Busy {
		return &protocolError{code, err.Error()}
	}
	return err
}

func codeOf(err error) *pb.Code {
	if r, ok := errors.AsType[*protocolError](err); ok {
		return r.code.Enum()
	}
	switch topic.CodeOf(err) {
	case topic.Unavailable:
		return pb.Code_SERVICE_NOT_READY.Enum()
	case topic.NotFound:
		return pb.Code_TOPIC_NOT_FOUND.Enum()
	case topic.NoSubscription:
		return pb.Code_SUBSCRIPTION_NOT_FOUND.Enum()
	case topic.Fenced:
		return pb.Code_PRODUCER_FENCED.Enum()
	case topic.Terminated:
		return pb.Code_TOPIC_TERMINATED.Enum()
	case topic.KeysTaken:
		return pb.Code_CONSUMER_ASSIGN_ERROR.Enum()
	case topic.QuotaHoldProducer:
		return pb.Code_PRODUCER_BLOCKED_QUOTA_EXCEEDED_ERROR.Enum()
	case topic.QuotaRejectProducer:
		return pb.Code_PRODUCER_BLOCKED_QUOTA_EXCEEDED_EXCEPTION.Enum()
	default:
		return pb.Code_NOT_ALLOWED.Enum()
	}
}

func (c *conn) succeed(request uint64) {
	c.out.send(pb.Kind_SUCCESS, &pb.Request{Request: &request})
}

func (c *conn) fail(request uint64, err error) {
	c.out.send(pb.Kind_ERROR, &pb.Failure{Request: &request, Code: codeOf(err), Reason: new(err.Error())})
}

// errorReplier returns a function that answers a request with ERROR.
func (c *conn) errorReplier(request uint64) func(error) {
	return func(err error) { c.fail(request, err) }
}

// unsupportedFeature is a feature that is not implemented, and the kind of response that says so.
type unsupportedFeature struct {
	subject string
	reply   pb.Kind
}

var (
	transactions = unsupportedFeature{"transactions are", pb.Kind_ERROR}

	// The commands in unsupported all start with their request id.
	unsupported = map[pb.Kind]unsupportedFeature{
		pb.Kind_CONSUMER_STATS:            {"consumer statistics outside the admin API are", pb.Kind_CONSUMER_STATS_RESPONSE},
		pb.Kind_TC_CLIENT_CONNECT_REQUEST: transactions,
		pb.Kind_NEW_TXN:                   transactions,
		pb.Kind_ADD_PARTITION_TO_TXN:      transactions,
		pb.Kind_ADD_SUBSCRIPTION_TO_TXN:   transactions,
		pb.Kind_END_TXN:                   transactions,
		pb.Kind_END_TXN_ON_PARTITION:      transactions,
		pb.Kind_END_TXN_ON_SUBSCRIPTION:   transactions,
	}
)

func (c *conn) refuseCommand(kind pb.Kind, request uint64, f unsupportedFeature) {
	c.out.send(f.reply, &pb.Failure{
		Request: &request, Code: pb.Code_NOT_ALLOWED.Enum(), Reason: new(fmt.Sprintf("%v: %v", kind, notSupported(f.subject))),
	})
}
