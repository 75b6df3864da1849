// Package errcode is the one family of errors that a caller can act on. An error has a [Code] and a sentence for the
// user, and one table gives each code's HTTP status and Pulsar error.
//
// An error with no code is [Unavailable]: it is temporary, and leaves open whether the work was done. Every other code
// is a refusal. A code survives wrapping with %w, and calls to other nodes and regions. To drop one, wrap with %v.
package errcode

import (
	"errors"
	"fmt"
	"net/http"

	"github.com/geminga-mq/geminga/internal/wire/pb"
)

// Code is a kind of error. Its text travels between nodes and regions, so it never changes.
type Code string

// To add a code, add it here and to the table.
const (
	None Code = "" // the code of a nil error

	Unavailable Code = "unavailable" // the same request may succeed later
	NotFound    Code = "not-found"
	Exists      Code = "exists"      // what was to be created is there already
	Conflict    Code = "conflict"    // something else needs it, or its present state rules the change out
	Invalid     Code = "invalid"     // a bad name or value
	Busy        Code = "busy"        // connected clients are using it
	Exceeded    Code = "exceeded"    // a count or a size beyond what a policy allows
	NotAllowed  Code = "not-allowed" // this region, or this kind of topic, does not serve the request
	Malformed   Code = "malformed"   // a request that cannot be parsed
	Unsupported Code = "unsupported" // a feature that is not built

	Unauthenticated Code = "unauthenticated"
	Forbidden       Code = "forbidden"

	Unprocessable    Code = "unprocessable" // parsed, but with no meaning
	NotAcceptable    Code = "not-acceptable"
	NotWebSocket     Code = "not-websocket"
	RequestTooLarge  Code = "request-too-large"
	ResponseTooLarge Code = "response-too-large"
	NoSpace          Code = "no-space" // in the metadata store
	Internal         Code = "internal"

	InvalidSchema      Code = "invalid-schema"
	IncompatibleSchema Code = "incompatible-schema"

	InvalidTopicName    Code = "invalid-topic-name"
	NoSubscription      Code = "no-subscription" // it does not exist, and the client may not make it
	NoConsumer          Code = "no-consumer"
	ProducerBusy        Code = "producer-busy"
	ConsumerBusy        Code = "consumer-busy"
	KeysTaken           Code = "keys-taken"            // another consumer has the hash slots
	QuotaHoldProducer   Code = "quota-hold-producer"   // the producer is to keep its messages until there is room
	QuotaRejectProducer Code = "quota-reject-producer" // the producer is to fail its messages while there is no room
	Fenced              Code = "fenced"                // the producer cannot have the topic to itself, or has lost it
	Terminated          Code = "terminated"            // the topic takes no more messages
	BadChecksum         Code = "bad-checksum"
	NotSaved            Code = "not-saved" // an acknowledgement could not be stored
)

type mapping struct {
	code   Code
	status int
	pulsar pb.Code
}

