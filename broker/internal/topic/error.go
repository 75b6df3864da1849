package topic

import (
	"errors"
	"fmt"
)

// Code is the kind of an Error. Each frontend maps it to its own protocol.
type Code int

const (
	// Unavailable is temporary: the same request may succeed later.
	Unavailable Code = iota
	// NotFound is a namespace, topic or subscription that does not exist.
	NotFound
	// Exists is something that was to be created, and is there already.
	Exists
	// Busy is something that other clients are using.
	Busy
	// NotAllowed is a request that this region does not serve.
	NotAllowed
	// Invalid is a bad name or value.
	Invalid
	// Exceeded is a count or a size beyond what a policy allows.
	Exceeded
	// NoSubscription is a subscription that does not exist, and that a client may not make.
	NoSubscription
	// KeysTaken is a consumer that asks for hash slots which another has.
	KeysTaken
	// QuotaHoldProducer asks a producer to keep its messages until there is room for them.
	QuotaHoldProducer
	// QuotaRejectProducer asks a producer to fail its messages while there is no room.
	QuotaRejectProducer
	// Fenced is a producer that cannot have the topic to itself, or has lost it.
	Fenced
	// Terminated is a topic that takes no more messages.
	Terminated
)

// Error is a refusal, with a sentence for the user. Every error that this
// package returns is one.
type Error struct {
	Code   Code
	Reason string
}

func (e *Error) Error() string { return e.Reason }

// CodeOf returns the code of an error. One that has none is temporary.
func CodeOf(err error) Code {
	if e, ok := errors.AsType[*Error](err); ok {
		return e.Code
	}
	return Unavailable
}

func refuse(code Code, format string, args ...any) error {
	return &Error{Code: code, Reason: fmt.Sprintf(format, args...)}
}
