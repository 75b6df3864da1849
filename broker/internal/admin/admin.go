package admin

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"iter"
	"log/slog"
	"net"
	"net/http"
	"slices"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	dto "github.com/prometheus/client_model/go"

	"github.com/geminga-mq/geminga/broker/internal/admission"
	"github.com/geminga-mq/geminga/broker/internal/console"
	"github.com/geminga-mq/geminga/broker/internal/deletion"
	"github.com/geminga-mq/geminga/broker/internal/directory"
	"github.com/geminga-mq/geminga/broker/internal/events"
	"github.com/geminga-mq/geminga/broker/internal/failover"
	"github.com/geminga-mq/geminga/broker/internal/lookup"
	"github.com/geminga-mq/geminga/broker/internal/losses"
	"github.com/geminga-mq/geminga/broker/internal/registry"
	"github.com/geminga-mq/geminga/broker/internal/schema"
	"github.com/geminga-mq/geminga/broker/internal/websocket"
	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/geo"
	"github.com/geminga-mq/geminga/internal/auth"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/memory"
	"github.com/geminga-mq/geminga/internal/probes"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/policy"
	"github.com/geminga-mq/geminga/storage"
)

const (
	maxBody     = 1 << 20
	readTimeout = time.Minute
	// changeTimeout leaves time to delete or unload a namespace of many thousand topics.
	changeTimeout = 10 * time.Minute
)

// Options are the parts of a node that the API works on.
type Options struct {
	Node           *cluster.Node
	Catalog        *policy.Catalog
	Links          *geo.Links
	Storage        *storage.Service
	Topics         *registry.Registry
	Directory      *directory.Directory
	Lookup         *lookup.Resolver
	Deletions      *deletion.Recorder
	Losses         *losses.Service
	Events         *events.Service
	Schemas        *schema.Registry
	Ownership      *cluster.Ownership
	MetadataMemory *memory.Share
	TopicMetrics   func() iter.Seq[*dto.MetricFamily]
	Failover       *failover.Service
	Sockets        *websocket.Gateway
	Metrics        prometheus.Gatherer    // may be nil
	Probes         *probes.Probes         // may be nil
	Auth           *auth.Authenticator    // if nil, every caller is a superuser
	ConnLimiter    *admission.ConnLimiter // may be nil
	Logger         *slog.Logger
}

type api struct {
	Options
	relayOnly bool         // the node is no broker, and has only Node, Metrics, Auth and Logger
	issuers   auth.Issuers // nil if relayOnly
	origins   http.CrossOriginProtection
	dial      func(ctx context.Context, node, service string) (net.Conn, error)

	replicationWaiters replicationWaiters
	running            *tasks.Group // ends with the server: the changes under way, and the WebSockets being relayed
}

func newAPI(o Options) *api {
	o.Logger = cmp.Or(o.Logger, slog.New(slog.DiscardHandler))
	if o.Metrics == nil {
		o.Metrics = prometheus.Gatherers{}
	}
	a := &api{Options: o, running: tasks.NewGroup(), relayOnly: o.Catalog == nil, dial: o.Node.Dial}
	if !a.relayOnly {
		a.issuers = o.Catalog.Issuers
	}
	return a
}

func (a *api) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if console.Serve(w, r) {
		return
	}
	result, err := a.serve(w, r)
	a.writeResponse(w, r, result, err)
}

