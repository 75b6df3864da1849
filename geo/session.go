package geo

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/geminga-mq/geminga/internal/geoaddr"
)

const (
	pingInterval = 500 * time.Millisecond
	silenceLimit = 2500 * time.Millisecond

	minMaxPayload = 4 << 10 // of an external NATS; below it, envelopes would be most of the traffic
)

// session is one connection to a region, and the datagrams queued for it.
//
// NATS's own pings and reconnects are off. Its pings wait behind data, so they would take a slow link
// for a dead one; and in a cut its calls block on a lock that only closing the socket frees.
type session struct {
	link             *link
	address          geoaddr.Address
	socket           net.Conn
	conn             *nats.Conn
	unknownToPeer    bool // the region did not know ours when it answered
	announcedVersion int  // the version that the link's users were last told of
	current          atomic.Pointer[contactNode]

	pongs, receipts string // reply subjects
	started         time.Time
	lastHeard       atomic.Int64 // time since started
	roundTrip       atomic.Int64
	failed          chan error
	outbox          outbox
}

// contactNode is the node that is pinged, and that takes what is for any node.
type contactNode struct {
	node string
	nodeHealth
	pingSentAt int64 // when the last ping that it answered was sent
}

func (s *session) contact() contactNode { return *s.current.Load() }

// version is the newest that both regions have. A region's version, and not its node's, counts: any of its nodes
// may be sent to, and may go back to the last release until the region is finalized.
func (s *session) version() int { return min(s.link.owner.regionVersion(), s.contact().version) }

// fixedDialer hands nats.go a socket that we can close under it.
type fixedDialer struct{ socket net.Conn }

func (d fixedDialer) Dial(string, string) (net.Conn, error) { return d.socket, nil }

func openSession(ctx context.Context, lnk *link, address geoaddr.Address) (*session, error) {
	socket, err := lnk.dial(ctx, address.HostPort())
	if err != nil {
		return nil, err
	}
	inbox := replyPrefix(lnk.region, lnk.owner.self.Region) + "." + rand.Text()
	s := &session{
		link: lnk, address: address, socket: socket, pongs: inbox + ".pong", receipts: inbox + ".receipt",
		started: time.Now(), failed: make(chan error, 1), outbox: outbox{wake: make(chan struct{}, 1)},
	}
	keep := context.AfterFunc(ctx, func() { socket.Close() })
	err = s.handshake(ctx)
	if !keep() && err == nil {
		err = ctx.Err()
	}
	if err != nil {
		s.close()
		return nil, err
	}
	return s, nil
}

func (s *session) handshake(ctx context.Context) (err error) {
	self := s.link.owner.self
	s.conn, err = nats.Connect("",
		func(o *nats.Options) error { o.Servers = []string{s.address.URL()}; return nil }, // Connect would split it at a comma
		nats.CustomInboxPrefix(replyPrefix(s.link.region, self.Region)),
		s.link.securityOption(s.address),
		nats.Name(self.Region+"/"+self.Node),
		nats.SetCustomDialer(fixedDialer{s.socket}), nats.SkipHostLookup(), nats.Timeout(attemptTimeout),
		nats.NoReconnect(), nats.PingInterval(0), nats.FlusherTimeout(0),
		nats.ErrorHandler(func(_ *nats.Conn, _ *nats.Subscription, err error) { s.fail(err) }),
		nats.ClosedHandler(func(c *nats.Conn) { s.fail(cmp.Or(c.LastError(), nats.ErrConnectionClosed)) }),
	)
	if err != nil {
		return asTLSRefusal(err)
	}
	if limit := s.conn.MaxPayload(); limit < minMaxPayload {
		return refusedError{fmt.Errorf("its max_payload is %d bytes, and must be at least %d", limit, minMaxPayload)}
	}
	subject := helloSubject(s.link.region, self.Region)
	if s.link.region == self.Region {
		subject = nodeSubject(self, self.Region)
	}
	reply, err := s.conn.RequestWithContext(ctx, subject, s.ping())
	if errors.Is(err, nats.ErrNoResponders) {
		return fmt.Errorf("no node of region %s is connected to that NATS server: %w", s.link.region, err)
	}
	if err != nil {
		return err
	}
	pong, _, err := parseEnvelope(reply.Data)
	if err != nil {
		return refusedError{fmt.Errorf("its answer was refused because %w", err)}
	}
	if pong.from.Region != s.link.region {
		return refusedError{fmt.Errorf("it is region %q, not %q: correct the geo address", pong.from.Region, s.link.region)}
	}
	if pong.kind == kindRejectingPong {
		return s.rejectedError()
	}
	s.unknownToPeer = pong.kind == kindUnknownRegionPong
	s.current.Store(&contactNode{node: pong.from.Node})
	s.onPong(reply)
	if _, err := s.conn.Subscribe(s.pongs, s.onPong); err != nil {
		return err
	}
	_, err = s.conn.Subscribe(s.receipts, s.onReceipt)
	return err
}