// Pulsar's clients give up for good on most errors, some even while reconnecting, but all retry SERVICE_NOT_READY.
// The first row that has a status is what the status alone stands for.
var table = []mapping{
	{Unavailable, http.StatusServiceUnavailable, pb.Code_SERVICE_NOT_READY},
	{NotFound, http.StatusNotFound, pb.Code_TOPIC_NOT_FOUND},
	{Exists, http.StatusConflict, pb.Code_NOT_ALLOWED},
	{Conflict, http.StatusConflict, pb.Code_NOT_ALLOWED},
	{Invalid, http.StatusPreconditionFailed, pb.Code_NOT_ALLOWED},
	{Busy, http.StatusPreconditionFailed, pb.Code_NOT_ALLOWED},
	{Exceeded, http.StatusPreconditionFailed, pb.Code_NOT_ALLOWED},
	{NotAllowed, http.StatusMethodNotAllowed, pb.Code_NOT_ALLOWED},
	{Malformed, http.StatusBadRequest, pb.Code_NOT_ALLOWED},
	{Unsupported, http.StatusNotImplemented, pb.Code_NOT_ALLOWED},
	{Unauthenticated, http.StatusUnauthorized, pb.Code_AUTHENTICATION_ERROR},
	{Forbidden, http.StatusForbidden, pb.Code_AUTHORIZATION_ERROR},
	{Unprocessable, http.StatusUnprocessableEntity, pb.Code_NOT_ALLOWED},
	{NotAcceptable, http.StatusNotAcceptable, pb.Code_NOT_ALLOWED},
	{NotWebSocket, http.StatusUpgradeRequired, pb.Code_NOT_ALLOWED},
	{RequestTooLarge, http.StatusRequestEntityTooLarge, pb.Code_NOT_ALLOWED},
	{ResponseTooLarge, http.StatusBadGateway, pb.Code_NOT_ALLOWED},
	{NoSpace, http.StatusInsufficientStorage, pb.Code_SERVICE_NOT_READY},
	{Internal, http.StatusInternalServerError, pb.Code_SERVICE_NOT_READY},
	{InvalidSchema, http.StatusUnprocessableEntity, pb.Code_INCOMPATIBLE_SCHEMA},
	{IncompatibleSchema, http.StatusConflict, pb.Code_INCOMPATIBLE_SCHEMA},
	{InvalidTopicName, http.StatusPreconditionFailed, pb.Code_INVALID_TOPIC_NAME},
	{NoSubscription, http.StatusNotFound, pb.Code_SUBSCRIPTION_NOT_FOUND},
	{NoConsumer, http.StatusNotFound, pb.Code_CONSUMER_NOT_FOUND},
	{ProducerBusy, http.StatusConflict, pb.Code_PRODUCER_BUSY},
	{ConsumerBusy, http.StatusConflict, pb.Code_CONSUMER_BUSY},
	{KeysTaken, http.StatusConflict, pb.Code_CONSUMER_ASSIGN_ERROR},
	{QuotaHoldProducer, http.StatusServiceUnavailable, pb.Code_PRODUCER_BLOCKED_QUOTA_EXCEEDED_ERROR},
	{QuotaRejectProducer, http.StatusServiceUnavailable, pb.Code_PRODUCER_BLOCKED_QUOTA_EXCEEDED_EXCEPTION},
	{Fenced, http.StatusServiceUnavailable, pb.Code_PRODUCER_FENCED},
	{Terminated, http.StatusServiceUnavailable, pb.Code_TOPIC_TERMINATED},
	{BadChecksum, http.StatusBadRequest, pb.Code_CHECKSUM_ERROR},
	{NotSaved, http.StatusServiceUnavailable, pb.Code_PERSISTENCE_ERROR},
}

// row treats a code that only a later release knows as Unavailable.
func (c Code) row() mapping {
	for _, row := range table {
		if row.code == c {
			return row
		}
	}
	return table[0]
}

// HTTPStatus returns the status with which the admin API reports the code.
func (c Code) HTTPStatus() int { return c.row().status }

// Pulsar returns the error with which the binary protocol reports the code.
func (c Code) Pulsar() pb.Code { return c.row().pulsar }

// FromHTTPStatus returns the most general code that has a status.
func FromHTTPStatus(status int) Code {
	for _, row := range table {
		if row.status == status {
			return row.code
		}
	}
	return Internal
}

type codedError struct {
	error
	code Code
}

func (e *codedError) Unwrap() error { return e.error }

// Errorf is fmt.Errorf for an error that has the code. The code adds nothing to the text.
func (c Code) Errorf(format string, args ...any) error { return c.Wrap(fmt.Errorf(format, args...)) }

// Wrap gives an error the code, in place of any that it has. It returns nil for nil.
func (c Code) Wrap(err error) error {
	if err == nil {
		return nil
	}
	return &codedError{error: err, code: c.row().code}
}

// Of returns the code that an error was given last.
func Of(err error) Code {
	if err == nil {
		return None
	}
	if coded, ok := errors.AsType[*codedError](err); ok {
		return coded.code
	}
	return Unavailable
}

// Ignore returns nil for an error that has the code, and any other error as it is.
func Ignore(code Code, err error) error {
	if Of(err) == code {
		return nil
	}
	return err
}
