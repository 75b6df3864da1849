package geo

import (
	"bytes"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// A packet holds packetTime of the link, but at least minPacketSize, at which envelopes and acks take a twentieth of it.
	// Nothing overtakes a packet, so even that gives way to maxPacketTime.
	minPacketSize, packetTime, maxPacketTime = 8 << 10, 30 * time.Millisecond, time.Second / 2
	// turnTime is how long a flow keeps the link.
	turnTime = 100 * time.Millisecond
	// After small datagrams, a sender waits for more to gather: for a small part of the round trip, up to maxLinger.
	maxLinger = 3 * time.Millisecond

	// A silent node is asked for an ack after askAfter, and its stream is given up after giveUpAfter. Both count up to
	// when a ping was sent that has since crossed the link, so a slow link sets neither off.
	askAfter, giveUpAfter = 250 * time.Millisecond, 2 * time.Second
	// A stream that has been idle for streamIdle starts afresh, since its node may have restarted.
	streamIdle, forgetAfter = time.Second, time.Minute

	// Below slowRate, in bytes a second, pings and pongs take over a hundredth of a sender's part of the link.
	slowRate = 64 << 10

	// untilEvent is the pause of a sender that needs a datagram, an ack or a pong to go on.
	untilEvent time.Duration = -1
)

type packetBuffer [maxHeader + packetHeaders + chunkSize]byte

var packetBuffers = sync.Pool{New: func() any { return new(packetBuffer) }}

// sender is the state machine of what one link sends. It takes bytes from the queue as the window
// allows, and puts them in packets, with a stream for each node. It keeps a packet until that is acknowledged, even
// across connections, so a datagram resumes where a reset cut it off.
//
// It is handed time, and a way to publish. One goroutine at a time may use it.
type sender struct {
	queue *queue
	// envelope has what all of its messages have in common.
	envelope envelope
	// numbers gives out those of streams, and of datagrams that go in chunks.
	numbers *atomic.Uint64

	connection
	window      window
	streams     []*stream
	compressor  compressor
	skippedPing bool
}

// connection is what a sender needs of a session.
type connection struct {
	// publish must not keep the message.
	publish func(node string, message []byte) error
	maxBody int
	// roundTrip is that of its first ping.
	roundTrip time.Duration
	// inChunks says that the link does not use packets, and so has no window.
	inChunks bool
}

// stream is the numbered packets for one node, which takes them only in order.
type stream struct {
	node   string
	bootID uint64 // of the node, when it last answered
	way    path

	id    uint64
	acked uint64 // packets
	// unacked has the packets after those. The first sent of them have been sent since rewoundAt.
	unacked   []packet
	sent      int
	rewoundAt time.Duration
	// waitingSince is when the node last took a packet, or was sent the first that it lacks.
	waitingSince, lastSentAt time.Duration

	// filling is the packet that is being put together, and bodyAt where its fragments start.
	filling packet
	bodyAt  int
	// datagrams counts those that were begun, and unfinished those of which more is in the queue.
	datagrams  uint64
	unfinished int
}

type packet struct {
	message []byte
	buffer  *packetBuffer // holds the message, unless it is nil
	ends    []*datagram   // of which it has the last fragment
}

func (p *packet) settle(lost bool) {
	if p.buffer != nil {
		packetBuffers.Put(p.buffer)
	}
	for _, d := range p.ends {
		d.settle(lost)
	}
	*p = packet{}
}

// connect goes on over a new connection, whose contact node has a boot id.
func (s *sender) connect(now time.Duration, c connection, contact string, bootID uint64) {
	if c.inChunks || c.maxBody < s.maxBody {
		s.giveUp()
	}
	s.connection = c
	s.queue.setClosed(false)
	s.window.restart(now, c.roundTrip)
	for _, st := range s.streams {
		if st.node == contact && st.bootID != bootID {
			s.renew(st)
		}
		st.sent = 0
	}
}

// giveUp drops all that the link holds and has learnt. It takes nothing more until it is connected.
func (s *sender) giveUp() {
	s.queue.setClosed(true)
	for _, st := range s.streams {
		s.renew(st)
	}
	s.streams, s.window = nil, window{limit: s.window.limit}
}

// renew gives up a stream's packets, and starts it again under a new id.
func (s *sender) renew(st *stream) {
	for i := range st.unacked {
		st.unacked[i].settle(true)
	}
	*st = stream{node: st.node, bootID: st.bootID, way: st.way, lastSentAt: st.lastSentAt, id: s.numbers.Add(1)}
}

func (s *sender) handleAck(a ack) {
	for _, st := range s.streams {
		if st.id != a.stream {
			continue
		}
		if st.bootID != a.bootID {
			st.bootID, st.way = a.bootID, path{}
		}
		s.window.acked(a, &st.way)
		if a.taken < st.acked || a.taken > st.acked+uint64(len(st.unacked)) {
			s.renew(st) // the node has restarted, or forgotten the stream
			return
		}
		for ; st.acked < a.taken; st.acked++ {
			st.unacked[0].settle(false)
			st.unacked, st.sent, st.waitingSince = st.unacked[1:], max(st.sent-1, 0), a.heardAt
		}
		if a.outOfOrder && a.sentAt > st.rewoundAt {
			st.sent, st.rewoundAt = 0, s.window.lastSent
		}
	}
}

// skipsPing reports whether to leave out the ping that is due. A sender with a backlog on a slow link leaves out every
// other one, since acks show that the link is alive.
func (s *sender) skipsPing() bool {
	s.skippedPing = !s.skippedPing && !s.inChunks && s.window.estimate < slowRate && s.queue.bytes() > 0
	return s.skippedPing
}

