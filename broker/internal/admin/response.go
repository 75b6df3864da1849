package admin

import (
	"encoding/json"
	"io"
	"log/slog"
	"net/http"

	"github.com/geminga-mq/geminga/internal/errcode"
)

// writeResponse sends what a handler has returned.
func writeResponse(logger *slog.Logger, w http.ResponseWriter, r *http.Request, result any, err error) {
	status := http.StatusOK
	if err != nil {
		status, result = errcode.Of(err).HTTPStatus(), map[string]string{"reason": err.Error()}
		if status == http.StatusUnauthorized {
			w.Header().Set("WWW-Authenticate", `Bearer realm="Geminga"`)
		}
		if status == http.StatusServiceUnavailable && r.Context().Err() == nil {
			logger.Warn("an admin request failed", "method", r.Method, "path", r.URL.EscapedPath(), "error", err)
		}
	}
	switch result := result.(type) {
	case nil:
		w.WriteHeader(http.StatusNoContent)
	case http.Handler:
		result.ServeHTTP(w, r)
	default:
		body, err := json.Marshal(result)
		if err != nil {
			http.Error(w, err.Error(), http.StatusInternalServerError)
			return
		}
		w.Header().Set("Content-Type", "application/json")
		w.WriteHeader(status)
		_, _ = w.Write(body) // the client has gone
	}
}

// plainText is a result that Pulsar sends without JSON's quotes.
type plainText string

func (t plainText) ServeHTTP(w http.ResponseWriter, _ *http.Request) {
	w.Header().Set("Content-Type", "text/plain; charset=utf-8")
	_, _ = io.WriteString(w, string(t)) // the client has gone
}

// pendingRegions answers 204 to a change that every region has heard of, and otherwise 202 with those that will later.
func pendingRegions(regions []string, err error) (any, error) {
	if err != nil || len(regions) == 0 {
		return nil, err
	}
	return http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		writeJSON(w, http.StatusAccepted, jsonObject{"pendingRegions": regions})
	}), nil
}

func writeJSON(w http.ResponseWriter, status int, value any) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(value) // the client has gone
}

// nonNilSlice returns a copy that is encoded as [] when it is empty, where a nil slice would be null.
func nonNilSlice[T any](items []T) []T { return append([]T{}, items...) }

// nonNilMap returns a map that is encoded as {} when it is empty, where a nil map would be null.
func nonNilMap[V any](m map[string]V) map[string]V {
	if m == nil {
		return map[string]V{}
	}
	return m
}
