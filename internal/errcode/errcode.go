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

// None is the code of a nil error.
const None Code = ""

// Pulsar's clients give up for good on most errors, some even while reconnecting, but all retry SERVICE_NOT_READY.
// The first code that has a status is what the status alone stands for.
var (
	// The same request may succeed later.
	Unavailable = define("unavailable", http.StatusServiceUnavailable, pb.Code_SERVICE_NOT_READY)
	NotFound    = define("not-found", http.StatusNotFound, pb.Code_TOPIC_NOT_FOUND)
	Exists      = refusal("exists", http.StatusConflict)              // what was to be created is there already
	Conflict    = refusal("conflict", http.StatusConflict)            // something else needs it, or its present state rules the change out
	Invalid     = refusal("invalid", http.StatusPreconditionFailed)   // a bad name or value
	Busy        = refusal("busy", http.StatusPreconditionFailed)      // connected clients are using it
	Exceeded    = refusal("exceeded", http.StatusPreconditionFailed)  // a count or a size beyond what a policy allows
	NotAllowed  = refusal("not-allowed", http.StatusMethodNotAllowed) // this region, or this kind of topic, does not serve the request
	Malformed   = refusal("malformed", http.StatusBadRequest)         // a request that cannot be parsed
	Unsupported = refusal("unsupported", http.StatusNotImplemented)   // a feature that is not built

	Unauthenticated = define("unauthenticated", http.StatusUnauthorized, pb.Code_AUTHENTICATION_ERROR)
	Forbidden       = define("forbidden", http.StatusForbidden, pb.Code_AUTHORIZATION_ERROR)

	Unprocessable    = refusal("unprocessable", http.StatusUnprocessableEntity) // parsed, but with no meaning
	NotAcceptable    = refusal("not-acceptable", http.StatusNotAcceptable)
	NotWebSocket     = refusal("not-websocket", http.StatusUpgradeRequired)
	RequestTooLarge  = refusal("request-too-large", http.StatusRequestEntityTooLarge)
	ResponseTooLarge = refusal("response-too-large", http.StatusBadGateway)
	// The metadata store is full.
	NoSpace  = define("no-space", http.StatusInsufficientStorage, pb.Code_SERVICE_NOT_READY)
	Internal = define("internal", http.StatusInternalServerError, pb.Code_SERVICE_NOT_READY)

	InvalidSchema      = define("invalid-schema", http.StatusUnprocessableEntity, pb.Code_INCOMPATIBLE_SCHEMA)
	IncompatibleSchema = define("incompatible-schema", http.StatusConflict, pb.Code_INCOMPATIBLE_SCHEMA)

	InvalidTopicName = define("invalid-topic-name", http.StatusPreconditionFailed, pb.Code_INVALID_TOPIC_NAME)
	// The subscription does not exist, and the client may not make it.
	NoSubscription = define("no-subscription", http.StatusNotFound, pb.Code_SUBSCRIPTION_NOT_FOUND)
	NoConsumer     = define("no-consumer", http.StatusNotFound, pb.Code_CONSUMER_NOT_FOUND)
	ProducerBusy   = define("producer-busy", http.StatusConflict, pb.Code_PRODUCER_BUSY)
	ConsumerBusy   = define("consumer-busy", http.StatusConflict, pb.Code_CONSUMER_BUSY)
	// Another consumer has the hash slots.
	KeysTaken = define("keys-taken", http.StatusConflict, pb.Code_CONSUMER_ASSIGN_ERROR)
	// The producer is to keep its messages until there is room.
	QuotaHoldProducer = define("quota-hold-producer", http.StatusServiceUnavailable, pb.Code_PRODUCER_BLOCKED_QUOTA_EXCEEDED_ERROR)
	// The producer is to fail its messages while there is no room.
	QuotaRejectProducer = define("quota-reject-producer", http.StatusServiceUnavailable, pb.Code_PRODUCER_BLOCKED_QUOTA_EXCEEDED_EXCEPTION)
	// The producer cannot have the topic to itself, or has lost it.
	Fenced = define("fenced", http.StatusServiceUnavailable, pb.Code_PRODUCER_FENCED)
	// The topic takes no more messages.
	Terminated  = define("terminated", http.StatusServiceUnavailable, pb.Code_TOPIC_TERMINATED)
	BadChecksum = define("bad-checksum", http.StatusBadRequest, pb.Code_CHECKSUM_ERROR)
	// An acknowledgement could not be stored.
	NotSaved = define("not-saved", http.StatusServiceUnavailable, pb.Code_PERSISTENCE_ERROR)
)

type mapping struct {
	code   Code
	status int
	pulsar pb.Code
}

// table has a row for each code, in the order above.
var table []mapping

func define(code Code, status int, pulsar pb.Code) Code {
	table = append(table, mapping{code, status, pulsar})
	return code
}

// refusal defines a code for which Pulsar has no error of its own.
func refusal(code Code, status int) Code { return define(code, status, pb.Code_NOT_ALLOWED) }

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