// handlePong hears that a ping which was sent at some time has crossed the link, and so sees which nodes are silent.
func (s *sender) handlePong(sentAt time.Duration) {
	s.window.crossed(sentAt)
	kept := s.streams[:0]
	for _, st := range s.streams {
		switch silence := sentAt - st.lastSentAt; {
		case len(st.unacked) == 0 && st.unfinished == 0 && silence > forgetAfter:
			continue
		case st.sent == 0:
		case sentAt-st.waitingSince > giveUpAfter:
			s.renew(st)
		case st.sent == len(st.unacked) && silence > askAfter:
			// The ack of an empty packet shows whether the last ones were lost.
			s.startPacket(st)
			s.finishPacket(st)
		}
		kept = append(kept, st)
	}
	s.streams = kept
}

// step sends about one packet, if it may. It returns how long to pause before the next step.
func (s *sender) step(now time.Duration) (pause time.Duration, err error) {
	if now < s.window.sendAt {
		return s.window.sendAt - now, nil
	}
	if !s.window.isOpen() {
		return untilEvent, nil
	}
	for _, st := range s.streams {
		if st.sent < len(st.unacked) {
			return 0, s.transmit(now, st, true)
		}
	}

	size := min(max(s.window.bytesIn(packetTime), minPacketSize), s.window.bytesIn(maxPacketTime), s.maxBody)
	if s.inChunks {
		s.queue.setQuantum(maxQuantum)
	} else {
		s.queue.setQuantum(s.window.bytesIn(turnTime))
	}
	filled, allWhole := 0, true
	for filled < size && err == nil {
		// Data gets the last quarter, so that a flood of control datagrams cannot stop it.
		f, found := s.queue.take(size-filled, size*3/4-filled)
		if !found {
			break
		}
		if f.inChunks {
			err = s.sendChunks(now, f.datagram)
		} else {
			s.pack(now, f)
		}
		filled, allWhole = filled+f.length+fragmentHeader+len(f.service), allWhole && f.length == f.size
	}
	for _, st := range s.streams {
		if st.filling.message != nil {
			s.finishPacket(st)
			if err == nil {
				err = s.transmit(now, st, filled >= size)
			}
		}
	}
	switch {
	case filled == 0:
		s.window.heldUp = false
		return untilEvent, err
	case filled < size && allWhole && !s.inChunks:
		return min(s.window.baseRoundTrip/32, maxLinger), err
	}
	return 0, err
}

func (s *sender) streamTo(now time.Duration, node string) *stream {
	for _, st := range s.streams {
		if st.node == node {
			if len(st.unacked) == 0 && st.unfinished == 0 && st.filling.message == nil && now-st.lastSentAt > streamIdle {
				s.renew(st)
			}
			return st
		}
	}
	s.streams = append(s.streams, &stream{node: node, id: s.numbers.Add(1)})
	return s.streams[len(s.streams)-1]
}

func (s *sender) pack(now time.Duration, f fragment) {
	st := s.streamTo(now, f.node)
	if f.offset == 0 {
		st.datagrams++
		st.unfinished++
		f.stream, f.id = st.id, st.datagrams
	}
	if f.stream != st.id { // its start was given up
		if f.isLast() {
			f.settle(true)
		}
		return
	}
	if st.filling.message == nil {
		s.startPacket(st)
	}
	st.filling.message = f.appendTo(st.filling.message)
	if f.isLast() {
		st.filling.ends = append(st.filling.ends, f.datagram)
		st.unfinished--
	}
}

func (s *sender) startPacket(st *stream) {
	e, p := s.envelope, &st.filling
	e.kind, e.number = kindPacket, st.id
	p.buffer = packetBuffers.Get().(*packetBuffer)
	p.message = appendPacketHeader(e.appendTo(p.buffer[:0]), st.acked+uint64(len(st.unacked)))
	st.bodyAt = len(p.message)
}

func (s *sender) finishPacket(st *stream) {
	p := st.filling
	p.message = s.compressor.compress(p.message, st.bodyAt)
	if len(p.message) < chunkSize/2 {
		p.message = bytes.Clone(p.message)
		packetBuffers.Put(p.buffer)
		p.buffer = nil
	}
	st.unacked, st.filling = append(st.unacked, p), packet{}
}

func (s *sender) transmit(now time.Duration, st *stream, heldUp bool) error {
	if st.sent == 0 {
		st.waitingSince = now
	}
	message := st.unacked[st.sent].message
	st.sent++
	st.lastSentAt = s.window.send(now, len(message), heldUp)
	setSentAt(message[:st.bodyAt], st.lastSentAt)
	return s.publish(st.node, checksummed(message))
}

// sendChunks sends a whole datagram. Each chunk is compressed alone, so that neither end needs a second buffer of the
// datagram's size.
func (s *sender) sendChunks(now time.Duration, d *datagram) (err error) {
	defer d.settle(false)
	buffer := packetBuffers.Get().(*packetBuffer)
	defer packetBuffers.Put(buffer)
	e := s.envelope
	e.kind, e.number, e.size, e.service = kindChunk, s.numbers.Add(1), d.size, d.service
	for first := true; err == nil && (first || e.offset < e.size); first = false {
		header, length := e.appendTo(buffer[:0]), min(s.maxBody, e.size-e.offset)
		message := s.compressor.compress(d.appendNext(header, length), len(header))
		if s.window.limit > 0 {
			s.window.pace(now, len(message), s.window.limit)
		}
		err = s.publish(d.node, checksummed(message))
		e.offset += length
	}
	return err
}
