package replicator

import (
	"context"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/geminga-mq/geminga/geo"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/internal/version"
	"github.com/geminga-mq/geminga/storage"
)

const (
	offerBytes   = 1 << 20
	offerEntries = 4096
	// offerData leaves room in an offer for its entries' headers.
	offerData = offerBytes - offerEntries*entryHeader
	// peerWindow bounds what all topics have on their way to one peer. They take turns at it.
	peerWindow = 32 << 20
)

// sender does the I/O of a stream to a peer. It has a goroutine only while there
// is something to send. The topic's lock guards it.
type sender struct {
	topic  *Topic
	stream *stream
	window *semaphore.Weighted
	tasks  *tasks.Group

	// charged is this stream's part of the peer's window.
	charged int
	pumping bool
	pace    pace // only the pump uses it
	gauge   gauge
	// confirmingSince is when either side began to wait for a subscription to be confirmed, or zero.
	confirmingSince time.Time
}

// follow starts what the stream's state calls for.
func (s *sender) follow(now time.Time) {
	s.refund(s.stream.flying())
	if !s.pumping && s.stream.nextLane() != nil {
		s.pumping = s.tasks.Go(s.pump)
	}
	s.followLag(now)
	s.confirming(now)
}

// refund gives back to the peer's window what is no longer in flight.
func (s *sender) refund(flying int) {
	if surplus := s.charged - flying; surplus > 0 {
		s.charged -= surplus
		s.window.Release(int64(surplus))
	}
}

// close is called without the topic's lock, once the topic no longer lists the sender.
func (s *sender) close() {
	s.tasks.Stop()
	s.refund(0)
}

func (s *sender) pump(ctx context.Context) {
	for s.sendNext(ctx) {
		s.pace.wait(ctx, s.topic.limit.Load)
	}
}

func (s *sender) sendNext(ctx context.Context) (more bool) {
	t := s.topic
	t.mu.Lock()
	errand, due := t.exchange.nextErrand(s.stream)
	s.pumping = due && ctx.Err() == nil && t.senders[s.stream.region] == s
	more = s.pumping
	t.mu.Unlock()
	if !more {
		return false
	}

	read, reserved, err := s.read(ctx, errand)
	t.update(func(x *exchange, now time.Time) {
		s.charged += reserved
		if t.senders[s.stream.region] != s {
			return
		}
		if err != nil {
			s.stream.pause(now, "this region cannot read the entries: "+err.Error())
		} else if o := x.deliver(now, s.stream, errand, read); o != nil {
			s.pace.spend(t.limit.Load(), o.entries)
			if !t.send(s.stream, o) {
				s.stream.pause(now, "")
			}
		}
	})
	return true
}

// read waits for room in the peer's window before it reads, so that waiting senders hold no entries.
func (s *sender) read(ctx context.Context, e errand) (entries []storage.Entry, reserved int, err error) {
	if err := s.window.Acquire(ctx, offerBytes); err != nil {
		return nil, 0, err
	}
	maxEntries, maxBytes := s.topic.limit.Load().portion()
	entries, err = s.topic.readFor(ctx, e, maxEntries, maxBytes)
	entries = withholdReused(entries, s.topic.log.OriginState().Reused)
	size := sizeOf(entries)
	if size <= offerBytes {
		return entries, offerBytes, err
	}
	s.window.Release(offerBytes)
	size = min(size, peerWindow)
	if err := s.window.Acquire(ctx, int64(size)); err != nil {
		return nil, 0, err
	}
	return entries, size, nil
}

// send addresses an offer and queues it. t.mu is held, which keeps offers in order.
func (t *Topic) send(st *stream, o *offer) bool {
	links := t.service.links
	linkVersion := links.Version(st.region)
	if linkVersion == 0 {
		return false // the link is down, and may come up with either version
	}
	o.extended = linkVersion >= version.V2
	o.topic, o.from, o.generation = t.name, links.Self(), t.log.Generation()
	o.sharedList = t.sharedList.Load()
	if t.hooks.Schemas != nil && len(o.entries) > 0 {
		o.schemas = t.hooks.Schemas.Outgoing(o.entries)
	}
	return links.Send(geo.Address{Region: st.region, Node: st.node}, offerService, o.encode()...)
}
