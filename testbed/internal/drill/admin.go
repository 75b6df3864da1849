package drill

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"time"

	"github.com/geminga-mq/geminga/testbed/internal/poll"
)

const (
	callTimeout  = 15 * time.Second
	pollInterval = 200 * time.Millisecond
	maxAnswer    = 256 << 20
)

// loopback ignores proxy variables and keeps no connection that could hold up a node's stop.
var loopback = &http.Client{Transport: &http.Transport{DisableKeepAlives: true}}

// admin calls the admin API of any region.
type admin struct {
	// addresses returns those of a region's nodes that may answer.
	addresses func(region string) []string
	send      func(*http.Request) (*http.Response, error)
	// patience is how long the deployment may take to recover.
	patience time.Duration
}

// refusal is an answer other than success.
type refusal struct {
	status int
	reason string
}

func (r refusal) Error() string { return fmt.Sprintf("%s (HTTP %d)", r.reason, r.status) }

// Final reports whether asking again could change nothing.
func (r refusal) Final() bool {
	return slices.Contains([]int{
		http.StatusBadRequest, http.StatusUnauthorized, http.StatusForbidden, http.StatusMethodNotAllowed, http.StatusNotImplemented,
	}, r.status)
}

func hasStatus(err error, status int) bool {
	var r refusal
	return errors.As(err, &r) && r.status == status
}

// call asks one node of the region after another, until one succeeds. A result that is a *string gets the answer as it is.
func (a admin) call(ctx context.Context, region, method, path string, body, result any) error {
	err := fmt.Errorf("no node of %s is running", region)
	for _, address := range a.addresses(region) {
		if err = a.callNode(ctx, address, method, path, body, result); err == nil || poll.IsFinal(err) {
			break
		}
	}
	return err
}

func (a admin) callNode(ctx context.Context, address, method, path string, body, result any) (err error) {
	var text []byte
	if body != nil {
		if text, err = json.Marshal(body); err != nil {
			return err
		}
	}
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, method, address+path, bytes.NewReader(text))
	if err != nil {
		return err
	}
	request.Header.Set("Content-Type", "application/json")
	response, err := a.send(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if text, err = io.ReadAll(io.LimitReader(response.Body, maxAnswer)); err != nil {
		return err
	}
	raw, wantsRaw := result.(*string)
	switch {
	case response.StatusCode >= http.StatusMultipleChoices:
		answer := struct{ Reason string }{http.StatusText(response.StatusCode)}
		_ = json.Unmarshal(text, &answer) // not every refusal is JSON
		return refusal{response.StatusCode, answer.Reason}
	case wantsRaw:
		*raw = string(bytes.TrimSpace(text))
	case result != nil && len(text) > 0:
		return json.Unmarshal(text, result)
	}
	return nil
}

// retry repeats an attempt until it succeeds, is refused for good, or the patience is used up.
func (a admin) retry(ctx context.Context, attempt func() error) error {
	return poll.Until(ctx, a.patience, pollInterval, attempt)
}

// unless takes a refusal with the status for success.
func unless(err error, status int) error {
	if hasStatus(err, status) {
		return nil
	}
	return err
}
