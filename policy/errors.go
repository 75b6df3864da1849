package policy

import (
	"errors"
	"fmt"
)

// The kinds of refusal, for [errors.Is], along with [errors.ErrUnsupported]. A refused write has changed
// nothing. Any other error is temporary, and leaves open whether the write was made.
var (
	ErrNotFound  = errors.New("not found")
	ErrExists    = errors.New("exists already")
	ErrInUse     = errors.New("still in use")
	ErrInvalid   = errors.New("invalid name or value")
	ErrMalformed = errors.New("not the JSON expected")
	ErrForbidden = errors.New("region not allowed")
)

// Programs written for Pulsar compare these two sentences in full.
var (
	errNoTenant    = refuse(ErrNotFound, "Tenant does not exist")
	errNoNamespace = refuse(ErrNotFound, "Namespace does not exist")
)

// refusal is an error whose text is only the reason, for the user. Its kind is for [errors.Is].
type refusal struct {
	kind   error
	reason string
}

func refuse(kind error, format string, args ...any) error {
	return &refusal{kind: kind, reason: fmt.Sprintf(format, args...)}
}

func (r *refusal) Error() string { return r.reason }
func (r *refusal) Unwrap() error { return r.kind }

func invalid(err error) error {
	if err == nil {
		return nil
	}
	return refuse(ErrInvalid, "%v", err)
}
