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
	// maxLetters bounds one topic's frames that wait to be read. Their bytes count towards maxReceiving.
	maxLetters  = 4096
	turnTimeout = 15 * time.Second
	endRetry    = time.Second
)

// mailbox wakes the goroutine of a topic's subscriptions. Cursors do that under their locks, so its own comes last.
type mailbox struct {
	waking  sync.Mutex
	host    Host
	letters []*letter
	// wake is nil unless the goroutine is running.
	wake chan struct{}
}

// Serve starts the exchange with peers.
func (a *Subscriptions) Serve(host Host) {
	a.waking.Lock()
	a.host = host
	waiting := len(a.letters) > 0
	a.waking.Unlock()
	if followers, _ := a.all(); waiting || len(followers) > 0 {
		a.stir()
	}
}

func (a *Subscriptions) currentHost() Host {
	a.waking.Lock()
	defer a.waking.Unlock()
	return a.host
}

// close leaves what is unsent to the next owner, who sends every state afresh.
func (a *Subscriptions) close() {
	a.tasks.Stop()
	for _, l := range a.takeLetters() {
		a.topic.service.receiving.Add(-l.size())
	}
}

// stir has a round run soon. It does not block.
func (a *Subscriptions) stir() {
	a.waking.Lock()
	defer a.waking.Unlock()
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

// post queues a frame, or drops it for its sender to repeat.
func (a *Subscriptions) post(l *letter) {
	receiving := &a.topic.service.receiving
	a.waking.Lock()
	full := (receiving.Add(l.size()) > a.topic.service.maxReceiving && len(a.letters) > 0) || len(a.letters) == maxLetters
	if full || a.tasks.Context().Err() != nil {
		receiving.Add(-l.size())
	} else {
		a.letters = append(a.letters, l)
	}
	a.waking.Unlock()
	a.stir()
}

func (a *Subscriptions) takeLetters() (letters []*letter) {
	a.waking.Lock()
	defer a.waking.Unlock()
	letters, a.letters = a.letters, nil
	return letters
}

func (a *Subscriptions) run(ctx context.Context, wake chan struct{}) {
	for {
		next := a.round(ctx)
		if !tasks.Sleep(ctx, roundPause) {
			return
		}
		a.waking.Lock()
		if next.IsZero() && len(wake) == 0 {
			a.wake = nil
			a.waking.Unlock()
			return
		}
		a.waking.Unlock()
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
	before := a.gate.Load()
	for _, l := range a.takeLetters() {
		if l.service == receiptService {
			a.confirm(l)
		} else if err := a.receive(ctx, l); err != nil {
			a.topic.service.decline(l, err)
		}
		a.topic.service.receiving.Add(-l.size())
	}
	dueAt := func(at time.Time) {
		if next.IsZero() || at.Before(next) {
			next = at
		}
	}
	followers, peers := a.all()
	for _, f := range followers {
		f.Lock()
		f.catchUp()
		for _, region := range peers {
			// While a link is down nothing is due: its coming up starts a round.
			if a.topic.service.links.Up(region) {
				a.send(f, region)
				if at, due := f.progress.NextUpdate(region); due {
					dueAt(at)
				}
			}
		}
		unfinished := f.unfinished()
		f.Unlock()
		if unfinished && a.inTurn(ctx, func(ctx context.Context, _ Host) error { return a.finish(ctx, f) }) != nil {
			dueAt(time.Now().Add(endRetry))
		}
	}
	a.followGrowth(followers)
	if a.setGate(); before != nil {
		a.topic.Notify()
	}
	return next
}

// catchUp tells the state what the cursor has done, and has it saved if it has changed. f is locked.
func (f *follower) catchUp() {
	if f.cursor == nil {
		return
	}
	passed := f.cursor.Passed()
	f.takeAcks()
	if f.progress.Pass(passed); f.progress.Unsaved() {
		f.cursor.Touch()
	}
}

// send sends a peer its update, if one is due. f is locked.
func (a *Subscriptions) send(f *follower, region string) {
	flight, update := f.progress.Update(time.Now(), region)
	if update == nil {
		return
	}
	if f.sent[region] == flight {
		delete(a.nodes, region) // it may have died
	}
	f.sent[region] = flight
	t, links := a.topic, a.topic.service.links
	l := letter{topic: t.name, subscription: f.name, generation: t.log.Generation(), from: links.Self(), flight: flight, ownList: t.ownList.Load()}
	links.Send(geo.Address{Region: region, Node: a.nodes[region]}, updateService, withholdAcks(update, t.log).Append(l.appendHeader(nil)))
}

func (a *Subscriptions) confirm(l *letter) {
	r, err := progress.DecodeReceipt(l.body)
	f := a.follower(l.subscription)
	if err != nil {
		a.topic.service.complain(l.from, err)
	}
	if err != nil || f == nil {
		return
	}
	if a.nodes[l.from.Region] = l.from.Node; r.Outcome == progress.Refused {
		delete(a.nodes, l.from.Region)
	}
	f.Lock()
	defer f.Unlock()
	f.progress.Confirm(l.from.Region, r)
}

// receive merges an update, and answers once that is durable.
func (a *Subscriptions) receive(ctx context.Context, l *letter) error {
	if l.generation != a.topic.log.Generation() {
		return errors.New("the topic has been deleted in one of the two regions, and the other has yet to act on it")
	}
	if a.topic.unlisted.Load() && !l.ownList {
		return ErrUnlisted
	}
	theirs, err := progress.Decode(l.body)
	if err != nil {
		return err
	}
	a.noteAcked(theirs.Start, theirs.Acks)
	if own := a.topic.log.Origin(); a.highestAcked()[own] > a.topic.log.Mark(own) {
		a.topic.Notify() // the log was put back from a copy
	}
	refusal := a.fitAcks(l.subscription, theirs)
	if refusal != nil {
		// What is left of the update gets a receipt that names no flight, and so confirms nothing.
		part := *l
		part.flight, l = 0, &part
	}
	return cmp.Or(a.merge(ctx, l, theirs), refusal)
}

func (a *Subscriptions) merge(ctx context.Context, l *letter, theirs *progress.State) error {
	if a.advance(l, theirs) {
		return nil
	}
	return a.inTurn(ctx, func(ctx context.Context, host Host) error {
		if a.advance(l, theirs) { // a seek or a consumer came first
			return nil
		}
		f, outcome, err := a.rearrange(ctx, host, l, theirs)
		if err != nil {
			return fmt.Errorf("subscription %q: %w", l.subscription, err)
		}
		f.Lock()
		defer f.Unlock()
		f.answer(l, outcome)
		return nil
	})
}

func (a *Subscriptions) inTurn(ctx context.Context, work func(context.Context, Host) error) error {
	ctx, cancel := context.WithTimeout(ctx, turnTimeout)
	defer cancel()
	host := a.currentHost()
	end, err := host.Turn(ctx)
	if err != nil {
		return err
	}
	defer end()
	return work(ctx, host)
}

// advance takes an update that at most acks more, as nearly all do, and reports whether it was one.
func (a *Subscriptions) advance(l *letter, theirs *progress.State) bool {
	f := a.follower(l.subscription)
	if f == nil {
		f = a.newFollower(l.subscription)
	}
	f.Lock()
	if f.takeAcks(); f.progress.Effect(theirs) != progress.Advances {
		f.Unlock()
		return false
	}
	news, outcome := f.progress.Receive(l.from.Region, theirs)
	acked := !news.Empty() && f.cursor.Apply(news)
	f.answer(l, outcome)
	f.Unlock()
	if acked {
		a.currentHost().Acked(f.name)
	}
	return true
}

// answer sends a receipt once the state is durable. f is locked.
func (f *follower) answer(l *letter, outcome progress.Outcome) {
	if f.unfinished() {
		return // it will be asked again
	}
	f.catchUp()
	service, receipt := f.owner.topic.service, f.progress.Answer(l.flight, outcome)
	send := func(err error) {
		if err != nil {
			service.decline(l, err)
		} else {
			service.answer(l, receipt)
		}
	}
	if f.cursor == nil {
		send(nil)
	} else {
		f.cursor.Sync(send)
	}
}

// rearrange takes an update that begins, rewinds or ends a subscription. The caller has the host's turn.
func (a *Subscriptions) rearrange(ctx context.Context, host Host, l *letter, theirs *progress.State) (f *follower, outcome progress.Outcome, err error) {
	merge := func() { _, outcome = f.progress.Receive(l.from.Region, theirs) }
	f = a.follower(l.subscription)
	if theirs.Epoch.Ended() {
		if f == nil {
			f = a.newFollower(l.subscription)
			a.install(f)
		}
		f.Lock()
		merge()
		f.farewell = nil
		f.Unlock()
		return f, outcome, a.finish(ctx, f)
	}

	cursor, err := host.Claim(ctx, l.subscription)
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
	host.Evict(f.name)
	err = cursor.Rearrange(ctx, f, func() {
		if f.takeAcks(); begins {
			f.cursor = cursor
			f.progress.Enlist(theirs, cursor.Began(), cursor.Consumed())
		}
		merge()
		cursor.Reopen(f.progress.State().Done())
	})
	host.Acked(f.name)
	return f, outcome, err
}

// create gives this region a subscription that a peer has told of.
func (a *Subscriptions) create(ctx context.Context, host Host, f *follower) error {
	cursor, err := a.topic.log.NewAccompaniedCursor(ctx, f.name, f)
	if err != nil {
		return err
	}
	f.Lock()
	f.cursor = cursor
	cursor.Apply(f.progress.State().Done())
	f.Unlock()
	a.install(f)
	return host.Adopt(cursor)
}
