package geo

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats-server/v2/server"

	"github.com/geminga-mq/geminga/internal/certs"
)

// embeddedServer is this node's own NATS server.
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
	s := &embeddedServer{log: &serverLog{logger: l.logger.With("part", "nats"), fatal: make(chan error, 1)}, routeSecret: rand.Text()}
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
	select {
	case err = <-s.log.fatal:
	default:
		err = errors.New("the embedded NATS server did not start")
	}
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

func (s *embeddedServer) dial(context.Context, string) (net.Conn, error) { return s.InProcessConn() }

// serverLog keeps the server quiet, as links report what matters, but for whom it turns away and why it
// could not start.
type serverLog struct {
	logger *slog.Logger
	fatal  chan error
	warned atomic.Int64 // Unix time
}

func (l *serverLog) Fatalf(format string, args ...any) {
	err := fmt.Errorf(format, args...)
	for _, arg := range args {
		if cause, ok := arg.(*net.OpError); ok {
			err = cause.Err
		}
	}
	select {
	case l.fatal <- err:
	default:
	}
}

func (l *serverLog) Errorf(format string, args ...any) {
	text, now := fmt.Sprintf(format, args...), time.Now().Unix()
	hungUp := strings.Contains(text, " tcp ") || strings.HasSuffix(text, "EOF") // as a dialler does with its spare attempts
	refused := (strings.Contains(text, "TLS handshake error") && !hungUp) || strings.Contains(text, " Violation")
	if last := l.warned.Load(); refused && now-last > int64(warnInterval.Seconds()) && l.warned.CompareAndSwap(last, now) {
		l.logger.Warn("refused a caller on the geo port", "error", text)
	} else {
		l.logger.Debug(text)
	}
}

func (l *serverLog) Warnf(format string, args ...any) { l.logger.Debug(fmt.Sprintf(format, args...)) }
func (*serverLog) Noticef(string, ...any)             {}
func (*serverLog) Debugf(string, ...any)              {}
func (*serverLog) Tracef(string, ...any)              {}
