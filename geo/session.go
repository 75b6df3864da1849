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
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/internal/version"
)

const (
	pingInterval = 500 * time.Millisecond
	silenceLimit = 2500 * time.Millisecond

	maxQueuedAcks = 1024 // each covers those before it, so more may be dropped

	minMaxPayload = 4 << 10 // of an external NATS; below it, envelopes would be most of the traffic
)

// session is one connection to a region.
//
// NATS's own pings and reconnects are off. Its pings wait behind data, so they would take a slow link
// for a dead one; and in a cut its calls block on a lock that only closing the socket frees.
type session struct {
	link          *link
	address       geoaddr.Address
	socket        net.Conn
	conn          *nats.Conn
	unknownToPeer bool // the region did not know ours when it answered
	current       atomic.Pointer[contactNode]

	pongs, receipts string // reply subjects
	started         time.Time
	lastHeard       atomic.Int64 // on the clock of Links.now
	roundTrip       atomic.Int64
	acks            chan ack
	ponged          chan struct{}
	// failed ends with the first error that fail is given.
	failed context.Context
	fail   context.CancelCauseFunc
}

// contactNode is the node that is pinged, and that takes what is for any node.
type contactNode struct {
	node   string
	bootID uint64
	nodeHealth
	pingSentAt int64 // when the last ping that it answered was sent
}

func (s *session) contact() contactNode { return *s.current.Load() }

// version is the newest that both regions have. A region's version, and not its node's, counts: any of its nodes
// may be sent to, and may go back to the last release until the region is finalized.
func (s *session) version() int { return min(s.link.owner.regionVersion(), s.contact().version) }

// usesPackets is false within a region, where the network is fast, and on lease links, where a late vote is of no use.
func (s *session) usesPackets() bool {
	return s.link.region != s.link.owner.self.Region && !s.link.isLeaseLink && s.version() >= version.V2
}

// fixedDialer hands nats.go a socket that we can close under it.
type fixedDialer struct{ socket net.Conn }

func (d fixedDialer) Dial(string, string) (net.Conn, error) { return d.socket, nil }

