package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"time"

	"github.com/spf13/cobra"
)

// How commands call the routes of a node.

const maxResponseBytes = 256 << 20

// registerAdmin is register for a command that needs the admin API.
func (s *nodeClient) registerAdmin(cmd *cobra.Command) {
	s.register(cmd)
	s.httpOnly = true
	cmd.Flags().Lookup("url").Usage = "a node's http(s):// `address` (default $GEMINGA_URL, or " + defaultURL + ")"
}

// probeAdmin is probe for a command that needs the admin API.
func (s *nodeClient) probeAdmin(ctx context.Context) error {
	address, err := s.address()
	switch {
	case err != nil:
		return err
	case !isHTTP(address):
		return usagef("this command needs a node's http:// address, not %s", address)
	case s.timeout == 0:
		return usagef("--timeout must be more than 0")
	}
	return s.probe(ctx)
}

// callAdmin calls a route, which may have a query, and decodes its answer into result unless that is nil.
func (s *nodeClient) callAdmin(ctx context.Context, method, route string, result any) error {
	return s.callAdminWithBody(ctx, method, route, nil, result)
}

// errUnanswered marks a call that may or may not have been acted on.
var errUnanswered = errors.New("did not answer")

func unansweredError(address *url.URL, cause error) error {
	if errors.Is(cause, context.DeadlineExceeded) {
		return fmt.Errorf("%s %w in time; check the node, or allow more with --timeout", address, errUnanswered)
	}
	return fmt.Errorf("%s %w (%w); check the node, or name another with --url", address, errUnanswered, cause)
}

// callAdminWithBody is callAdmin with a body, which is sent as JSON.
func (s *nodeClient) callAdminWithBody(ctx context.Context, method, route string, body, result any) error {
	address, err := s.address()
	if err != nil {
		return err
	}
	var sent io.Reader
	if body != nil {
		text, err := json.Marshal(body)
		if err != nil {
			return err
		}
		sent = bytes.NewReader(text)
	}
	ctx, cancel := context.WithTimeout(ctx, time.Duration(s.timeout))
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, method, address.String()+"/"+route, sent)
	if err != nil {
		return err
	}
	switch status, _, answer, err := s.do(request, maxResponseBytes); {
	case errors.Is(ctx.Err(), context.Canceled):
		return errInterrupted
	case err != nil:
		return unansweredError(address, err)
	case status >= http.StatusMultipleChoices:
		return refusalOf(status, answer)
	case result != nil && json.Unmarshal(answer, result) != nil:
		return fmt.Errorf("the answer of %s cannot be read; check that --url names a node of this version", address)
	}
	return nil
}
