// Package websocket is the frontend for Pulsar's WebSocket API: producers, consumers and readers that speak JSON.
//
// The [Gateway] serves each socket as a session, on the node that the client has reached. For each partition the
// session has a partitionProducer or a partitionConsumer, which holds a brokerConn to the partition's owner and speaks
// the binary protocol on it, with the caller's own credentials.
//
// The messages that a session holds are charged to its tenant, in its buffer.
package websocket

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"math"
	"net"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	ws "github.com/coder/websocket"

	"github.com/geminga-mq/geminga/broker/internal/directory"
	"github.com/geminga-mq/geminga/broker/internal/input"
	"github.com/geminga-mq/geminga/broker/internal/lookup"
	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/auth"
	"github.com/geminga-mq/geminga/internal/clientport"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/memory"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/internal/wire/pb"
)

// Options configure a Gateway. All are required.
type Options struct {
	Node           *cluster.Node
	Lookup         *lookup.Resolver
	Directory      *directory.Directory
	MaxMessageSize int
	// KeepAlive is how often a client is pinged. It has twice as long to answer, or to take a message.
	KeepAlive time.Duration
	// Secured says that the node checks credentials.
	Secured bool
	Memory  memory.Shares
	Logger  *slog.Logger
}

type Gateway struct {
	Options
	tasks    *tasks.Group
	sessions sync.Map // the keys are the open ones
}

func New(o Options) *Gateway {
	g := &Gateway{Options: o, tasks: tasks.NewGroup()}
	g.tasks.Every(stuckCheckInterval, g.closeStuck)
	return g
}

// Close closes every socket, and waits for its goroutines.
func (g *Gateway) Close() { g.tasks.Stop() }

// closeStuck closes the sockets that keep their tenant's others waiting. What had no receipt or ack is sent again.
func (g *Gateway) closeStuck(context.Context) {
	now := time.Now()
	for key := range g.sessions.Range {
		if s := key.(*session); s.buffer.stuck(now) {
			s.end(errStuck)
		}
	}
}

type Role int

// A Reader is a consumer whose place nobody keeps.
const (
	Producer Role = iota
	Consumer
	Reader
)

// Request is what the path of an upgrade asks for, and who asks.
type Request struct {
	Role         Role
	Topic        names.Topic
	Subscription string
	Credentials  auth.Credentials
}

// Serve attaches to the topic, upgrades the connection and serves it to its end.
// It returns an error, which [Kind] explains, only if it has not answered.
func (g *Gateway) Serve(w http.ResponseWriter, r *http.Request, request Request) error {
	if !strings.EqualFold(r.Header.Get("Upgrade"), "websocket") {
		return refusal(errcode.NotWebSocket, "this path takes only WebSocket connections")
	}
	if !g.trustsOrigin(r, request.Credentials) {
		return refusal(errcode.Forbidden, "a page from another origin needs a token to connect")
	}
	if region, moved := g.Lookup.RedirectRegion(r.Context(), request.Topic, false); moved {
		region, err := region.Via(clientport.ListenerOfRequest(r))
		if err != nil {
			return &clientError{kind: errcode.Of(err), reason: err.Error()}
		}
		addresses := region.HTTP
		if r.TLS != nil || addresses == "" {
			addresses = region.HTTPS
		}
		if first, _, _ := strings.Cut(addresses, ","); first != "" {
			http.Redirect(w, r, strings.TrimSuffix(first, "/")+r.URL.RequestURI(), http.StatusTemporaryRedirect)
			return nil
		}
		return errElsewhere(region.Name)
	}
	outcome := make(chan error, 1)
	if !g.tasks.Go(func(ctx context.Context) { outcome <- g.serve(ctx, w, r, request) }) {
		return errStopping
	}
	return <-outcome
}

// trustsOrigin keeps a web page from using what its reader's browser can reach or
// would add by itself: a private network, a password, a certificate. Browsers let
// any page open a socket anywhere, and only say where it is from.
func (g *Gateway) trustsOrigin(r *http.Request, credentials auth.Credentials) bool {
	header := r.Header.Get("Origin")
	if header == "" || g.Secured && credentials.Method == auth.Token {
		return true
	}
	origin, err := url.Parse(header)
	if err != nil {
		return false
	}
	local := origin.Hostname() == "localhost" || net.ParseIP(origin.Hostname()).IsLoopback()
	return strings.EqualFold(origin.Host, r.Host) || local && !g.Secured
}

// endpoint is the part of a session that depends on its role.
type endpoint interface {
	// attach returns once every partition is attached.
	attach() error
	// send writes to the socket until the session ends.
	send() error
	// handle acts on one frame from the client.
	handle(frame []byte) error
}

// session is one socket, with its broker connections.
type session struct {
	*Gateway
	Request
	address string
	socket  *ws.Conn
	buffer  *buffer
	paused  atomic.Bool // we are the reason that the socket is not read

	ctx     context.Context // ends with the session, for a cause that the client is told
	end     context.CancelCauseFunc
	running sync.WaitGroup
}

