package replicator

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/geminga-mq/geminga/geo"
	"github.com/geminga-mq/geminga/internal/wire"
	"github.com/geminga-mq/geminga/storage"
)

// rewriteBuffers hold messages while their replicated_from is set, on their way into the log.
var rewriteBuffers = sync.Pool{New: func() any { return new([]byte) }}

var errOtherGeneration = errors.New("the topic has been deleted in one of the two regions, and the other has yet to act on it")

// receiveAppendRequest must keep nothing of the payload, whose memory is used again.
func (s *Service) receiveAppendRequest(from geo.Address, payload []byte) {
	req, err := decodeAppendRequest(payload)
	forwarded := from.Region == s.links.Self().Region
	if err == nil && !forwarded && req.from.Region != from.Region {
		err = fmt.Errorf("it claims to come from %s", req.from.Region)
	}
	if err != nil {
		s.logBadFrame(from, err)
		return
	}
	s.route(&inboundFrame{
		topicKey:     topicKey{topic: req.topic, region: req.from.Region},
		generation:   req.generation,
		forwarded:    forwarded,
		hasLocalList: req.localList != nil,
		// The entries are dropped and not queued: the response shows the sender that they are missing.
		dropEntries: func() { req.entries, req.dependencies, req.schemas = nil, nil, nil },
		handle:      func(t *Topic) { t.receive(req) },
		refuse:      func(why error) { s.refuse(req, why) },
		forward:     func(to geo.Address) { s.links.Send(to, appendRequestService, req.encode()...) },
	})
}

// refuse answers for a topic that is not loaded here.
func (s *Service) refuse(req *appendRequest, why error) { s.respond(req, &appendResponse{}, why) }

func (s *Service) respond(req *appendRequest, resp *appendResponse, refusal error) {
	resp.isV2, resp.topic, resp.serial, resp.sent = req.isV2, req.topic, req.serial, req.sent
	if refusal != nil {
		resp.refusal = fmt.Sprintf("%s refuses: %v", s.links.Self().Region, refusal)
	}
	s.links.Send(req.from, appendResponseService, resp.encode())
}

func (t *Topic) respond(req *appendRequest, redundant storage.Origin, refusal error) {
	t.mu.Lock()
	defer t.mu.Unlock() // so that no request with a later state overtakes it
	if t.protocol.isPaused(req.from.Region) {
		t.service.respond(req, &appendResponse{paused: true}, errors.New("it waits for the sender to confirm a replicated subscription"))
		return
	}
	st := t.protocol.logStateFor(req.from.Region)
	t.service.respond(req, &appendResponse{
		frameHeader: frameHeader{logState: st},
		redundant:   redundant,
		received:    t.protocol.receivedMarks(req, st.marks),
	}, refusal)
}

// receive appends a request's entries, and responds once they are durable, have failed or are held back. The log's
// marks alone decide which of them are new.
func (t *Topic) receive(req *appendRequest) {
	s := t.service
	if req.generation != t.log.Generation() {
		s.refuse(req, errOtherGeneration)
		return
	}
	var err error
	t.update(func(pr *protocol, now time.Time) {
		if err = pr.handleRequest(now, req); err == nil && t.inbound[req.from.Region] == nil {
			t.inbound[req.from.Region] = &inboundCounters{}
		}
	})
	if err == nil {
		err = t.checkAdmitted(req)
	}
	size := int64(sizeOf(req.entries))
	if receiving := s.receivingBytes.Add(size); err == nil && receiving > max(s.maxReceiving, size) {
		err = errors.New("its disks are behind (memoryBudget)")
	}
	if err != nil {
		s.receivingBytes.Add(-size)
		t.respond(req, storage.Origin{}, err)
		return
	}

	t.appendMu.Lock()
	defer t.appendMu.Unlock()
	var redundant storage.Origin
	t.mu.Lock()
	if t.protocol.holdBack(time.Now(), req) {
		redundant = req.origin
	}
	t.mu.Unlock()
	req.entries, req.dependencies, req.schemas = nil, nil, nil
	t.appendReleases(req.from.Region, func(err error) {
		s.receivingBytes.Add(-size)
		t.respond(req, redundant, err)
	})
}