func (s *session) now() int64 { return int64(time.Since(s.started)) }

// silence is how long nothing has been heard.
func (s *session) silence() time.Duration { return time.Duration(s.now() - s.lastHeard.Load()) }

func (s *session) envelope(kind kind, number uint64) envelope {
	owner := s.link.owner
	return envelope{kind: kind, bootID: owner.bootID, number: number, from: owner.self, to: s.link.region}
}

func (s *session) ping() []byte {
	e := s.envelope(kindPing, uint64(s.now()))
	return e.encode(nil)
}

// sendPings pings the contact node. If that is late or cut off, it also pings whoever else is behind the same server,
// as several nodes are behind an external one.
func (s *session) sendPings() error {
	c, here := s.contact(), s.link.owner.self.Region
	err := s.conn.PublishRequest(nodeSubject(Address{s.link.region, c.node}, here), s.pongs, s.ping())
	late := time.Duration(s.now()-c.pingSentAt) > 2*pingInterval+time.Duration(s.roundTrip.Load())
	if err == nil && (late || c.partial()) && s.link.region != here {
		err = s.conn.PublishRequest(helloSubject(s.link.region, here), s.pongs, s.ping())
	}
	return err
}

func (s *session) onPong(m *nats.Msg) {
	c := s.contact()
	pong, body, err := parseEnvelope(m.Data)
	if err != nil { // such as NATS's empty notice that nobody is subscribed
		s.fail(fmt.Errorf("node %s is gone", c.node))
		return
	}
	if pong.kind == kindRejectingPong {
		s.fail(s.rejectedError())
		return
	}
	// Pings keep their order however slow the link is, so a contact that is overtaken by this much has stalled.
	responder := contactNode{node: pong.from.Node, nodeHealth: parseNodeHealth(body), pingSentAt: int64(pong.number)}
	if responder.node == c.node || responder.reachable > c.reachable || time.Duration(responder.pingSentAt-c.pingSentAt) > silenceLimit {
		s.current.Store(&responder)
	}
	now := s.now()
	roundTrip := time.Duration(now - int64(pong.number))
	s.lastHeard.Store(now)
	s.roundTrip.Store(int64(roundTrip))
}

// onReceipt hears that data is arriving, while pings are still stuck behind it.
func (s *session) onReceipt(*nats.Msg) { s.lastHeard.Store(s.now()) }

func (s *session) fail(err error) {
	select {
	case s.failed <- err:
	default:
	}
}

func (s *session) close() {
	s.socket.Close()
	s.conn.Close()
}

// run carries datagrams until the connection fails or falls silent, and then closes it.
func (s *session) run(ctx context.Context) error {
	ctx, cancel := context.WithCancel(ctx)
	var writer sync.WaitGroup
	defer writer.Wait()
	defer s.close()
	defer cancel()
	writer.Go(func() { s.fail(s.write(ctx)) })

	roundTrip := s.link.owner.metrics.roundTrip.WithLabelValues(s.link.region)
	check := time.NewTicker(pingInterval)
	defer check.Stop()
	for {
		if now := s.version(); now != s.announcedVersion {
			s.announcedVersion = now
			s.link.onUp()
		}
		if !s.link.isLeaseLink {
			roundTrip.Set(time.Duration(s.roundTrip.Load()).Seconds())
		}
		select {
		case <-check.C:
			if s.silence() > silenceLimit {
				return fmt.Errorf("nothing was heard from it for %v", silenceLimit)
			}
		case err := <-s.failed:
			return err
		case <-ctx.Done():
			return errors.New("the link was closed")
		}
	}
}

func (s *session) write(ctx context.Context) error {
	pings := time.NewTicker(pingInterval)
	defer pings.Stop()
	sent := s.link.owner.metrics.sent.WithLabelValues(s.link.region)
	chunks := chunker{size: min(chunkSize, int(s.conn.MaxPayload())-maxHeader)}
	for {
		wake := s.outbox.wake
		if d, ok := s.outbox.next(); ok {
			e := s.envelope(kindChunk, s.link.owner.numbers.Add(1))
			e.service = d.service
			subject := nodeSubject(Address{s.link.region, cmp.Or(d.node, s.contact().node)}, e.from.Region)
			err := chunks.split(e, d.parts, func(message []byte) error {
				sent.Add(float64(len(message)))
				return s.conn.PublishRequest(subject, s.receipts, message)
			})
			if err != nil {
				return err
			}
			wake = alwaysReady
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-pings.C:
			if err := s.sendPings(); err != nil {
				return err
			}
		case <-wake:
		}
	}
}

// alwaysReady lets a busy writer look for a ping that is due, without waiting.
var alwaysReady = func() chan struct{} {
	c := make(chan struct{})
	close(c)
	return c
}()
