package geo

import (
	"errors"
	"fmt"
	"net"
	"sync"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/geminga-mq/geminga/internal/geoaddr"
)

const (
	// Messages that wait for the handlers; NATS drops what comes beyond it.
	pendingMessages = 500_000

	receiptInterval = 100 * time.Millisecond

	externalTimeout = time.Second // for the region's own external NATS, which is near
)

// receiver takes what other nodes send to this one from the region's NATS.
type receiver struct {
	links  *Links
	conn   *nats.Conn
	dialer socketDialer // to an external NATS

	mu        sync.Mutex // held while a message is handled, so that close can wait for it
	closed    bool
	assembler assembler
	warned    time.Time
}

// startReceiver connects to the embedded server, or keeps trying the external ones.
func startReceiver(l *Links, external []geoaddr.Address) (*receiver, error) {
	r := &receiver{links: l, assembler: assembler{limit: int(l.memory.Replicating())}}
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
	return r, errors.Join(err, own.SetPendingLimits(pendingMessages, int(l.memory.Links())))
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
	r.mu.Unlock()
}

func (r *receiver) receive(m *nats.Msg) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.closed {
		return
	}
	now := time.Now()
	r.assembler.expire(now)

	e, body, err := parseEnvelope(m.Data)
	if err == nil && !sentBy(m.Subject, e.from.Region) {
		r.refuse(fmt.Errorf("it claims to be from region %q, but came on the subject %.200q", e.from.Region, m.Subject), now)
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
		r.refuse(err, now)
		if hello {
			r.sendPong(m, e) // so that the dialler can say what it reached
		}
	case r.links.rejects(e.from.Region):
		r.refuse(fmt.Errorf("region %q is not in the catalog", e.from.Region), now)
		if e.kind == kindPing {
			r.sendPong(m, e)
		}
	case e.kind == kindPing:
		if lnk := r.links.link(e.from.Region); lnk != nil && hello {
			lnk.dialIfDown()
		}
		r.sendPong(m, e)
	case e.kind == kindChunk || e.kind == kindCompressedChunk:
		r.receiveChunk(m, e, body, now)
	default:
		r.refuse(fmt.Errorf("its kind %d is unknown", e.kind), now)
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

func (r *receiver) receiveChunk(m *nats.Msg, e envelope, body []byte, now time.Time) {
	dropped := r.links.metrics.dropped
	sender := e.from
	if e.service == LeaseService {
		sender.Node += " " + LeaseService // they come on lease links, between the chunks of other datagrams
	}
	from := r.assembler.sender(sender, now)
	if from == nil {
		dropped.WithLabelValues("too_many_senders").Inc()
		return
	}
	if now.Sub(from.lastReceipt) >= receiptInterval {
		from.lastReceipt = now
		_ = m.Respond(nil) // as for a pong
	}
	r.links.metrics.received.Add(float64(len(m.Data)))
	payload, err := r.assembler.add(from, e, body)
	if err != nil {
		dropped.WithLabelValues("reassembly").Inc()
		r.links.logger.Debug("dropped a chunk", "peer", e.from.Region, "error", err)
	}
	if payload == nil {
		return
	}
	if h := r.links.handler(e.service); h != nil {
		h.handle(e.from, payload)
		if h.borrows {
			r.assembler.recycle(payload)
		}
	} else {
		dropped.WithLabelValues("no_handler").Inc()
	}
}

func (r *receiver) refuse(why error, now time.Time) {
	r.links.metrics.dropped.WithLabelValues("refused").Inc()
	if now.Sub(r.warned) > warnInterval {
		r.warned = now
		r.links.logger.Error("refused a message on the geo port", "error", why)
	}
}
