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
	// maxRequestData leaves room in a request for its entries' headers.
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
	pacer       pacer // only sendLoop uses it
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
func (s *sender) releaseWindow(inflight int) {
	if surplus := s.windowBytes - inflight; surplus > 0 {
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
	next, due := t.protocol.nextRead(s.stream)
	s.sending = due && ctx.Err() == nil && t.senders[s.stream.region] == s
	more = s.sending
	t.mu.Unlock()
	if !more {
		return false
	}

	read, reserved, err := s.read(ctx, next)
	t.update(func(pr *protocol, now time.Time) {
		s.windowBytes += reserved
		if t.senders[s.stream.region] != s {
			return
		}
		if err != nil {
			s.stream.retryLater(now, "this region cannot read the entries: "+err.Error())
		} else if req := pr.requestFromRead(now, s.stream, next, read); req != nil {
			s.pacer.spend(t.rateLimit.Load(), req.entries)
			if !t.send(s.stream, req) {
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
	entries = withholdReused(entries, s.topic.log.Origins.OriginState().Reused)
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

// send addresses a request and queues it. t.mu is held, which keeps requests in order.
func (t *Topic) send(st *peerStream, req *appendRequest) bool {
	links := t.service.links
	linkVersion := links.Version(st.region)
	if linkVersion == 0 {
		return false // the link is down, and may come up with either version
	}
	req.isV2 = linkVersion >= version.V2
	req.topic, req.from, req.generation = t.name, links.Self(), t.log.Generation()
	req.hasGlobalList = t.hasGlobalList.Load()
	if t.hooks.Schemas != nil && len(req.entries) > 0 {
		req.schemas = t.hooks.Schemas.Outgoing(req.entries)
	}
	return links.Send(geo.Address{Region: st.region, Node: st.node}, appendRequestService, req.encode()...)
}
