package geo

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"golang.org/x/time/rate"

	"github.com/geminga-mq/geminga/internal/certs"
	"github.com/geminga-mq/geminga/internal/tasks"
)

type embeddedServer struct {
	*server.Server
	log         *serverLog
	routeSecret string
}

// startServer returns once the server listens: for other regions, and if it is to be routed, for routes.
func startServer(listen string, l *Links) (*embeddedServer, error) {
	self, routed := l.self, l.mesh != nil
	host, portText, splitErr := net.SplitHostPort(listen)
	port, err := strconv.ParseUint(portText, 10, 16)
	if splitErr != nil || err != nil {
		return nil, fmt.Errorf("the geo address %q is not of the form host:port", listen)
	}
	s := &embeddedServer{log: &serverLog{logger: l.logger.With("part", "nats"), warnings: rate.Sometimes{Interval: warnInterval}}, routeSecret: rand.Text()}
	options := &server.Options{
		ServerName:      self.Region + "/" + self.Node,
		Host:            host,
		Port:            cmp.Or(int(port), server.RANDOM_PORT),
		NoSigs:          true,
		NoSystemAccount: true,
		MaxPayload:      2 * chunkSize,
		// These pings only clear away the connections that a cut left behind. A client busy writing
		// would stop reading to answer one, so it must not get any: the server spares those it hears.
		PingInterval:          10 * time.Second,
		DisableShortFirstPing: true,
	}
	if l.options.Identity != nil {
		options.TLSConfig = l.options.Identity.ServerConfig(certs.AnyRegion)
		options.CustomClientAuthentication = authenticator{l}
		options.TLSTimeout = attemptTimeout.Seconds()
		options.AuthTimeout = attemptTimeout.Seconds()
	}
	if routed {
		options.Cluster = routeOptions(s.routeSecret)
	}
	s.Server, err = server.NewServer(options)
	if err != nil {
		return nil, fmt.Errorf("configure the embedded NATS server: %w", err)
	}
	s.SetLogger(s.log, false, false)
	s.Start()
	if s.Addr() != nil && (!routed || s.ReadyForConnections(attemptTimeout)) {
		return s, nil
	}
	s.Shutdown()
	s.WaitForShutdown()
	err = *cmp.Or(s.log.fatal.Load(), new(errors.New("the embedded NATS server did not start")))
	return nil, fmt.Errorf("cannot listen for other regions on %s: %w", listen, err)
}

func routeOptions(secret string) server.ClusterOpts {
	// A hello stays on the server that was dialled, so that the node which answers speaks for that server.
	local := &server.SubjectPermission{Deny: []string{anyHello}}
	return server.ClusterOpts{
		Name: "geminga", Host: "127.0.0.1", Port: server.RANDOM_PORT, Username: routeUser, Password: secret,
		NoAdvertise: true, PoolSize: -1, Compression: server.CompressionOpts{Mode: server.CompressionOff},
		Permissions:  &server.RoutePermissions{Import: local, Export: local},
		PingInterval: routeTimeout / 4,
		MaxPingsOut:  20, // pings wait behind data; it is the tunnel that judges silence
	}
}

// serverLog keeps the server quiet, as links report what matters, but for whom it turns away and why it
// could not start.
type serverLog struct {
	logger   *slog.Logger
	fatal    atomic.Pointer[error] // the first
	warnings rate.Sometimes
}

func (l *serverLog) Fatalf(format string, args ...any) {
	err := fmt.Errorf(format, args...)
	for _, arg := range args {
		if cause, ok := arg.(*net.OpError); ok {
			err = cause.Err
		}
	}
	l.fatal.CompareAndSwap(nil, &err)
}

func (l *serverLog) Errorf(format string, args ...any) {
	text := fmt.Sprintf(format, args...)
	l.logger.Debug(text)
	hungUp := strings.Contains(text, " tcp ") || strings.HasSuffix(text, "EOF") // as a dialler does with its spare attempts
	if strings.Contains(text, "TLS handshake error") && !hungUp || strings.Contains(text, " Violation") {
		l.warnings.Do(func() { l.logger.Warn("refused a caller on the geo port", "error", text) })
	}
}

func (l *serverLog) Warnf(format string, args ...any) { l.logger.Debug(fmt.Sprintf(format, args...)) }
func (*serverLog) Noticef(string, ...any)             {}
func (*serverLog) Debugf(string, ...any)              {}
func (*serverLog) Tracef(string, ...any)              {}

const (
	routeService      = "routes"
	routeUser         = "geminga"
	reconcileInterval = 100 * time.Millisecond

	// Servers ping a route four times within this, so silence means a cut or a stalled node. Closing
	// the route then also frees the senders that NATS slows down while a route is full.
	routeTimeout = 2 * time.Second

	// gossipDisabled, in a route's first INFO, keeps a server from telling its other routes of this one.
	gossipDisabled = 1
)

