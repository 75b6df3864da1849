package replicator

import (
	"errors"
	"fmt"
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
		lighten: func() { o.entries, o.schemas = nil, nil },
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
	t.service.report(o, &report{header: header{standing: t.exchange.standing(o.from.Region)}, redundant: redundant}, refusal)
}

// receive appends an offer's entries, and reports once they are durable or have failed.
// The log's marks alone decide which of them are new.
func (t *Topic) receive(o *offer) {
	s := t.service
	if o.generation != t.log.Generation() {
		s.refuse(o, errors.New("the topic has been deleted in one of the two regions, and the other has yet to act on it"))
		return
	}
	var err error
	var counts *inflow
	t.update(func(x *exchange, now time.Time) {
		if err = x.offered(now, o); err == nil && t.inflows[o.from.Region] == nil {
			t.inflows[o.from.Region] = &inflow{}
		}
		counts = t.inflows[o.from.Region]
	})
	if err == nil {
		err = t.admits(o)
	}
	var size int64
	for i := range o.entries {
		size += int64(entrySize(&o.entries[i]))
	}
	if receiving := s.receiving.Add(size); err == nil && receiving > max(s.maxReceiving, size) {
		err = errors.New("its disks are behind (memoryBudget)")
	}
	if err != nil {
		s.receiving.Add(-size)
		t.report(o, storage.Origin{}, err)
		return
	}

	appender, redundant := t.log.NewAppender(), o.origin
	if len(o.entries) == 0 {
		redundant = storage.Origin{}
	}
	stamped := stamps.Get().(*[]byte)
	defer stamps.Put(stamped)
	for _, e := range o.entries {
		if e.Kind == storage.Message {
			if *stamped, err = wire.AppendReplicated((*stamped)[:0], e.Data, e.Origin.Region); err != nil {
				break
			}
			e.Data, e.Due = *stamped, wire.DeliverAt(*stamped)
		}
		messages, bytes := int64(e.Count), int64(len(e.Data))
		appender.Append(e, func(_ storage.Position, err error) {
			if err == nil {
				counts.messages.Add(messages)
				counts.bytes.Add(bytes)
			}
			if !errors.Is(err, storage.ErrDuplicate) {
				redundant = storage.Origin{}
			}
		})
	}
	o.entries, o.schemas = nil, nil
	// Number 0 is always a duplicate, so this stores nothing. It is answered after
	// all that the log took before it, or with the appender's first failure.
	appender.Append(storage.Entry{Origin: storage.Origin{Region: o.from.Region}}, func(_ storage.Position, outcome error) {
		s.receiving.Add(-size)
		if err == nil && !errors.Is(outcome, storage.ErrDuplicate) && !errors.Is(outcome, storage.ErrOutOfOrder) {
			err = outcome
		}
		t.report(o, redundant, err)
	})
}

func (t *Topic) admits(o *offer) error {
	if t.unlisted.Load() && o.only == nil {
		return ErrUnlisted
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
