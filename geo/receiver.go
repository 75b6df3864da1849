package geo

import (
	"errors"
	"fmt"
	"net"
	"sync"
	"time"

	"github.com/nats-io/nats.go"
	"golang.org/x/time/rate"

	"github.com/geminga-mq/geminga/internal/geoaddr"
	"github.com/geminga-mq/geminga/internal/memory"
)

const (
	// Messages that wait for the handlers; NATS drops what comes beyond it.
	pendingMessages = 500_000

	receiptInterval = 100 * time.Millisecond

	maxRemoteSenders = 4096
	senderIdle       = 30 * time.Second
	// senderBacklog is how many messages may wait for one sender's goroutine before they hold up the others.
	senderBacklog = 32

	externalTimeout = time.Second // for the region's own external NATS
)

// receiver takes what other nodes send to this one from the region's NATS. It answers pings at once, and gives
// each sender a goroutine, which puts its datagrams together and calls their handlers.
type receiver struct {
	links  *Links
	conn   *nats.Conn
	dialer socketDialer // to an external NATS

	memory  assemblyMemory
	running sync.WaitGroup

	mu       sync.Mutex // held while a message is looked at
	closed   bool
	senders  map[Address]*remoteSender
	expired  time.Time
	warnings rate.Sometimes
}

type remoteSender struct {
	arrivals chan arrival
	lastSeen time.Time
}

type arrival struct {
	*nats.Msg
	envelope
	body []byte
	at   time.Duration
}

// startReceiver connects to the embedded server, or keeps trying the external ones.
func startReceiver(l *Links, external []geoaddr.Address) (*receiver, error) {
	budget := memory.Budget(l.options.MemoryBudget)
	r := &receiver{links: l, memory: assemblyMemory{limit: budget.Replicating()}, senders: map[Address]*remoteSender{}}
	r.warnings.Interval = warnInterval
	o := nats.GetDefaultOptions()
	// A server drops a client that falls behind, even in its own process.
	o.Name = l.self.Region + "/" + l.self.Node
	o.MaxReconnect = -1
	o.ReconnectWait = minRetryDelay
	o.ReconnectBufSize = -1
	o.AsyncErrorCB = func(_ *nats.Conn, _ *nats.Subscription, err error) {
		if !errors.Is(err, nats.ErrAuthorization) { // the link to this region reports that, and not at each attempt
			l.logger.Warn("data from other regions was dropped, and will be sent again", "error", err)
		}
	}
	hellos := helloSubject(l.self.Region, wildcard)
	if l.server != nil {
		o.InProcessServer = l.server
		hellos = anyHello // to tell a dialler that it has the wrong address
	} else {
		for _, address := range external {
			o.Servers = append(o.Servers, address.URL())
		}
		o.CustomDialer = &r.dialer
		if err := l.externalSecurityOption(external...)(&o); err != nil {
			return nil, err
		}
		o.RetryOnFailedConnect = true
		o.IgnoreAuthErrorAbort = true
		o.ReconnectWait = maxRetryDelay
		o.Timeout = externalTimeout
		o.FlusherTimeout = externalTimeout
		o.PingInterval = pingInterval
		o.MaxPingsOut = 4
	}
	var err error
	r.conn, err = o.Connect()
	if err != nil {
		return nil, err
	}
	own, err := r.conn.Subscribe(nodeSubject(l.self, wildcard), r.receive)
	if err != nil {
		return r, err
	}
	_, err = r.conn.QueueSubscribe(hellos, "nodes", r.receive)
	return r, errors.Join(err, own.SetPendingLimits(pendingMessages, int(budget.Links())))
}

// socketDialer dials for nats.go, which uses one socket at a time but leaves it open if its handshake times out.
type socketDialer struct {
	mu     sync.Mutex
	socket net.Conn
}

func (l *socketDialer) Dial(network, address string) (net.Conn, error) {
	socket, err := (&net.Dialer{Timeout: externalTimeout}).Dial(network, address)
	l.replace(socket)
	return socket, err
}

func (l *socketDialer) replace(socket net.Conn) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.socket != nil {
		l.socket.Close()
	}
	l.socket = socket
}

func (r *receiver) close() {
	r.conn.Close()
	r.dialer.replace(nil)
	r.mu.Lock()
	r.closed = true
	r.expire(time.Now().Add(senderIdle))
	r.mu.Unlock()
	r.running.Wait()
}

// expire forgets the senders that have gone quiet, and frees what they left half sent.
func (r *receiver) expire(now time.Time) {
	r.expired = now
	for from, s := range r.senders {
		if now.Sub(s.lastSeen) >= senderIdle {
			close(s.arrivals)
			delete(r.senders, from)
		}
	}
}