// routes joins the embedded server to those of the region's other brokers.
//
// No server dials, or even knows an address to dial. For each pair of brokers, the first by name opens
// a tunnel through the port between nodes, and each end connects it to its own server's route port,
// as though the other server had dialled that. The port is on loopback, and its secret stays in this process.
type routes struct {
	links *Links
	group *tasks.Group

	// These are by node: those that are being dialled, and the *deadlineConn of each tunnel.
	dialling, tunnels sync.Map
}

func startRoutes(l *Links) *routes {
	r := &routes{links: l, group: tasks.NewGroup()}
	r.group.Accept(l.mesh.Listen(routeService), r.pipe)
	r.group.NowAndEvery(reconcileInterval, r.reconcile)
	return r
}

func (r *routes) close() { r.group.Stop() }

func (r *routes) has(node string) bool {
	_, found := r.tunnels.Load(node)
	return found
}

// reconcile makes the tunnels match the brokers that gossip holds to be alive.
func (r *routes) reconcile(context.Context) {
	brokers := r.links.liveBrokers()
	for node, tunnel := range r.tunnels.Range {
		if !slices.Contains(brokers, node.(string)) {
			tunnel.(*deadlineConn).conn.Close()
		}
	}
	for _, node := range brokers {
		if _, busy := r.dialling.Load(node); node > r.links.self.Node && !busy {
			r.dialling.Store(node, nil)
			r.group.Go(func(ctx context.Context) { r.dial(ctx, node) })
		}
	}
}

func (r *routes) dial(ctx context.Context, node string) {
	defer r.dialling.Delete(node)
	limited, cancel := context.WithTimeout(ctx, routeTimeout)
	defer cancel()
	if tunnel, err := r.links.mesh.Dial(limited, node, routeService); err == nil {
		r.pipe(ctx, tunnel)
	}
}

// pipe passes bytes between a tunnel and the embedded server, until either ends.
func (r *routes) pipe(ctx context.Context, tunnel net.Conn) {
	defer tunnel.Close()
	local, err := (&net.Dialer{Timeout: routeTimeout}).DialContext(ctx, "tcp", r.links.server.ClusterAddr().String())
	if err != nil {
		return
	}
	hangUp := func() {
		tunnel.Close()
		local.Close()
	}
	var outward sync.WaitGroup
	defer outward.Wait()
	defer hangUp()
	defer context.AfterFunc(ctx, hangUp)()
	outward.Go(func() {
		defer hangUp()
		_, _ = io.Copy(deadlineConn{tunnel}, local)
	})

	inward := bufio.NewReader(deadlineConn{tunnel})
	node, opening, err := r.rewriteHandshake(inward)
	if err == nil {
		entry := &deadlineConn{tunnel}
		if former, found := r.tunnels.Swap(node, entry); found {
			former.(*deadlineConn).conn.Close() // the node has evidently given it up
		}
		defer r.tunnels.CompareAndDelete(node, entry)
		_, err = io.Copy(deadlineConn{local}, io.MultiReader(bytes.NewReader(opening), inward))
	}
	r.links.server.log.logger.Debug("a route has closed", "peer", node, "error", err)
}

// rewriteHandshake reads the INFO with which the other server opens, and returns what it would have said had
// it dialled ours.
func (r *routes) rewriteHandshake(from *bufio.Reader) (node string, opening []byte, err error) {
	line, err := from.ReadSlice('\n')
	if err != nil {
		return "", nil, err
	}
	var info server.Info
	if text, ok := bytes.CutPrefix(line, []byte("INFO ")); !ok || json.Unmarshal(text, &info) != nil {
		return "", nil, errors.New("it did not open as a NATS route does")
	}
	info.GossipMode = gossipDisabled
	infoText, infoErr := json.Marshal(info)
	connectText, connectErr := json.Marshal(map[string]any{
		"user": routeUser, "pass": r.links.server.routeSecret, "echo": true, "verbose": false, "pedantic": false,
		"name": info.ID, "cluster": info.Cluster, "headers": info.Headers, "ln": info.LN, "lnoc": info.LNOC, "lnocu": info.LNOCU,
	})
	opening = fmt.Appendf(nil, "CONNECT %s\r\nINFO %s\r\n", connectText, infoText)
	return strings.TrimPrefix(info.Name, r.links.self.Region+"/"), opening, errors.Join(infoErr, connectErr)
}

// deadlineConn fails a read or a write that takes longer than routeTimeout.
type deadlineConn struct{ conn net.Conn }

func (c deadlineConn) Read(p []byte) (int, error) {
	_ = c.conn.SetReadDeadline(time.Now().Add(routeTimeout)) // if it is closed, the read says so
	return c.conn.Read(p)
}

func (c deadlineConn) Write(p []byte) (int, error) {
	_ = c.conn.SetWriteDeadline(time.Now().Add(routeTimeout))
	return c.conn.Write(p)
}
