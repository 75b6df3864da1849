package replicator

import (
	"cmp"
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/geminga-mq/geminga/geo"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/replicator/internal/progress"
	"github.com/geminga-mq/geminga/storage"
)

const (
	// roundPause lets acks gather, where the round trip is too short to do so.
	roundPause = 20 * time.Millisecond
	// maxQueuedFrames bounds one topic's ack frames that wait to be read. Their bytes count towards maxReceiving.
	maxQueuedFrames = 4096
	lockTimeout     = 15 * time.Second
	endRetryDelay   = time.Second
)

// mailbox queues frames for the goroutine of a topic's subscriptions, and wakes it. Cursors wake it while they hold
// their locks, so mailboxMu is taken after all others.
type mailbox struct {
	mailboxMu sync.Mutex
	host      Host
	frames    []*ackFrame
	running   bool
	wake      chan struct{}
}

// Serve starts the exchange with peers.
func (subs *Subscriptions) Serve(host Host) {
	subs.mailboxMu.Lock()
	subs.host = host
	waiting := len(subs.frames) > 0
	subs.mailboxMu.Unlock()
	if waiting || subs.Count() > 0 {
		subs.wakeUp()
	}
}

func (subs *Subscriptions) currentHost() Host {
	subs.mailboxMu.Lock()
	defer subs.mailboxMu.Unlock()
	return subs.host
}

// close leaves what is unsent to the next owner, who sends every state afresh.
func (subs *Subscriptions) close() {
	subs.tasks.Stop()
	for _, frame := range subs.takeFrames() {
		subs.topic.service.receivingBytes.Add(-frame.size())
	}
}

// wakeUp has a round run soon. It does not block.
func (subs *Subscriptions) wakeUp() {
	subs.mailboxMu.Lock()
	defer subs.mailboxMu.Unlock()
	if subs.running {
		tasks.Signal(subs.wake)
	} else if subs.host != nil {
		subs.wake = make(chan struct{}, 1)
		subs.running = subs.tasks.Go(subs.run)
	}
}

// parseAckFrame reads a frame's header. It logs a bad frame, and returns nil for it.
func (s *Service) parseAckFrame(service string, from geo.Address, payload []byte) *ackFrame {
	frame, err := decodeAckFrame(payload)
	if self := s.links.Self().Region; err == nil && (frame.from.Region == self || (from.Region != self && from.Region != frame.from.Region)) {
		err = fmt.Errorf("it claims to come from %s", frame.from.Region)
	}
	if err != nil {
		s.logBadFrame(from, err)
		return nil
	}
	frame.service = service
	return frame
}

func (s *Service) receiveAckUpdate(from geo.Address, payload []byte) {
	frame := s.parseAckFrame(ackUpdateService, from, payload)
	if frame == nil {
		return
	}
	s.route(&inboundFrame{
		topicKey:   topicKey{topic: frame.topic, region: frame.from.Region, subscription: frame.subscription},
		generation: frame.generation,
		forwarded:  from.Region != frame.from.Region, hasLocalList: frame.hasLocalList,
		handle:  func(t *Topic) { t.subscriptions.enqueue(frame) },
		refuse:  func(why error) { s.respondToAckUpdate(frame, progress.Response{}, why) },
		forward: func(to geo.Address) { s.links.Send(to, ackUpdateService, payload) },
	})
}

func (s *Service) receiveAckResponse(from geo.Address, payload []byte) {
	if frame := s.parseAckFrame(ackResponseService, from, payload); frame != nil {
		if t := s.attached(frame.topic); t != nil {
			t.subscriptions.enqueue(frame)
		}
	}
}

// respondToAckUpdate sends the refusal, if there is one, and otherwise the response.
func (s *Service) respondToAckUpdate(update *ackFrame, r progress.Response, refusal error) {
	if refusal != nil {
		r = progress.Response{UpdateID: update.updateID, Outcome: progress.Refused, Refusal: fmt.Sprintf("%s refuses: %v", s.links.Self().Region, refusal)}
	}
	frame := ackFrame{topic: update.topic, subscription: update.subscription, from: s.links.Self()}
	s.links.Send(update.from, ackResponseService, r.Append(frame.appendHeader(nil)))
}

