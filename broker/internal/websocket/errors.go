package websocket

import (
	"cmp"
	"errors"
	"fmt"
	"strings"

	ws "github.com/coder/websocket"

	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/wire/pb"
)

// Pulsar's codes for what can go wrong on a socket.
const (
	codeProducer       = 1
	codeSubscribe      = 2
	codeJSON           = 3
	codeAuthentication = 5
	codeAuthorization  = 6
	codePayload        = 7
	codeUnknown        = 8

	// A close frame cannot carry such a code as it is, so it goes in the range that is left to applications.
	closeBase      = 4000
	maxCloseReason = 123
)

// clientError is an error that the client is told of: by kind before the upgrade, and by code after it. It is no
// errcode error, since Pulsar's WebSocket API has codes of its own, and other statuses than its admin API.
type clientError struct {
	kind   errcode.Code
	code   int
	reason string
	// retryable says that an attempt to attach again may succeed.
	retryable bool
}

func (p *clientError) Error() string { return p.reason }

var (
	errStopping     = errors.New("the node is stopping")
	errHungUp       = errors.New("the client has gone")
	errUnsubscribed = errors.New("unsubscribed")
)

func errElsewhere(region string) error {
	return &clientError{
		kind:   errcode.Unavailable,
		reason: "the topic's clients are served in region " + region + ": connect there",
	}
}

func badInput(code int, format string, args ...any) error {
	return &clientError{kind: errcode.Malformed, code: code, reason: fmt.Sprintf(format, args...)}
}

// refused turns an owner's refusal into a clientError.
func (s *session) refused(code pb.Code, reason string) error {
	p := &clientError{kind: errcode.Unavailable, code: codeSubscribe, reason: reason}
	if s.Role == Producer {
		p.code = codeProducer
	}
	switch code {
	case pb.Code_AUTHENTICATION_ERROR:
		p.kind, p.code = errcode.Unauthenticated, codeAuthentication
	case pb.Code_AUTHORIZATION_ERROR:
		p.kind, p.code = errcode.Forbidden, codeAuthorization
	case pb.Code_TOPIC_NOT_FOUND, pb.Code_SUBSCRIPTION_NOT_FOUND:
		p.kind = errcode.NotFound
	case pb.Code_PRODUCER_BUSY, pb.Code_CONSUMER_BUSY:
		p.kind, p.retryable = errcode.Conflict, true // after a move, the holder may be our former broker connection
	case pb.Code_PRODUCER_BLOCKED_QUOTA_EXCEEDED_ERROR, pb.Code_PRODUCER_BLOCKED_QUOTA_EXCEEDED_EXCEPTION:
		p.retryable = true
	case pb.Code_SERVICE_NOT_READY, pb.Code_PERSISTENCE_ERROR:
		return errors.New(reason)
	case pb.Code_TOPIC_TERMINATED:
	default:
		p.kind = errcode.Malformed
	}
	return p
}

// Kind returns the code with which to refuse the upgrade, for an error from Serve.
func Kind(err error) errcode.Code {
	if p, ok := errors.AsType[*clientError](err); ok {
		return p.kind
	}
	return errcode.Unavailable
}

func codeOf(err error) int {
	if p, ok := errors.AsType[*clientError](err); ok {
		return cmp.Or(p.code, codeUnknown)
	}
	return codeUnknown
}

func closeFrame(cause error) (ws.StatusCode, string) {
	reason := cause.Error()
	reason = strings.ToValidUTF8(reason[:min(len(reason), maxCloseReason)], "")
	switch {
	case errors.Is(cause, errStopping):
		return ws.StatusGoingAway, reason
	case errors.Is(cause, errUnsubscribed):
		return ws.StatusNormalClosure, reason
	}
	return ws.StatusCode(closeBase + codeOf(cause)), reason
}

// refusedHere is refused, for an error from this node's own registry.
func (s *session) refusedHere(err error) error {
	switch errcode.Of(err) {
	case errcode.None, errcode.Unavailable:
		return err
	case errcode.NotFound:
		return s.refused(pb.Code_TOPIC_NOT_FOUND, err.Error())
	}
	return s.refused(pb.Code_NOT_ALLOWED, err.Error())
}