func openSession(ctx context.Context, lnk *link, address geoaddr.Address) (*session, error) {
	socket, err := lnk.dial(ctx, address)
	if err != nil {
		return nil, err
	}
	inbox := replyPrefix(lnk.region, lnk.owner.self.Region) + "." + rand.Text()
	s := &session{
		link: lnk, address: address, socket: socket, pongs: inbox + ".pong", receipts: inbox + ".receipt",
		started: time.Now(), acks: make(chan ack, maxQueuedAcks), ponged: make(chan struct{}, 1),
	}
	s.failed, s.fail = context.WithCancelCause(context.Background())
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

func (s *session) now() int64 { return int64(s.link.owner.now()) }

func (s *session) silence() time.Duration { return time.Duration(s.now() - s.lastHeard.Load()) }

func (s *session) ping() []byte {
	e := s.link.sender.envelope
	e.kind, e.number = kindPing, uint64(s.now())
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
	responder := contactNode{node: pong.from.Node, bootID: pong.bootID, nodeHealth: parseNodeHealth(body), pingSentAt: int64(pong.number)}
	if responder.node == c.node || responder.reachable > c.reachable || time.Duration(responder.pingSentAt-c.pingSentAt) > silenceLimit {
		s.current.Store(&responder)
	}
	now := s.now()
	s.lastHeard.Store(now)
	s.roundTrip.Store(now - responder.pingSentAt)
	tasks.Signal(s.ponged)
}

// onReceipt takes an ack, or the empty receipt which says that chunks are arriving while pings are stuck behind them.
func (s *session) onReceipt(m *nats.Msg) {
	s.lastHeard.Store(s.now())
	if a, ok := parseAck(m.Data); ok {
		a.heardAt = s.link.owner.now()
		a.stall += time.Duration(s.link.owner.stall.Load())
		select {
		case s.acks <- a:
		default:
		}
	}
}

func (s *session) close() {
	s.socket.Close()
	s.conn.Close()
}

// run carries datagrams until the connection fails or falls silent, and then closes it.
func (s *session) run(ctx context.Context) error {
	defer context.AfterFunc(ctx, func() { s.fail(errors.New("the link was closed")) })()
	var writer sync.WaitGroup
	defer writer.Wait()
	defer s.close()
	writer.Go(func() { s.fail(s.write(s.failed)) })

	for announced := 0; s.failed.Err() == nil; {
		if now := s.version(); now != announced {
			announced = now
			s.link.onUp()
		}
		if tasks.Sleep(s.failed, pingInterval) && s.silence() > silenceLimit {
			s.fail(fmt.Errorf("nothing was heard from it for %v", silenceLimit))
		}
	}
	return context.Cause(s.failed)
}

func (s *session) adopt() {
	l, contact := s.link.owner, s.contact()
	sent := l.metrics.sent.WithLabelValues(s.link.region)
	s.link.sender.connect(l.now(), connection{
		publish: func(node string, message []byte) error {
			sent.Add(float64(len(message)))
			return s.conn.PublishRequest(nodeSubject(Address{s.link.region, node}, l.self.Region), s.receipts, message)
		},
		maxBody:   min(chunkSize, int(s.conn.MaxPayload())-maxHeader-packetHeaders),
		inChunks:  !s.usesPackets(),
		roundTrip: time.Duration(s.roundTrip.Load()),
	}, contact.node, contact.bootID)
	s.link.session.Store(s)
}

// write drives the link's sender, and sends pings.
func (s *session) write(ctx context.Context) error {
	sender := &s.link.sender
	pings, pauseOver := time.Tick(pingInterval), time.NewTimer(0)
	s.refresh()
	for ponged := false; ; {
		for len(s.acks) > 0 {
			sender.handleAck(<-s.acks)
		}
		// Acks come first, or a node whose acks are waiting here would count as silent.
		if ponged {
			sender.handlePong(time.Duration(s.contact().pingSentAt))
			ponged = false
		}
		pause, err := sender.step(s.link.owner.now())
		if err != nil {
			return err
		}
		var queued <-chan struct{}
		var acked <-chan ack
		switch pause {
		case 0: // it only looks for a ping that is due
			queued = sender.queue.wake
			tasks.Signal(sender.queue.wake)
		case untilEvent:
			queued, acked = sender.queue.wake, s.acks
		default:
			pauseOver.Reset(pause)
			if pause > maxLinger {
				acked = s.acks // which may raise the rate
			}
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-pings:
			s.refresh()
			if sender.skipsPing() {
				continue
			}
			if err := s.sendPings(); err != nil {
				return err
			}
		case <-s.ponged:
			ponged = true
		case a := <-acked:
			sender.handleAck(a)
		case <-queued:
		case <-pauseOver.C:
		}
	}
}

// refresh gives the sender the link's version and this broker's part of the limit, and updates the link's metrics.
func (s *session) refresh() {
	l, region, sender := s.link.owner, s.link.region, &s.link.sender
	if s.link.isLeaseLink {
		return
	}
	sender.inChunks = !s.usesPackets()
	if limit := l.options.MaxBandwidth; limit > 0 && region != l.self.Region {
		limit /= int64(max(len(l.liveBrokers()), 1))
		sender.window.limit = float64(limit)
		l.metrics.limit.WithLabelValues(region).Set(float64(limit))
	}
	l.metrics.roundTrip.WithLabelValues(region).Set(time.Duration(s.roundTrip.Load()).Seconds())
	l.metrics.queued.WithLabelValues(region).Set(float64(sender.queue.bytes()))
	if !sender.inChunks {
		l.metrics.window.WithLabelValues(region).Set(float64(sender.window.size()))
	}
}