func (r *receiver) receive(m *nats.Msg) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.closed {
		return
	}
	now := time.Now()
	if now.Sub(r.expired) > time.Second {
		r.expire(now)
	}

	e, body, err := parseEnvelope(m.Data)
	if err == nil && !sentBy(m.Subject, e.from.Region) {
		r.refuse(fmt.Errorf("it claims to be from region %q, but came on the subject %.200q", e.from.Region, m.Subject))
		return
	}
	if !isSendersReplySubject(m.Reply, m.Subject) {
		m.Reply = ""
	}
	if err == nil && e.to != r.links.self.Region {
		err = fmt.Errorf("region %q meant it for region %q, and this is %q", e.from.Region, e.to, r.links.self.Region)
	}
	hello := m.Sub.Queue != ""
	switch {
	case err != nil:
		r.refuse(err)
		if hello {
			r.sendPong(m, e) // so that the dialler can say what it reached
		}
	case r.links.rejects(e.from.Region):
		r.refuse(fmt.Errorf("region %q is not in the catalog", e.from.Region))
		if e.kind == kindPing {
			r.sendPong(m, e)
		}
	case e.kind == kindPing:
		if lnk := r.links.link(e.from.Region); lnk != nil && hello {
			lnk.dialIfDown()
		}
		r.sendPong(m, e)
	case e.kind == kindChunk, e.kind == kindCompressedChunk, e.kind == kindPacket, e.kind == kindCompressedPacket:
		r.dispatch(arrival{m, e, body, r.links.now()}, now)
	default:
		r.refuse(fmt.Errorf("its kind %d is unknown", e.kind))
	}
}

func (r *receiver) sendPong(m *nats.Msg, ping envelope) {
	pong := envelope{kind: kindPong, bootID: r.links.bootID, number: ping.number, from: r.links.self, to: ping.from.Region}
	if r.links.rejects(ping.from.Region) {
		pong.kind = kindRejectingPong
	} else if _, known := r.links.catalog.Regions.Get(ping.from.Region); !known {
		pong.kind = kindUnknownRegionPong
	}
	_ = m.Respond(pong.encode(r.links.health().encode())) // the other end acts on silence
}

func (r *receiver) dispatch(in arrival, now time.Time) {
	key := in.from
	if in.service == LeaseService {
		key.Node += " " + LeaseService // they come on lease links, between the chunks of other datagrams
	}
	s := r.senders[key]
	if s == nil {
		if len(r.senders) >= maxRemoteSenders {
			r.links.metrics.dropped.WithLabelValues("too_many_senders").Inc()
			return
		}
		s = &remoteSender{arrivals: make(chan arrival, senderBacklog)}
		r.senders[key] = s
		from, arrivals := in.from, s.arrivals
		r.running.Go(func() { r.serve(from, arrivals) })
	}
	r.links.metrics.received.Add(float64(len(in.Data)))
	s.lastSeen = now
	s.arrivals <- in
}

// serve takes one sender's messages. It ignores a failure to answer, since the other end acts on silence.
func (r *receiver) serve(from Address, arrivals <-chan arrival) {
	l := r.links
	a := assembler{memory: &r.memory, deliver: func(service string, payload []byte) {
		if h, found := l.handlers.Load(service); found {
			(*h.(*handler))(from, payload)
		} else {
			l.metrics.dropped.WithLabelValues("no_handler").Inc()
		}
	}}
	defer a.dropAll()
	var lastReceipt time.Time
	for in := range arrivals {
		var err error
		if in.kind == kindPacket || in.kind == kindCompressedPacket {
			err = a.addPacket(in.envelope, in.body, func(answer ack) {
				answer.bootID, answer.arrivedAt, answer.stall = l.bootID, in.at, time.Duration(l.stall.Load())
				_ = in.Respond(answer.encode())
			})
		} else {
			if time.Since(lastReceipt) >= receiptInterval {
				lastReceipt = time.Now()
				_ = in.Respond(nil)
			}
			err = a.addChunk(in.envelope, in.body)
		}
		if err != nil {
			l.metrics.dropped.WithLabelValues("reassembly").Inc()
			l.logger.Debug("dropped a chunk", "peer", from.Region, "error", err)
		}
	}
}

func (r *receiver) refuse(why error) {
	r.links.metrics.dropped.WithLabelValues("refused").Inc()
	r.warnings.Do(func() { r.links.logger.Error("refused a message on the geo port", "error", why) })
}