func (a *api) writeResponse(w http.ResponseWriter, r *http.Request, result any, err error) {
	status := http.StatusOK
	if err != nil {
		status, result = statusOf(err), map[string]string{"reason": err.Error()}
		if status == http.StatusUnauthorized {
			w.Header().Set("WWW-Authenticate", `Bearer realm="Geminga"`)
		}
		if status == http.StatusServiceUnavailable && r.Context().Err() == nil {
			a.Logger.Warn("an admin request failed", "method", r.Method, "path", r.URL.EscapedPath(), "error", err)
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

func (a *api) serve(w http.ResponseWriter, r *http.Request) (any, error) {
	// A web page could otherwise post to a node on its reader's loopback.
	if err := a.origins.Check(r); err != nil {
		return nil, statusErrorf(http.StatusForbidden, "%v", err)
	}
	ctx, cancel := requestContext(a.running.Context(), w, r)
	defer cancel()
	req := &request{Request: r, ctx: ctx, query: r.URL.Query()}
	path := a.translateV1Path(req, pathSegments(r.URL))
	route, values, found := findRoute(nodeLocalRoutes, r.Method, path)
	var fresh bool
	var err error
	if !found && a.relayOnly {
		if isSocket(r) {
			return a.relaySocket(), nil
		}
		req.body, err = readBody(w, r)
		if err != nil {
			return nil, err
		}
		return a.relay(req)
	}
	if !found {
		route, values, found = findRoute(routes, r.Method, path)
		// An admin's next call may reach another node than the last did. The other routes must answer
		// while the metadata store does not.
		fresh = found && (path[0] == "admin" || path[0] == "lookup" || values["tenant"] != "")
	}
	if !found || isTransactionCoordinatorPath(path) {
		route.needs, route.handle = authenticated, (*api).unknownRoute
	}
	req.pathValues = values
	a.decodePlusAsSpace(req, route)
	if err := a.authorize(req, route.needs, fresh); err != nil {
		return nil, err
	}
	if req.caller.Superuser {
		req.ctx = registry.ForSuperuser(req.ctx)
	}
	req.body, err = readBody(w, r)
	if err != nil {
		return nil, err
	}
	if redirect, err := a.redirectToServingRegion(req); redirect != nil || err != nil {
		return redirect, err
	}
	if err := a.checkMetadataSpace(req, route); err != nil {
		return nil, err
	}
	result, err := route.handle(a, req)
	if err == nil {
		a.audit(req, route)
	}
	return result, err
}

// requestContext cancels a read when its caller hangs up. A change has many steps, so it runs to its end unless the
// server stops. Its connection stays counted meanwhile, so the limit on connections also bounds the changes under way.
func requestContext(server context.Context, w http.ResponseWriter, r *http.Request) (context.Context, context.CancelFunc) {
	if r.Method == get {
		return context.WithTimeout(r.Context(), readTimeout)
	}
	_ = http.NewResponseController(w).SetWriteDeadline(time.Now().Add(changeTimeout + writeTimeout)) // if not, only the answer is lost
	ctx, cancel := context.WithTimeout(context.WithoutCancel(r.Context()), changeTimeout)
	stop := context.AfterFunc(server, cancel)
	return ctx, func() { stop(); cancel() }
}

func (a *api) unknownRoute(r *request) (any, error) {
	path := pathSegments(r.URL)
	if feature := unsupportedFeature(path); feature != "" {
		return nil, statusErrorf(http.StatusNotImplemented, "%s not supported", feature)
	}
	if slices.Contains([]string{"admin", "lookup", "ws", "console", "geminga"}, path[0]) {
		return a.notImplemented(r)
	}
	return nil, statusErrorf(http.StatusNotFound, "there is nothing at %.200s: the admin API is under %s", r.URL.EscapedPath(), v2)
}

func (a *api) notImplemented(r *request) (any, error) {
	return nil, statusErrorf(http.StatusNotImplemented, "%s %.200s is not implemented", r.Method, r.URL.EscapedPath())
}

func readBody(w http.ResponseWriter, r *http.Request) ([]byte, error) {
	body, err := io.ReadAll(http.MaxBytesReader(w, r.Body, maxBody))
	if _, tooLarge := errors.AsType[*http.MaxBytesError](err); tooLarge {
		return nil, statusErrorf(http.StatusRequestEntityTooLarge, "the body is larger than the limit of %d bytes", maxBody)
	}
	if err != nil {
		return nil, statusErrorf(http.StatusBadRequest, "the body could not be read: %v", err)
	}
	return body, nil
}

// plainText is a result that Pulsar sends without JSON's quotes.
type plainText string

func (t plainText) ServeHTTP(w http.ResponseWriter, _ *http.Request) {
	w.Header().Set("Content-Type", "text/plain; charset=utf-8")
	_, _ = io.WriteString(w, string(t)) // the client has gone
}

// httpError is an error with a status of its own.
type httpError struct {
	status int
	reason string
}

func statusErrorf(status int, format string, args ...any) error {
	return &httpError{status: status, reason: fmt.Sprintf(format, args...)}
}

func (f *httpError) Error() string { return f.reason }

// preconditionFailed is Pulsar's answer to a bad name or value.
func preconditionFailed(format string, args ...any) error {
	return statusErrorf(http.StatusPreconditionFailed, format, args...)
}

func statusOf(err error) int {
	if f, ok := errors.AsType[*httpError](err); ok {
		return f.status
	}
	switch code := errcode.Of(err); {
	case code == errcode.NotFound, errcode.Of(err) == errcode.NotFound:
		return http.StatusNotFound
	case code == errcode.Exists, errcode.Of(err) == errcode.Exists, errcode.Of(err) == errcode.Conflict:
		return http.StatusConflict
	case code == errcode.Invalid, code == errcode.Busy, code == errcode.Exceeded, errcode.Of(err) == errcode.Invalid:
		return http.StatusPreconditionFailed
	case code == errcode.NotAllowed:
		return http.StatusMethodNotAllowed
	case errcode.Of(err) == errcode.Malformed:
		return http.StatusBadRequest
	case errors.Is(err, errors.ErrUnsupported):
		return http.StatusNotImplemented
	case errcode.Of(err) == errcode.Forbidden:
		return http.StatusForbidden
	}
	return errcode.Of(err).HTTPStatus()
}

// nonNilSlice returns a copy that is encoded as [] when it is empty, where a nil slice would be null.
func nonNilSlice[T any](items []T) []T { return append([]T{}, items...) }

func fullNames[T fmt.Stringer](items []T) []string {
	full := make([]string, len(items))
	for i, item := range items {
		full[i] = item.String()
	}
	return full
}
