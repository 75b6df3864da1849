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
	maxRequestBytes   = 1 << 20
	maxRequestEntries = 4096
	// maxRequestData leaves room in an offer for its entries' headers.
	maxRequestData = maxRequestBytes - maxRequestEntries*entryHeaderSize
	// peerWindow bounds what all topics have on their way to one peer. They take turns at it.
	peerWindow = 32 << 20
)

// sender does the I/O of a stream to a peer. It has a goroutine only while there
// is something to send. The topic's lock guards it.
type sender struct {
	topic  *Topic
	stream *peerStream
	window *semaphore.Weighted
	tasks  *tasks.Group

	// windowBytes is this stream's part of the peer's window.
	windowBytes int
	sending     bool
	pacer       pacer // only the pump uses it
	lag         lagTracker
	// confirmingSince is when either side began to wait for a subscription to be confirmed, or zero.
	confirmingSince time.Time
}

// reconcile starts what the stream's state calls for.
func (s *sender) reconcile(now time.Time) {
	s.releaseWindow(s.stream.inflightBytes())
	if !s.sending && s.stream.nextOriginStream() != nil {
		s.sending = s.tasks.Go(s.sendLoop)
	}
	s.updateLag(now)
	s.awaitingSubscriptionConfirm(now)
}

// releaseWindow gives back to the peer's window what is no longer in flight.
func (s *sender) releaseWindow(flying int) {
	if surplus := s.windowBytes - flying; surplus > 0 {
		s.windowBytes -= surplus
		s.window.Release(int64(surplus))
	}
}

// close is called without the topic's lock, once the topic no longer lists the sender.
func (s *sender) close() {
	s.tasks.Stop()
	s.releaseWindow(0)
}

func (s *sender) sendLoop(ctx context.Context) {
	for s.sendNext(ctx) {
		s.pacer.wait(ctx, s.topic.rateLimit.Load)
	}
}

func (s *sender) sendNext(ctx context.Context) (more bool) {
	t := s.topic
	t.mu.Lock()
	errand, due := t.protocol.nextRead(s.stream)
	s.sending = due && ctx.Err() == nil && t.senders[s.stream.region] == s
	more = s.sending
	t.mu.Unlock()
	if !more {
		return false
	}

	read, reserved, err := s.read(ctx, errand)
	t.update(func(pr *protocol, now time.Time) {
		s.windowBytes += reserved
		if t.senders[s.stream.region] != s {
			return
		}
		if err != nil {
			s.stream.retryLater(now, "this region cannot read the entries: "+err.Error())
		} else if o := pr.requestFromRead(now, s.stream, errand, read); o != nil {
			s.pacer.spend(t.rateLimit.Load(), o.entries)
			if !t.send(s.stream, o) {
				s.stream.retryLater(now, "")
			}
		}
	})
	return true
}

// read waits for room in the peer's window before it reads, so that waiting senders hold no entries.
func (s *sender) read(ctx context.Context, e readRequest) (entries []storage.Entry, reserved int, err error) {
	if err := s.window.Acquire(ctx, maxRequestBytes); err != nil {
		return nil, 0, err
	}
	maxEntries, maxBytes := s.topic.rateLimit.Load().readSize()
	entries, err = s.topic.readEntries(ctx, e, maxEntries, maxBytes)
	entries = withholdReused(entries, s.topic.log.OriginState().Reused)
	size := sizeOf(entries)
	if size <= maxRequestBytes {
		return entries, maxRequestBytes, err
	}
	s.window.Release(maxRequestBytes)
	size = min(size, peerWindow)
	if err := s.window.Acquire(ctx, int64(size)); err != nil {
		return nil, 0, err
	}
	return entries, size, nil
}

// send addresses an offer and queues it. t.mu is held, which keeps offers in order.
func (t *Topic) send(st *peerStream, o *appendRequest) bool {
	links := t.service.links
	linkVersion := links.Version(st.region)
	if linkVersion == 0 {
		return false // the link is down, and may come up with either version
	}
	o.isV2 = linkVersion >= version.V2
	o.topic, o.from, o.generation = t.name, links.Self(), t.log.Generation()
	o.hasGlobalList = t.hasGlobalList.Load()
	if t.hooks.Schemas != nil && len(o.entries) > 0 {
		o.schemas = t.hooks.Schemas.Outgoing(o.entries)
	}
	return links.Send(geo.Address{Region: st.region, Node: st.node}, appendRequestService, o.encode()...)
}
