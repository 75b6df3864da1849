package replicator

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/geminga-mq/geminga/geo"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/replicator/internal/progress"
)

const (
	// roundPause lets acks gather, where the round trip is too short to do so.
	roundPause = 20 * time.Millisecond
	// maxQueuedFrames bounds one topic's frames that wait to be read. Their bytes count towards maxReceiving.
	maxQueuedFrames = 4096
	lockTimeout     = 15 * time.Second
	endRetryDelay   = time.Second
)

// mailbox wakes the goroutine of a topic's subscriptions. Cursors do that under their locks, so its own comes last.
type mailbox struct {
	mailboxMu sync.Mutex
	host      Host
	frames    []*ackFrame
	// wake is nil unless the goroutine is running.
	wake chan struct{}
}

// Serve starts the exchange with peers.
func (a *Subscriptions) Serve(host Host) {
	a.mailboxMu.Lock()
	a.host = host
	waiting := len(a.frames) > 0
	a.mailboxMu.Unlock()
	if followers, _ := a.all(); waiting || len(followers) > 0 {
		a.wakeUp()
	}
}

func (a *Subscriptions) currentHost() Host {
	a.mailboxMu.Lock()
	defer a.mailboxMu.Unlock()
	return a.host
}

// close leaves what is unsent to the next owner, who sends every state afresh.
func (a *Subscriptions) close() {
	a.tasks.Stop()
	for _, l := range a.takeFrames() {
		a.topic.service.receivingBytes.Add(-l.size())
	}
}

// wakeUp has a round run soon. It does not block.
func (a *Subscriptions) wakeUp() {
	a.mailboxMu.Lock()
	defer a.mailboxMu.Unlock()
	if a.wake != nil {
		select {
		case a.wake <- struct{}{}:
		default:
		}
	} else if a.host != nil {
		wake := make(chan struct{}, 1)
		a.wake = wake
		a.tasks.Go(func(ctx context.Context) { a.run(ctx, wake) })
	}
}

// enqueue queues a frame, or drops it for its sender to repeat.
func (a *Subscriptions) enqueue(l *ackFrame) {
	receiving := &a.topic.service.receivingBytes
	a.mailboxMu.Lock()
	full := (receiving.Add(l.size()) > a.topic.service.maxReceiving && len(a.frames) > 0) || len(a.frames) == maxQueuedFrames
	if full || a.tasks.Context().Err() != nil {
		receiving.Add(-l.size())
	} else {
		a.frames = append(a.frames, l)
	}
	a.mailboxMu.Unlock()
	a.wakeUp()
}

func (a *Subscriptions) takeFrames() (letters []*ackFrame) {
	a.mailboxMu.Lock()
	defer a.mailboxMu.Unlock()
	letters, a.frames = a.frames, nil
	return letters
}

func (a *Subscriptions) run(ctx context.Context, wake chan struct{}) {
	for {
		next := a.round(ctx)
		if !tasks.Sleep(ctx, roundPause) {
			return
		}
		a.mailboxMu.Lock()
		if next.IsZero() && len(wake) == 0 {
			a.wake = nil
			a.mailboxMu.Unlock()
			return
		}
		a.mailboxMu.Unlock()
		var due <-chan time.Time
		if !next.IsZero() {
			due = time.After(time.Until(next))
		}
		select {
		case <-wake:
		case <-due:
		case <-ctx.Done():
			return
		}
	}
}

