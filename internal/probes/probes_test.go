package probes

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/synctest"
)

func TestAnswersFollowTheNodesLife(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := Start(slog.New(slog.DiscardHandler), net.Listener(nil))
		defer p.Close()
		expect := func(path string, status int, body string) {
			t.Helper()
			w := httptest.NewRecorder()
			p.serveDuringStartup(w, httptest.NewRequest(http.MethodGet, path, nil))
			if w.Code != status || !strings.Contains(w.Body.String(), body) || strings.Contains(w.Body.String(), "secret") {
				t.Errorf("%s: got %d %q, want %d %q", path, w.Code, w.Body, status, body)
			}
		}
		expect("/healthz", http.StatusOK, "ok")
		expect("/readyz", http.StatusServiceUnavailable, "not ready")
		expect("/admin/v2/tenants", http.StatusServiceUnavailable, "still starting")

		go expect("/admin/v2/tenants", http.StatusOK, "from the API")
		synctest.Wait()
		var trouble error
		p.Started(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, "from the API") }),
			func(context.Context) error { return trouble })
		synctest.Wait()
		expect("/readyz", http.StatusOK, "ok")

		trouble = errors.New("a secret")
		expect("/readyz", http.StatusServiceUnavailable, "not ready")
		trouble = nil
		p.Stopping()
		expect("/readyz", http.StatusServiceUnavailable, "not ready")
		expect("/healthz", http.StatusOK, "ok")
	})
}