// releaseHeldBack appends the entries that something other than a request has released, such as a gap.
func (t *Topic) releaseHeldBack(context.Context) {
	t.appendMu.Lock()
	defer t.appendMu.Unlock()
	t.mu.Lock()
	t.releasing = false
	t.mu.Unlock()
	t.appendReleases("", func(error) {})
}

// appendReleases appends all entries that need wait no longer. Once they are durable it calls done, with the first
// failure among those of the given sender, and tells the other senders. t.appendMu is held.
func (t *Topic) appendReleases(sender string, done func(error)) {
	s := t.service
	var others []string
	var unfit, failure error
	fail := func(err error) {
		if failure == nil && !errors.Is(err, storage.ErrOutOfOrder) {
			failure = err
		}
	}
	for {
		t.mu.Lock()
		r, found := t.protocol.nextRelease(time.Now())
		if !found {
			break
		}
		counts := t.inbound[r.from]
		t.mu.Unlock()
		if r.from == sender {
			unfit = cmp.Or(unfit, t.appendCopies(r, counts, fail))
			continue
		}
		// A failure shows when the entries are sent again, and wait for nothing.
		_ = t.appendCopies(r, counts, func(error) {})
		if !slices.Contains(others, r.from) {
			others = append(others, r.from)
		}
	}
	t.protocol.keepHeldBack(int(s.maxReceiving/2 - s.heldBackBytes.Load()))
	review := t.heldBackBytes > 0 || t.protocol.heldBackSize() > 0
	t.mu.Unlock()
	if review {
		t.Notify()
	}
	t.log.NewAppender().AppendAll(nil, func(_ storage.MessageCount, outcome error) {
		fail(outcome)
		done(cmp.Or(unfit, failure))
		for _, region := range others {
			t.update(func(pr *protocol, _ time.Time) { pr.releaseStored(region) })
		}
	})
}

// appendCopies appends entries as one batch. It stops with an error at a message that cannot be read. The log's outcome
// is passed to fail later.
func (t *Topic) appendCopies(r releasedEntries, counts *inboundCounters, fail func(error)) (err error) {
	buffer := rewriteBuffers.Get().(*[]byte)
	defer rewriteBuffers.Put(buffer)
	*buffer = slices.Grow((*buffer)[:0], sizeOf(r.entries))
	entries := r.entries
	for i := range entries {
		if e, start := &entries[i], len(*buffer); e.Kind == storage.Message {
			*buffer, err = wire.AppendReplicated(*buffer, e.Data, e.Origin.Region)
			if err != nil {
				entries = entries[:i]
				break
			}
			e.Data = (*buffer)[start:]
			e.Due = wire.DeliverAt(e.Data)
		}
	}
	t.log.NewAppenderAfter(r.after).AppendAll(entries, func(stored storage.MessageCount, err error) {
		fail(err)
		counts.messages.Add(stored.Messages)
		counts.bytes.Add(stored.Bytes)
	})
	return err
}

func (t *Topic) checkAdmitted(req *appendRequest) error {
	if t.unlisted.Load() && req.localList == nil {
		return ErrUnlisted
	}
	if t.awaitsGlobalList(req) {
		return errors.New("it has yet to get the topic's replication list")
	}
	if t.hooks.Admit != nil {
		if err := t.hooks.Admit(); err != nil {
			return err
		}
	}
	if len(req.entries) == 0 {
		return t.log.Writable()
	}
	if t.hooks.Schemas != nil && len(req.schemas) > 0 {
		return t.hooks.Schemas.Incoming(req.from, req.schemas)
	}
	return nil
}
