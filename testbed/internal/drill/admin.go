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
}

// refusal is an answer other than success.
type refusal struct {
	status int
	reason string
}

func (r refusal) Error() string { return fmt.Sprintf("%s (HTTP %d)", r.reason, r.status) }

// final reports whether asking again could change nothing.
func final(err error) bool {
	var r refusal
	return errors.As(err, &r) && slices.Contains([]int{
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
		if err = a.callNode(ctx, address, method, path, body, result); err == nil || final(err) {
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

// eventually tries until an attempt succeeds, fails for good, or has begun after the limit.
func eventually(ctx context.Context, limit time.Duration, attempt func() error) error {
	for deadline := time.Now().Add(limit); ; {
		late := time.Now().After(deadline)
		err := attempt()
		switch {
		case err == nil, final(err):
			return err
		case late:
			return fmt.Errorf("after %v, %w", limit, err)
		}
		if stopped := sleep(ctx, pollInterval); stopped != nil {
			return fmt.Errorf("%w (%w)", err, stopped)
		}
	}
}

func sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
