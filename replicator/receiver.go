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

// stamps are the buffers in which a message is given its origin's name, on its way into the log.
var stamps = sync.Pool{New: func() any { return new([]byte) }}

// receiveOffer only borrows the payload.
func (s *Service) receiveOffer(from geo.Address, payload []byte) {
	o, err := decodeOffer(payload)
	passedOn := from.Region == s.links.Self().Region
	if err == nil && !passedOn && o.from.Region != from.Region {
		err = fmt.Errorf("it claims to come from %s", o.from.Region)
	}
	if err != nil {
		s.complain(from, err)
		return
	}
	s.deliver(&parcel{
		finding: finding{topic: o.topic, region: o.from.Region}, generation: o.generation, passedOn: passedOn, ownList: o.only != nil,
		// The entries are let go rather than queued: the report will ask for them again.
		lighten: func() { o.entries, o.dependencies, o.schemas = nil, nil, nil },
		take:    func(t *Topic) { t.receive(o) },
		refuse:  func(why error) { s.refuse(o, why) },
		passOn:  func(to geo.Address) { s.links.Send(to, offerService, o.encode()...) },
	})
}

// refuse answers for a topic that is not loaded here.
func (s *Service) refuse(o *offer, why error) { s.report(o, &report{}, why) }

func (s *Service) report(o *offer, r *report, refusal error) {
	r.extended, r.topic, r.serial, r.sent = o.extended, o.topic, o.serial, o.sent
	if refusal != nil {
		r.refusal = fmt.Sprintf("%s refuses: %v", s.links.Self().Region, refusal)
	}
	s.links.Send(o.from, reportService, r.encode())
}

func (t *Topic) report(o *offer, redundant storage.Origin, refusal error) {
	t.mu.Lock()
	defer t.mu.Unlock() // so that no offer with a later standing overtakes it
	if t.exchange.isShut(o.from.Region) {
		t.service.report(o, &report{withheld: true}, errors.New("it waits for the sender to confirm a replicated subscription"))
		return
	}
	st := t.exchange.standing(o.from.Region)
	t.service.report(o, &report{header: header{standing: st}, redundant: redundant, taken: t.exchange.taken(o, st.marks)}, refusal)
}

// receive appends an offer's entries, and reports once they are durable, have failed or are held back.
// The log's marks alone decide which of them are new.
func (t *Topic) receive(o *offer) {
	s := t.service
	if o.generation != t.log.Generation() {
		s.refuse(o, errors.New("the topic has been deleted in one of the two regions, and the other has yet to act on it"))
		return
	}
	var err error
	t.update(func(x *exchange, now time.Time) {
		if err = x.offered(now, o); err == nil && t.inflows[o.from.Region] == nil {
			t.inflows[o.from.Region] = &inflow{}
		}
	})
	if err == nil {
		err = t.admits(o)
	}
	size := int64(sizeOf(o.entries))
	if receiving := s.receiving.Add(size); err == nil && receiving > max(s.maxReceiving, size) {
		err = errors.New("its disks are behind (memoryBudget)")
	}
	if err != nil {
		s.receiving.Add(-size)
		t.report(o, storage.Origin{}, err)
		return
	}

	t.appending.Lock()
	defer t.appending.Unlock()
	var redundant storage.Origin
	t.mu.Lock()
	if t.exchange.holdBack(time.Now(), o) {
		redundant = o.origin
	}
	t.mu.Unlock()
	o.entries, o.dependencies, o.schemas = nil, nil, nil
	t.appendReleases(o.from.Region, func(err error) {
		s.receiving.Add(-size)
		t.report(o, redundant, err)
	})
}

// releaseHeldBack appends the entries that something other than an offer has released, such as a gap.
func (t *Topic) releaseHeldBack(context.Context) {
	t.appending.Lock()
	defer t.appending.Unlock()
	t.mu.Lock()
	t.releasing = false
	t.mu.Unlock()
	t.appendReleases("", func(error) {})
}

// appendReleases appends all entries that need wait no longer. Once they are durable it calls done,
// with the first failure among those of one sender, and tells the other senders. t.appending is held.
func (t *Topic) appendReleases(sender string, done func(error)) {
	s := t.service
	var others []string
	var unfit, failure error
	fail := func(err error) {
		if failure == nil && !errors.Is(err, storage.ErrDuplicate) && !errors.Is(err, storage.ErrOutOfOrder) {
			failure = err
		}
	}
	for {
		t.mu.Lock()
		r, found := t.exchange.nextRelease(time.Now())
		if !found {
			break
		}
		counts := t.inflows[r.from]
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
	t.exchange.keepHeldBack(int(s.maxReceiving/2 - s.heldBack.Load()))
	review := t.heldBack > 0 || t.exchange.heldBackSize() > 0
	t.mu.Unlock()
	if review {
		t.Notify()
	}
	// Number 0 is always a duplicate, so this stores nothing. It is answered after all that the log took before it.
	t.log.NewAppender().Append(storage.Entry{Origin: t.log.Origin()}, func(_ storage.Position, outcome error) {
		fail(outcome)
		done(cmp.Or(unfit, failure))
		for _, region := range others {
			t.update(func(x *exchange, _ time.Time) { x.releaseStored(region) })
		}
	})
}

// appendCopies stops with an error at a message that cannot be read. The log's refusals go to fail, in its own time.
func (t *Topic) appendCopies(r release, counts *inflow, fail func(error)) (err error) {
	appender, stamped := t.log.NewAppenderAfter(r.after), stamps.Get().(*[]byte)
	defer stamps.Put(stamped)
	for _, e := range r.entries {
		if e.Kind == storage.Message {
			if *stamped, err = wire.AppendReplicated((*stamped)[:0], e.Data, e.Origin.Region); err != nil {
				return err
			}
			e.Data, e.Due = *stamped, wire.DeliverAt(*stamped)
		}
		messages, bytes := int64(e.Count), int64(len(e.Data))
		appender.Append(e, func(_ storage.Position, err error) {
			if err != nil {
				fail(err)
				return
			}
			counts.messages.Add(messages)
			counts.bytes.Add(bytes)
		})
	}
	return nil
}

func (t *Topic) admits(o *offer) error {
	if t.unlisted.Load() && o.only == nil {
		return ErrUnlisted
	}
	if err := t.awaitsSharedList(o); err != nil {
		return err
	}
	if t.hooks.Admit != nil {
		if err := t.hooks.Admit(); err != nil {
			return err
		}
	}
	if len(o.entries) == 0 {
		return t.log.Writable()
	}
	if t.hooks.Schemas != nil && len(o.schemas) > 0 {
		return t.hooks.Schemas.Incoming(o.from, o.schemas)
	}
	return nil
}