// enqueue queues a frame, or drops it for its sender to repeat.
func (subs *Subscriptions) enqueue(frame *ackFrame) {
	receiving := &subs.topic.service.receivingBytes
	subs.mailboxMu.Lock()
	total := receiving.Add(frame.size())
	full := (total > subs.topic.service.maxReceiving && len(subs.frames) > 0) || len(subs.frames) == maxQueuedFrames
	if full || subs.tasks.Context().Err() != nil {
		receiving.Add(-frame.size())
	} else {
		subs.frames = append(subs.frames, frame)
	}
	subs.mailboxMu.Unlock()
	subs.wakeUp()
}

func (subs *Subscriptions) takeFrames() (frames []*ackFrame) {
	subs.mailboxMu.Lock()
	defer subs.mailboxMu.Unlock()
	frames, subs.frames = subs.frames, nil
	return frames
}

func (subs *Subscriptions) run(ctx context.Context) {
	for ctx.Err() == nil {
		next := subs.round(ctx)
		tasks.Sleep(ctx, roundPause)
		if !next.IsZero() {
			tasks.AwaitAtMost(ctx, subs.wake, time.Until(next))
		} else if !subs.takeWake() {
			return
		}
	}
}

// takeWake reports whether the goroutine has been woken. If not it must end, and the next wakeUp starts another.
func (subs *Subscriptions) takeWake() bool {
	subs.mailboxMu.Lock()
	defer subs.mailboxMu.Unlock()
	subs.running = len(subs.wake) > 0
	if subs.running {
		<-subs.wake
	}
	return subs.running
}

// round reads what has come and sends what is due. It returns when the next is due, or zero if none is.
func (subs *Subscriptions) round(ctx context.Context) (next time.Time) {
	before := subs.paused.Load()
	for _, frame := range subs.takeFrames() {
		if frame.service == ackResponseService {
			subs.handleResponse(frame)
		} else if err := subs.handleUpdate(ctx, frame); err != nil {
			subs.topic.service.respondToAckUpdate(frame, progress.Response{}, err)
		}
		subs.topic.service.receivingBytes.Add(-frame.size())
	}
	replicated, peers := subs.all(), subs.peerRegions()
	for _, sub := range replicated {
		sub.Lock()
		sub.syncWithCursor()
		for _, region := range peers {
			// While a link is down nothing is due: its coming up starts a round.
			if subs.topic.service.links.Up(region) {
				subs.send(sub, region)
				if at, due := sub.progress.NextUpdate(region); due {
					next = earliest(next, at)
				}
			}
		}
		unfinished := sub.endPending()
		sub.Unlock()
		if unfinished && subs.withSubscriptionLock(ctx, func(ctx context.Context, _ Host) error { return subs.applyEnd(ctx, sub) }) != nil {
			next = earliest(next, time.Now().Add(endRetryDelay))
		}
	}
	subs.extendToNewPartitions(replicated)
	subs.updatePaused()
	if before != nil {
		subs.topic.Notify()
	}
	return next
}

// syncWithCursor tells the state what the cursor has done, and has it saved if it has changed. sub is locked.
func (sub *replicatedSubscription) syncWithCursor() {
	if sub.cursor == nil {
		return
	}
	passed := sub.cursor.ConsumedThrough()
	sub.takeAcks()
	sub.progress.SetPassed(passed)
	if sub.progress.Unsaved() {
		sub.cursor.MarkDirty()
	}
}

// send sends a peer its update, if one is due. sub is locked.
func (subs *Subscriptions) send(sub *replicatedSubscription, region string) {
	updateID, update := sub.progress.Update(time.Now(), region)
	if update == nil {
		return
	}
	last := sub.sent[region]
	if last.flow != nil && last.id == updateID {
		if last.flow.Pending() > 0 {
			return // the link is still carrying it
		}
		delete(subs.nodes, region) // it may have died
	}
	last = sentUpdate{id: updateID, flow: cmp.Or(last.flow, new(geo.Flow))}
	sub.sent[region] = last
	t, links := subs.topic, subs.topic.service.links
	frame := ackFrame{
		topic:        t.name,
		subscription: sub.name,
		generation:   t.log.Generation(),
		from:         links.Self(),
		updateID:     updateID,
		hasLocalList: t.hasLocalList.Load(),
	}
	payload := sub.withAttributes(withholdAcks(update, t.log)).Append(frame.appendHeader(nil))
	links.SendOn(last.flow, geo.Address{Region: region, Node: subs.nodes[region]}, ackUpdateService, payload)
}