// round reads what has come and sends what is due. It returns when the next is due, or zero if none is.
func (a *Subscriptions) round(ctx context.Context) (next time.Time) {
	before := a.paused.Load()
	for _, l := range a.takeFrames() {
		if l.service == ackResponseService {
			a.handleResponse(l)
		} else if err := a.handleUpdate(ctx, l); err != nil {
			a.topic.service.refuseAckUpdate(l, err)
		}
		a.topic.service.receivingBytes.Add(-l.size())
	}
	dueAt := func(at time.Time) {
		if next.IsZero() || at.Before(next) {
			next = at
		}
	}
	followers, peers := a.all()
	for _, f := range followers {
		f.Lock()
		f.syncWithCursor()
		for _, region := range peers {
			// While a link is down nothing is due: its coming up starts a round.
			if a.topic.service.links.Up(region) {
				a.send(f, region)
				if at, due := f.progress.NextUpdate(region); due {
					dueAt(at)
				}
			}
		}
		unfinished := f.endPending()
		f.Unlock()
		if unfinished && a.withSubscriptionLock(ctx, func(ctx context.Context, _ Host) error { return a.applyEnd(ctx, f) }) != nil {
			dueAt(time.Now().Add(endRetryDelay))
		}
	}
	a.extendToNewPartitions(followers)
	a.updatePaused()
	if before != nil {
		a.topic.Notify()
	}
	return next
}

// syncWithCursor tells the state what the cursor has done, and has it saved if it has changed. f is locked.
func (f *replicatedSubscription) syncWithCursor() {
	if f.cursor == nil {
		return
	}
	passed := f.cursor.ConsumedThrough()
	f.takeAcks()
	f.progress.SetPassed(passed)
	if f.progress.Unsaved() {
		f.cursor.MarkDirty()
	}
}

// send sends a peer its update, if one is due. f is locked.
func (a *Subscriptions) send(f *replicatedSubscription, region string) {
	flight, update := f.progress.Update(time.Now(), region)
	if update == nil {
		return
	}
	if f.sent[region] == flight {
		delete(a.nodes, region) // it may have died
	}
	f.sent[region] = flight
	t, links := a.topic, a.topic.service.links
	l := ackFrame{topic: t.name, subscription: f.name, generation: t.log.Generation(), from: links.Self(), updateID: flight, hasLocalList: t.hasLocalList.Load()}
	links.Send(geo.Address{Region: region, Node: a.nodes[region]}, ackUpdateService, withholdAcks(update, t.log).Append(l.appendHeader(nil)))
}

func (a *Subscriptions) handleResponse(l *ackFrame) {
	r, err := progress.DecodeResponse(l.body)
	f := a.lookup(l.subscription)
	if err != nil {
		a.topic.service.logBadFrame(l.from, err)
	}
	if err != nil || f == nil {
		return
	}
	a.nodes[l.from.Region] = l.from.Node
	if r.Outcome == progress.Refused {
		delete(a.nodes, l.from.Region)
	}
	f.Lock()
	defer f.Unlock()
	f.progress.Confirm(l.from.Region, r)
}

// handleUpdate merges an update, and answers once that is durable.
func (a *Subscriptions) handleUpdate(ctx context.Context, l *ackFrame) error {
	if l.generation != a.topic.log.Generation() {
		return errors.New("the topic has been deleted in one of the two regions, and the other has yet to act on it")
	}
	if a.topic.unlisted.Load() && !l.hasLocalList {
		return ErrUnlisted
	}
	theirs, err := progress.Decode(l.body)
	if err != nil {
		return err
	}
	a.recordAcked(theirs.Start, theirs.Acks)
	if own := a.topic.log.Origin(); a.highestAcked()[own] > a.topic.log.Mark(own) {
		a.topic.Notify() // the log was put back from a copy
	}
	refusal := a.fitAcks(l.subscription, theirs)
	if refusal != nil {
		// What is left of the update gets a receipt that names no flight, and so confirms nothing.
		part := *l
		part.updateID, l = 0, &part
	}
	return cmp.Or(a.merge(ctx, l, theirs), refusal)
}

func (a *Subscriptions) merge(ctx context.Context, l *ackFrame, theirs *progress.State) error {
	if a.mergeAcks(l, theirs) {
		return nil
	}
	return a.withSubscriptionLock(ctx, func(ctx context.Context, host Host) error {
		if a.mergeAcks(l, theirs) { // a seek or a consumer came first
			return nil
		}
		f, outcome, err := a.applyEpochChange(ctx, host, l, theirs)
		if err != nil {
			return fmt.Errorf("subscription %q: %w", l.subscription, err)
		}
		f.Lock()
		defer f.Unlock()
		f.respond(l, outcome)
		return nil
	})
}

