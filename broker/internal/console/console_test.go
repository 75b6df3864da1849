package console

import (
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
)

func TestServe(t *testing.T) {
	ask := func(path, header, value string) (*httptest.ResponseRecorder, bool) {
		w, r := httptest.NewRecorder(), httptest.NewRequest(http.MethodGet, path, nil)
		r.Header.Set(header, value)
		return w, Serve(w, r)
	}
	for path, want := range map[string]int{
		"/console/": http.StatusOK, "/console/pages/topic.js": http.StatusOK, "/console": http.StatusFound, "/": http.StatusFound,
		"/console/pages": http.StatusNotFound, "/console/../console.go": http.StatusNotFound,
	} {
		if w, served := ask(path, "Accept", "text/html"); !served || w.Code != want {
			t.Errorf("%s: got %d, want %d", path, w.Code, want)
		}
	}
	for _, path := range []string{"/", "/consoles", "/metrics"} {
		if _, served := ask(path, "Accept", "*/*"); served {
			t.Errorf("%s was taken from the API", path)
		}
	}
	page, _ := ask("/console/", "Accept", "*/*")
	if policy := page.Header().Get("Content-Security-Policy"); !strings.HasPrefix(policy, "default-src 'none'") || strings.Contains(policy, "unsafe") {
		t.Errorf("the policy is %q", policy)
	}
	if again, _ := ask("/console/", "If-None-Match", page.Header().Get("ETag")); again.Code != http.StatusNotModified {
		t.Errorf("a file that the browser has gets %d", again.Code)
	}
}