// spawn runs a part of the session, which ends if that fails.
func (s *session) spawn(part func() error) {
	s.running.Go(func() {
		if err := part(); err != nil {
			s.end(err)
		}
	})
}

func (g *Gateway) serve(ctx context.Context, w http.ResponseWriter, r *http.Request, request Request) error {
	s := &session{
		Gateway: g, Request: request, address: r.RemoteAddr,
		buffer: newBuffer(g.Memory, request.Topic.Namespace.Tenant),
	}
	defer s.buffer.close()
	s.ctx, s.end = context.WithCancelCause(context.Background())
	g.sessions.Store(s, nil)
	defer g.sessions.Delete(s)
	defer s.running.Wait()
	defer s.end(nil)
	defer context.AfterFunc(ctx, func() { s.end(errStopping) })()

	q := &query{Reader: input.NewReader(r.URL)}
	var e endpoint
	readLimit := int64(maxCommand)
	if s.Role == Producer {
		e, readLimit = newProducer(s, q), int64(g.MaxMessageSize/3*4+maxCommand)
	} else {
		e = newConsumer(s, q)
	}
	if q.err != nil {
		return q.err
	}
	stop := context.AfterFunc(r.Context(), func() { s.end(errHungUp) })
	err := e.attach()
	stop()
	if err != nil {
		return err
	}
	q.Needless("token") // the caller has been authenticated
	q.Warn(w.Header())
	// The origin has been checked.
	s.socket, err = ws.Accept(gatheringUpgrade{w}, r, &ws.AcceptOptions{InsecureSkipVerify: true})
	if err != nil {
		return nil // Accept has answered
	}
	s.socket.SetReadLimit(readLimit)

	// The socket is read until it is closed, which is after the broker connections have been.
	var reading sync.WaitGroup
	defer reading.Wait()
	reading.Go(func() { s.end(s.read(e, readLimit)) })
	s.spawn(e.send)
	s.spawn(s.keepAlive)
	<-s.ctx.Done()
	cut := time.AfterFunc(2*closeGracePeriod, func() { _ = s.socket.CloseNow() }) // a write may be stuck
	defer cut.Stop()
	s.running.Wait()
	cause := context.Cause(s.ctx)
	if c, ok := e.(*consumer); ok {
		cause = c.outcome(cause)
	}
	_ = s.socket.Close(closeFrame(cause)) // the client may have gone
	return nil
}

func (s *session) read(e endpoint, limit int64) error {
	for s.ctx.Err() == nil {
		frame, err := s.readFrame(limit)
		if err != nil {
			return errHungUp
		}
		s.paused.Store(true)
		err = e.handle(frame)
		s.paused.Store(false)
		if err != nil {
			return err
		}
	}
	return nil
}

// readFrame returns the next frame. A producer's holds its cost of the buffer. A large one is
// read only once there is room, and since its size shows only at its end, that is room for the largest.
func (s *session) readFrame(limit int64) ([]byte, error) {
	_, in, err := s.socket.Reader(context.Background())
	if err != nil {
		return nil, err
	}
	if s.Role != Producer {
		return io.ReadAll(in)
	}
	var frame bytes.Buffer
	if _, err := frame.ReadFrom(io.LimitReader(in, maxCommand)); err != nil {
		return nil, err
	}
	whole, reserved := frame.Len() < maxCommand, limit
	if whole {
		reserved = costOf(int64(frame.Len()), 0)
	}
	s.paused.Store(true)
	err = s.buffer.acquire(s.ctx, reserved, func() bool { return true })
	s.paused.Store(false)
	if err == nil && !whole {
		_, err = frame.ReadFrom(in)
		s.buffer.adjust(costOf(int64(frame.Len()), 0) - reserved)
	}
	return frame.Bytes(), err
}

// write is not cut short when the session ends, since that would leave no way to say why.
func (s *session) write(frame []byte) error {
	ctx, cancel := context.WithTimeout(context.Background(), 2*s.KeepAlive)
	defer cancel()
	return s.socket.Write(ctx, ws.MessageText, frame)
}

func (s *session) keepAlive() error {
	for tasks.Sleep(s.ctx, s.KeepAlive) {
		ctx, cancel := context.WithTimeout(s.ctx, 2*s.KeepAlive)
		err := s.socket.Ping(ctx)
		cancel()
		if errors.Is(err, context.DeadlineExceeded) && !s.paused.Load() {
			return fmt.Errorf("no answer to a ping within %v", 2*s.KeepAlive)
		}
	}
	return nil
}

// query reads the parameters of an upgrade, and keeps the first error.
type query struct {
	*input.Reader
	err error
}

func (q *query) refuse(name, want string) {
	if q.err == nil {
		q.err = badInput(0, "the parameter %s is %.100q, and should be %s", name, q.Get(name), want)
	}
}

func (q *query) number(name string, unset, least, most int64) int64 {
	if !q.Has(name) {
		return unset
	}
	n, err := strconv.ParseInt(q.Get(name), 10, 64)
	if err != nil || n < least || n > most {
		q.refuse(name, fmt.Sprintf("a number from %d to %d", least, most))
		return unset
	}
	return n
}