func (subs *Subscriptions) handleResponse(frame *ackFrame) {
	r, err := progress.DecodeResponse(frame.body)
	sub := subs.lookup(frame.subscription)
	if err != nil {
		subs.topic.service.logBadFrame(frame.from, err)
	}
	if err != nil || sub == nil {
		return
	}
	subs.nodes[frame.from.Region] = frame.from.Node
	if r.Outcome == progress.Refused {
		delete(subs.nodes, frame.from.Region)
	}
	sub.Lock()
	defer sub.Unlock()
	sub.progress.Confirm(frame.from.Region, r)
}

// handleUpdate merges an update, and answers once that is durable.
func (subs *Subscriptions) handleUpdate(ctx context.Context, frame *ackFrame) error {
	if frame.generation != subs.topic.log.Generation() {
		return errOtherGeneration
	}
	if subs.topic.unlisted.Load() && !frame.hasLocalList {
		return ErrUnlisted
	}
	theirs, err := progress.Decode(frame.body)
	if err != nil {
		return err
	}
	subs.recordAcked(theirs.Start, theirs.Acks)
	if own := subs.topic.log.Origin(); subs.highestAcked().Of(own) > subs.topic.log.Sequences.Mark(own) {
		subs.topic.Notify() // the log was restored from a backup
	}
	refusal := subs.fitAcks(frame.subscription, theirs)
	if refusal != nil {
		// What is left of the update gets a response with no update id, which confirms nothing.
		part := *frame
		part.updateID, frame = 0, &part
	}
	return cmp.Or(subs.merge(ctx, frame, theirs), refusal)
}

func (subs *Subscriptions) merge(ctx context.Context, frame *ackFrame, theirs *progress.State) error {
	if subs.mergeAcks(frame, theirs) {
		return nil
	}
	return subs.withSubscriptionLock(ctx, func(ctx context.Context, host Host) error {
		if subs.mergeAcks(frame, theirs) { // a seek or a consumer came first
			return nil
		}
		sub, outcome, err := subs.applyEpochChange(ctx, host, frame, theirs)
		if err != nil {
			return fmt.Errorf("subscription %q: %w", frame.subscription, err)
		}
		sub.Lock()
		defer sub.Unlock()
		sub.takeAttributes(theirs)
		sub.respond(frame, outcome)
		return nil
	})
}

func (subs *Subscriptions) withSubscriptionLock(ctx context.Context, work func(context.Context, Host) error) error {
	ctx, cancel := context.WithTimeout(ctx, lockTimeout)
	defer cancel()
	host := subs.currentHost()
	end, err := host.LockSubscriptions(ctx)
	if err != nil {
		return err
	}
	defer end()
	return work(ctx, host)
}

// mergeAcks takes an update that at most acks more, as nearly all do, and reports whether it was one.
func (subs *Subscriptions) mergeAcks(frame *ackFrame, theirs *progress.State) bool {
	sub := subs.lookupOrNew(frame.subscription)
	sub.Lock()
	sub.takeAcks()
	if !sub.progress.OnlyAcks(theirs) {
		sub.Unlock()
		return false
	}
	news, outcome := sub.progress.Receive(frame.from.Region, theirs)
	acked := !news.Empty() && sub.cursor.ApplyRemoteAcks(news)
	sub.takeAttributes(theirs)
	sub.respond(frame, outcome)
	sub.Unlock()
	if acked {
		subs.currentHost().Acked(sub.name)
	}
	return true
}