func (a *Subscriptions) withSubscriptionLock(ctx context.Context, work func(context.Context, Host) error) error {
	ctx, cancel := context.WithTimeout(ctx, lockTimeout)
	defer cancel()
	host := a.currentHost()
	end, err := host.LockSubscriptions(ctx)
	if err != nil {
		return err
	}
	defer end()
	return work(ctx, host)
}

// mergeAcks takes an update that at most acks more, as nearly all do, and reports whether it was one.
func (a *Subscriptions) mergeAcks(l *ackFrame, theirs *progress.State) bool {
	f := a.lookup(l.subscription)
	if f == nil {
		f = a.newSubscription(l.subscription)
	}
	f.Lock()
	f.takeAcks()
	if f.progress.Effect(theirs) != progress.Advances {
		f.Unlock()
		return false
	}
	news, outcome := f.progress.Receive(l.from.Region, theirs)
	acked := !news.Empty() && f.cursor.ApplyRemoteAcks(news)
	f.respond(l, outcome)
	f.Unlock()
	if acked {
		a.currentHost().Acked(f.name)
	}
	return true
}

// respond sends a receipt once the state is durable. f is locked.
func (f *replicatedSubscription) respond(l *ackFrame, outcome progress.Outcome) {
	if f.endPending() {
		return // it will be asked again
	}
	f.syncWithCursor()
	service, receipt := f.owner.topic.service, f.progress.Respond(l.updateID, outcome)
	send := func(err error) {
		if err != nil {
			service.refuseAckUpdate(l, err)
		} else {
			service.respondToAckUpdate(l, receipt)
		}
	}
	if f.cursor == nil {
		send(nil)
	} else {
		f.cursor.Sync(send)
	}
}

// applyEpochChange takes an update that begins, rewinds or ends a subscription. The caller has the host's turn.
func (a *Subscriptions) applyEpochChange(ctx context.Context, host Host, l *ackFrame, theirs *progress.State) (f *replicatedSubscription, outcome progress.Outcome, err error) {
	merge := func() { _, outcome = f.progress.Receive(l.from.Region, theirs) }
	f = a.lookup(l.subscription)
	if theirs.Epoch.Ended() {
		if f == nil {
			f = a.newSubscription(l.subscription)
			a.install(f)
		}
		f.Lock()
		merge()
		f.tombstone = nil
		f.Unlock()
		return f, outcome, a.applyEnd(ctx, f)
	}

	cursor, err := host.DurableCursor(ctx, l.subscription)
	begins := !f.live()
	if err == nil && begins {
		f, err = a.successor(l.subscription)
	}
	if err != nil {
		return nil, 0, err
	}
	if cursor == nil {
		merge()
		return f, outcome, a.create(ctx, host, f)
	}
	if begins {
		defer a.install(f)
	}
	// An ack that a consumer sent before the move could otherwise cover what is to be delivered again.
	host.DisconnectConsumers(f.name)
	err = cursor.SetReplicated(ctx, f, func() {
		f.takeAcks()
		if begins {
			f.cursor = cursor
			f.progress.CreateFromLocal(theirs, cursor.StartPosition(), cursor.Consumed())
		}
		merge()
		cursor.ResetAcks(f.progress.State().Done())
	})
	host.Acked(f.name)
	return f, outcome, err
}

// create gives this region a subscription that a peer has told of.
func (a *Subscriptions) create(ctx context.Context, host Host, f *replicatedSubscription) error {
	cursor, err := a.topic.log.NewReplicatedCursor(ctx, f.name, f)
	if err != nil {
		return err
	}
	f.Lock()
	f.cursor = cursor
	cursor.ApplyRemoteAcks(f.progress.State().Done())
	f.Unlock()
	a.install(f)
	return host.AddSubscription(cursor)
}