// size reads the length of a queue. As in Pulsar, one that is too long is cut down.
func (q *query) size(name string) int {
	const most = 1000
	n := q.number(name, most, 0, math.MaxInt32)
	if n == 0 && name == "maxPendingMessages" {
		return most
	}
	return int(min(max(n, 1), most))
}

func (q *query) millis(name string, unset time.Duration) time.Duration {
	return time.Duration(q.number(name, unset.Milliseconds(), 0, math.MaxInt32)) * time.Millisecond
}

// choice returns the place of a parameter among the choices. The first is the default.
func (q *query) choice(name string, choices ...string) int {
	i := slices.IndexFunc(choices, func(choice string) bool { return strings.EqualFold(choice, q.Get(name)) })
	if i < 0 && q.Has(name) {
		q.refuse(name, "one of "+strings.Join(choices, ", "))
	}
	return max(i, 0)
}

func (q *query) flag(name string) bool { return q.choice(name, "false", "true") == 1 }

// Pulsar's codes for what can go wrong on a socket.
const (
	codeProducer       = 1
	codeSubscribe      = 2
	codeJSON           = 3
	codeAuthentication = 5
	codeAuthorization  = 6
	codePayload        = 7
	codeUnknown        = 8

	// A close frame cannot carry such a code as it is, so it goes in the range that is left to applications.
	closeBase      = 4000
	maxCloseReason = 123
)

// clientError is an error that the client is told of: by kind before the upgrade, and by code after it. It is no
// errcode error, since Pulsar's WebSocket API has codes of its own, and other statuses than its admin API.
type clientError struct {
	kind   errcode.Code
	code   int
	reason string
	// retryable says that an attempt to attach again may succeed.
	retryable bool
}

func (p *clientError) Error() string { return p.reason }

var (
	errStopping     = errors.New("the node is stopping")
	errHungUp       = errors.New("the client has gone")
	errUnsubscribed = errors.New("unsubscribed")
)

func refusal(kind errcode.Code, reason string) error { return &clientError{kind: kind, reason: reason} }

func errElsewhere(region string) error {
	return refusal(errcode.Unavailable, "the topic's clients are served in region "+region+": connect there")
}

func badInput(code int, format string, args ...any) error {
	return &clientError{kind: errcode.Malformed, code: code, reason: fmt.Sprintf(format, args...)}
}

func (s *session) refused(code pb.Code, reason string) error {
	p := &clientError{kind: errcode.Unavailable, code: codeSubscribe, reason: reason}
	if s.Role == Producer {
		p.code = codeProducer
	}
	switch code {
	case pb.Code_AUTHENTICATION_ERROR:
		p.kind, p.code = errcode.Unauthenticated, codeAuthentication
	case pb.Code_AUTHORIZATION_ERROR:
		p.kind, p.code = errcode.Forbidden, codeAuthorization
	case pb.Code_TOPIC_NOT_FOUND, pb.Code_SUBSCRIPTION_NOT_FOUND:
		p.kind = errcode.NotFound
	case pb.Code_PRODUCER_BUSY, pb.Code_CONSUMER_BUSY:
		p.kind, p.retryable = errcode.Conflict, true // after a move, the holder may be our former broker connection
	case pb.Code_PRODUCER_BLOCKED_QUOTA_EXCEEDED_ERROR, pb.Code_PRODUCER_BLOCKED_QUOTA_EXCEEDED_EXCEPTION:
		p.retryable = true
	case pb.Code_SERVICE_NOT_READY, pb.Code_PERSISTENCE_ERROR:
		return errors.New(reason)
	case pb.Code_TOPIC_TERMINATED:
	default:
		p.kind = errcode.Malformed
	}
	return p
}

// asClientError gives any other error the kind and code of one that has no known cause.
func asClientError(err error) *clientError {
	p, _ := errors.AsType[*clientError](err)
	return cmp.Or(p, &clientError{kind: errcode.Unavailable})
}

// Kind returns the code with which to refuse the upgrade, for an error from Serve.
func Kind(err error) errcode.Code { return asClientError(err).kind }

func codeOf(err error) int { return cmp.Or(asClientError(err).code, codeUnknown) }

func closeFrame(cause error) (ws.StatusCode, string) {
	reason := cause.Error()
	reason = strings.ToValidUTF8(reason[:min(len(reason), maxCloseReason)], "")
	switch {
	case errors.Is(cause, errStopping):
		return ws.StatusGoingAway, reason
	case errors.Is(cause, errUnsubscribed):
		return ws.StatusNormalClosure, reason
	}
	return ws.StatusCode(closeBase + codeOf(cause)), reason
}

// refusedHere is refused, for an error from this node's own registry.
func (s *session) refusedHere(err error) error {
	switch errcode.Of(err) {
	case errcode.None, errcode.Unavailable:
		return err
	case errcode.NotFound:
		return s.refused(pb.Code_TOPIC_NOT_FOUND, err.Error())
	}
	return s.refused(pb.Code_NOT_ALLOWED, err.Error())
}