// respond sends a response once the state is durable. sub is locked.
func (sub *replicatedSubscription) respond(frame *ackFrame, outcome progress.Outcome) {
	if sub.endPending() {
		return // it will be asked again
	}
	sub.syncWithCursor()
	service, receipt := sub.owner.topic.service, sub.progress.Respond(frame.updateID, outcome)
	send := func(err error) { service.respondToAckUpdate(frame, receipt, err) }
	if sub.cursor == nil {
		send(nil)
	} else {
		sub.cursor.Sync(send)
	}
}

// applyEpochChange takes an update that begins, rewinds or ends a subscription. The caller holds the subscription lock.
func (subs *Subscriptions) applyEpochChange(ctx context.Context, host Host, frame *ackFrame, theirs *progress.State) (sub *replicatedSubscription, outcome progress.Outcome, err error) {
	merge := func() { _, outcome = sub.progress.Receive(frame.from.Region, theirs) }
	sub = subs.lookup(frame.subscription)
	if theirs.Epoch.Ended() {
		if sub == nil {
			sub = subs.newSubscription(frame.subscription)
			subs.install(sub)
		}
		sub.Lock()
		merge()
		sub.tombstone = nil
		sub.Unlock()
		return sub, outcome, subs.applyEnd(ctx, sub)
	}

	cursor, err := host.DurableCursor(ctx, frame.subscription)
	begins := !sub.live()
	if err == nil && begins {
		sub, err = subs.successor(frame.subscription)
	}
	if err != nil {
		return nil, 0, err
	}
	if cursor == nil {
		merge()
		return sub, outcome, subs.create(ctx, host, sub, theirs.Attributes)
	}
	if begins {
		defer subs.install(sub)
	}
	// An ack that a consumer sent before the move could otherwise cover what is to be delivered again.
	host.DisconnectConsumers(sub.name)
	err = cursor.SetReplicated(ctx, sub, func() {
		sub.takeAcks()
		if begins {
			sub.cursor = cursor
			sub.progress.CreateFromLocal(theirs, cursor.StartPosition(), cursor.Consumed())
		}
		merge()
		cursor.ResetAcks(sub.progress.State().Done())
	})
	host.Acked(sub.name)
	return sub, outcome, err
}

// create gives this region a subscription that a peer has told of.
func (subs *Subscriptions) create(ctx context.Context, host Host, sub *replicatedSubscription, attributes *storage.Attributes) error {
	cursor, err := subs.topic.log.NewReplicatedCursor(ctx, sub.name, sub, attributes)
	if err != nil {
		return err
	}
	sub.Lock()
	sub.cursor = cursor
	cursor.ApplyRemoteAcks(sub.progress.State().Done())
	sub.Unlock()
	subs.install(sub)
	return host.AddSubscription(cursor)
}

// ackAllowance is what a subscription's acks may take, however short memory is.
const ackAllowance = 1 << 10

// fitAcks returns nil if there is memory for an update's acks. Otherwise it cuts them down to those that leave no ack
// hole, which can only free memory, and returns why. The sender keeps the rest, and sends them again.
func (subs *Subscriptions) fitAcks(subscription string, theirs *progress.State) error {
	admit := subs.topic.hooks.AdmitAcks
	if admit == nil || admit(theirs.Acks.Footprint()) == nil {
		return nil
	}
	// Most of a whole state is here already, and acks may fill more holes than they make.
	held, passed := theirs.Start, storage.Marks{}
	if sub := subs.lookup(subscription); sub != nil {
		sub.Lock()
		sub.takeAcks()
		if sub.cursor != nil && sub.progress.State().Epoch == theirs.Epoch {
			held, passed = sub.progress.State().Done(), sub.cursor.ConsumedThrough()
		}
		sub.Unlock()
	}
	merged := held.With(theirs.Acks)
	growth := merged.Footprint() - held.Footprint()
	if growth <= 0 || merged.Footprint() <= ackAllowance {
		return nil
	}
	err := admit(growth)
	if err != nil {
		merged.AddAll(storage.SequencesThrough(passed))
		theirs.Acks = theirs.Acks.Common(storage.SequencesThrough(merged.Floors()))
	}
	return err
}
