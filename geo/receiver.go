package geo

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"
	"golang.org/x/time/rate"

	"github.com/geminga-mq/geminga/internal/geoaddr"
	"github.com/geminga-mq/geminga/internal/memory"
	"github.com/geminga-mq/geminga/internal/stored"
)

const (
	// Messages that wait for the handlers; NATS drops what comes beyond it.
	pendingMessages = 500_000

	receiptInterval = 100 * time.Millisecond

	maxRemoteSenders = 4096
	senderIdle       = 30 * time.Second
	// senderBacklog is how many messages may wait for one sender's goroutine before they hold up the others.
	senderBacklog = 32

	// externalTimeout is for each answer of the region's own external NATS.
	externalTimeout = time.Second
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
		o.Timeout = attemptTimeout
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
	if err != nil {
		return nil, err
	}
	return &handshakeSocket{Conn: socket}, nil
}

func (l *socketDialer) replace(socket net.Conn) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.socket != nil {
		l.socket.Close()
	}
	l.socket = socket
}

// handshakeSocket fails a handshake as soon as one answer takes externalTimeout. nats.go has only a deadline for the whole,
// which must allow a far server several round trips, and so would be slow to pass over one that is silent.
type handshakeSocket struct {
	net.Conn
	mu       sync.Mutex
	deadline time.Time // of the handshake, or zero after it
}

func (s *handshakeSocket) SetDeadline(deadline time.Time) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.deadline = deadline
	return s.Conn.SetDeadline(deadline)
}

func (s *handshakeSocket) Read(p []byte) (int, error) {
	s.mu.Lock()
	if !s.deadline.IsZero() {
		_ = s.SetReadDeadline(time.Now().Add(min(time.Until(s.deadline), externalTimeout))) // if it is closed, the read says so
	}
	s.mu.Unlock()
	return s.Conn.Read(p)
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

// chunksID stands for the one datagram that may be arriving in chunks. The ids in a stream start above it.
const chunksID = 0

var (
	errLate         = errors.New("a later datagram has overtaken it")
	errMissingChunk = errors.New("an earlier part of its datagram is missing")
	errNoRoom       = errors.New("too many datagrams are half received")
	errBadBody      = errors.New("its body does not match its envelope")
)

// assemblyMemory holds the datagrams that are half received, of all senders.
type assemblyMemory struct {
	// used passes the limit only with one datagram, which could not come otherwise.
	used  atomic.Int64
	limit int64
	spare sync.Pool // of *[]byte
}

// allocate returns nil if there is no room. A new buffer is a little too large, so as to fit datagrams of about its size.
func (m *assemblyMemory) allocate(size int) []byte {
	cost := int64(max(size, minPacketSize))
	if used := m.used.Add(cost); used > cost && used > memory.Scaled(m.limit) {
		m.used.Add(-cost)
		return nil
	}
	if size <= chunkSize {
		return make([]byte, 0, size)
	}
	if spare, ok := m.spare.Get().(*[]byte); ok && size <= cap(*spare) && cap(*spare) <= 2*size {
		return (*spare)[:0]
	}
	return make([]byte, 0, size+min(size/4, 4*chunkSize))
}

func (m *assemblyMemory) free(p *partial) {
	m.used.Add(-int64(max(p.size, minPacketSize)))
	if p.size > chunkSize {
		m.spare.Put(&p.data)
	}
}

// assembler turns one sender's chunks and packets into datagrams, each whole and at most once.
type assembler struct {
	memory *assemblyMemory
	// deliver must keep nothing of the payload.
	deliver func(service string, payload []byte)

	bootID uint64
	number uint64 // of the latest datagram in chunks
	// stream is the latest, and taken counts its packets.
	stream, taken uint64
	partials      map[uint64]*partial // by id
	compressor    compressor
}

type partial struct {
	data []byte
	size int
}

func (a *assembler) drop(id uint64) {
	if p := a.partials[id]; p != nil {
		a.memory.free(p)
		delete(a.partials, id)
	}
}

func (a *assembler) dropAll() {
	for id := range a.partials {
		a.drop(id)
	}
}

func (a *assembler) follow(bootID uint64) {
	if bootID != a.bootID {
		a.dropAll()
		a.bootID, a.number, a.stream = bootID, 0, 0
	}
}

// addChunk takes one chunk. A sender writes one such datagram at a time, so a chunk out of step means that one is lost.
func (a *assembler) addChunk(e envelope, body []byte) (err error) {
	if e.offset == 0 {
		a.follow(e.bootID)
		// What a dead connection still had on its way must not come after what its successor brought.
		if e.number <= a.number {
			return errLate
		}
		a.number = e.number
	}
	if e.bootID != a.bootID || e.number != a.number {
		return errMissingChunk
	}
	if e.kind == kindCompressedChunk {
		body, err = a.compressor.decompress(body)
	}
	if err != nil {
		return err
	}
	return a.add(e.service, chunksID, e.size, e.offset, body)
}

// addPacket takes a packet if it is its stream's next. It calls answer before it delivers anything, so that the
// sender need not wait for the handlers.
func (a *assembler) addPacket(e envelope, body []byte, answer func(ack)) (err error) {
	a.follow(e.bootID)
	switch {
	case len(body) < packetHeader:
		return errBadBody
	case e.number < a.stream:
		return errLate
	case e.number > a.stream:
		a.dropAll()
		a.stream, a.taken = e.number, 0
	}
	number, sentAt := binary.BigEndian.Uint64(body), time.Duration(binary.BigEndian.Uint64(body[8:]))
	isNext := number == a.taken
	if isNext {
		a.taken++
	}
	answer(ack{stream: a.stream, taken: a.taken, outOfOrder: number > a.taken, sentAt: sentAt})
	if !isNext {
		return nil
	}
	body = body[packetHeader:]
	if e.kind == kindCompressedPacket {
		body, err = a.compressor.decompress(body)
	}
	for f := stored.Read(body); len(f.Rest()) > 0; {
		service, id, size, offset, data := f.Name(), f.Uint(), f.Uint(), f.Uint(), f.Bytes()
		if f.Err() != nil || id == chunksID || size > maxDatagram || offset > size {
			return errBadBody
		}
		if failure := a.add(service, id, int(size), int(offset), data); failure != nil {
			err = failure
		}
	}
	return err
}

func (a *assembler) add(service string, id uint64, size, offset int, data []byte) error {
	if offset == 0 {
		a.drop(id)
		if len(data) == size {
			a.deliver(service, data)
			return nil
		}
		buffer := a.memory.allocate(size)
		if buffer == nil {
			return errNoRoom
		}
		if a.partials == nil {
			a.partials = map[uint64]*partial{}
		}
		a.partials[id] = &partial{data: buffer, size: size}
	}
	p := a.partials[id]
	switch {
	case p == nil || offset != len(p.data) || size != p.size:
		return errMissingChunk
	case offset+len(data) > size:
		a.drop(id)
		return errBadBody
	}
	p.data = append(p.data, data...)
	if len(p.data) == size {
		a.deliver(service, p.data)
		a.drop(id)
	}
	return nil
}
