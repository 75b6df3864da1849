// Package console serves the web console's files. They are the same for everybody and hold no data: the page
// gets that from the admin API, with its user's credentials.
package console

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"embed"
	"fmt"
	"net/http"
	"path"
	"strings"
	"time"
)

const root = "/console/"

// contentPolicy lets the page load its own files, call its own node, and nothing else. With no Trusted Types
// policy allowed, the browser also refuses every way of turning a string into markup.
const contentPolicy = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; " +
	"base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"

//go:embed static/*.html static/*.svg static/*.css static/*.js static/pages/*.js
var files embed.FS

// contentTypes does not depend on the machine's own table, which may be wrong about scripts.
var contentTypes = map[string]string{
	".html": "text/html; charset=utf-8", ".css": "text/css; charset=utf-8", ".js": "text/javascript; charset=utf-8", ".svg": "image/svg+xml",
}

// Serve answers a request that is for the console, and reports whether it was.
func Serve(w http.ResponseWriter, r *http.Request) bool {
	name, inside := strings.CutPrefix(r.URL.Path, root)
	switch {
	case r.Method != http.MethodGet && r.Method != http.MethodHead:
		return false
	case inside:
		serveFile(w, r, name)
	case r.URL.Path+"/" == root, r.URL.Path == "/" && strings.Contains(r.Header.Get("Accept"), "text/html"):
		w.Header().Set("Location", root[1:]) // relative, for a balancer that adds a prefix
		w.WriteHeader(http.StatusFound)
	default:
		return false
	}
	return true
}

func serveFile(w http.ResponseWriter, r *http.Request, name string) {
	name = cmp.Or(name, "index.html")
	content, err := files.ReadFile("static/" + name)
	if err != nil {
		http.Error(w, "The console has no such file. It starts at "+root, http.StatusNotFound)
		return
	}
	header := w.Header()
	header.Set("Content-Type", contentTypes[path.Ext(name)])
	header.Set("Content-Security-Policy", contentPolicy)
	header.Set("X-Content-Type-Options", "nosniff")
	header.Set("Referrer-Policy", "no-referrer")
	// The browser asks each time, so that after an upgrade it does not mix two versions.
	header.Set("Cache-Control", "no-cache")
	header.Set("ETag", fmt.Sprintf(`"%x"`, sha256.Sum256(content)))
	http.ServeContent(w, r, name, time.Time{}, bytes.NewReader(content))
}
