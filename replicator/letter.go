package replicator

import (
	"encoding/binary"
	"fmt"

	"github.com/geminga-mq/geminga/geo"
	"github.com/geminga-mq/geminga/internal/stored"
	"github.com/geminga-mq/geminga/internal/version"
	"github.com/geminga-mq/geminga/replicator/internal/progress"
)

// Acks travel beside the entries, so that neither waits for the other's window. There are two frames, which
// differ in their body: an update has a subscription's state, and a receipt what became of it.
//
//	u8 version | topic | subscription | generation | region | node | flight | u8 own list | body
const (
	updateService  = "acks"
	receiptService = "acks-receipt"
)

// letter is a frame about one subscription.
type letter struct {
	service                         string
	topic, subscription, generation string
	// from is where the receipt goes, even if another node passes the update on.
	from   geo.Address
	flight uint64
	// ownList says that the sender has a replication list for itself alone.
	ownList bool
	body    []byte
}

func (l *letter) size() int64 { return int64(len(l.body)) }

func (l *letter) appendHeader(dst []byte) []byte {
	dst = append(dst, version.V1)
	for _, text := range [...]string{l.topic, l.subscription, l.generation, l.from.Region, l.from.Node} {
		dst = stored.AppendBytes(dst, text)
	}
	return appendFlag(binary.AppendUvarint(dst, l.flight), l.ownList)
}

func decodeLetter(payload []byte) (*letter, error) {
	f := stored.Read(payload)
	if err := frameFormat.Check(int(f.Byte())); err != nil {
		return nil, err
	}
	l := &letter{
		topic: f.Text(), subscription: f.Text(), generation: f.Text(),
		from: geo.Address{Region: f.Text(), Node: f.Text()}, flight: f.Uint(), ownList: f.Byte() == 1, body: f.Rest(),
	}
	return l, damaged(f.Err())
}

// open reads a frame's header, or complains and returns nil.
func (s *Service) open(service string, from geo.Address, payload []byte) *letter {
	l, err := decodeLetter(payload)
	if self := s.links.Self().Region; err == nil && (l.from.Region == self || (from.Region != self && from.Region != l.from.Region)) {
		err = fmt.Errorf("it claims to come from %s", l.from.Region)
	}
	if err != nil {
		s.complain(from, err)
		return nil
	}
	l.service = service
	return l
}

func (s *Service) receiveUpdate(from geo.Address, payload []byte) {
	l := s.open(updateService, from, payload)
	if l == nil {
		return
	}
	s.deliver(&parcel{
		finding: finding{topic: l.topic, region: l.from.Region, subscription: l.subscription}, generation: l.generation,
		passedOn: from.Region != l.from.Region, ownList: l.ownList,
		take:   func(t *Topic) { t.subscriptions.post(l) },
		refuse: func(why error) { s.decline(l, why) },
		passOn: func(to geo.Address) { s.links.Send(to, updateService, payload) },
	})
}

func (s *Service) receiveReceipt(from geo.Address, payload []byte) {
	if l := s.open(receiptService, from, payload); l != nil {
		if t := s.attached(l.topic); t != nil {
			t.subscriptions.post(l)
		}
	}
}

func (s *Service) answer(update *letter, r progress.Receipt) {
	l := letter{topic: update.topic, subscription: update.subscription, from: s.links.Self()}
	s.links.Send(update.from, receiptService, r.Append(l.appendHeader(nil)))
}

func (s *Service) decline(update *letter, why error) {
	s.answer(update, progress.Receipt{
		Flight: update.flight, Outcome: progress.Refused, Refusal: fmt.Sprintf("%s refuses: %v", s.links.Self().Region, why),
	})
}
