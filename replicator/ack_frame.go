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
	ackUpdateService   = "acks"
	ackResponseService = "acks-receipt"
)

// ackFrame is a frame about one subscription.
type ackFrame struct {
	service                         string
	topic, subscription, generation string
	// from is where the receipt goes, even if another node passes the update on.
	from     geo.Address
	updateID uint64
	// hasLocalList says that the sender has a replication list for itself alone.
	hasLocalList bool
	body         []byte
}

func (l *ackFrame) size() int64 { return int64(len(l.body)) }

func (l *ackFrame) appendHeader(dst []byte) []byte {
	dst = append(dst, version.V1)
	for _, text := range [...]string{l.topic, l.subscription, l.generation, l.from.Region, l.from.Node} {
		dst = stored.AppendBytes(dst, text)
	}
	return appendFlag(binary.AppendUvarint(dst, l.updateID), l.hasLocalList)
}

func decodeAckFrame(payload []byte) (*ackFrame, error) {
	f := stored.Read(payload)
	if err := frameFormat.Check(int(f.Byte())); err != nil {
		return nil, err
	}
	l := &ackFrame{
		topic: f.Text(), subscription: f.Text(), generation: f.Text(),
		from: geo.Address{Region: f.Text(), Node: f.Text()}, updateID: f.Uint(), hasLocalList: f.Byte() == 1, body: f.Rest(),
	}
	return l, wrapDamaged(f.Err())
}

// parseAckFrame reads a frame's header, or complains and returns nil.
func (s *Service) parseAckFrame(service string, from geo.Address, payload []byte) *ackFrame {
	l, err := decodeAckFrame(payload)
	if self := s.links.Self().Region; err == nil && (l.from.Region == self || (from.Region != self && from.Region != l.from.Region)) {
		err = fmt.Errorf("it claims to come from %s", l.from.Region)
	}
	if err != nil {
		s.logBadFrame(from, err)
		return nil
	}
	l.service = service
	return l
}

func (s *Service) receiveAckUpdate(from geo.Address, payload []byte) {
	l := s.parseAckFrame(ackUpdateService, from, payload)
	if l == nil {
		return
	}
	s.route(&inboundFrame{
		topicKey: topicKey{topic: l.topic, region: l.from.Region, subscription: l.subscription}, generation: l.generation,
		forwarded: from.Region != l.from.Region, hasLocalList: l.hasLocalList,
		handle:  func(t *Topic) { t.subscriptions.enqueue(l) },
		refuse:  func(why error) { s.refuseAckUpdate(l, why) },
		forward: func(to geo.Address) { s.links.Send(to, ackUpdateService, payload) },
	})
}

func (s *Service) receiveAckResponse(from geo.Address, payload []byte) {
	if l := s.parseAckFrame(ackResponseService, from, payload); l != nil {
		if t := s.attached(l.topic); t != nil {
			t.subscriptions.enqueue(l)
		}
	}
}

func (s *Service) respondToAckUpdate(update *ackFrame, r progress.Response) {
	l := ackFrame{topic: update.topic, subscription: update.subscription, from: s.links.Self()}
	s.links.Send(update.from, ackResponseService, r.Append(l.appendHeader(nil)))
}

func (s *Service) refuseAckUpdate(update *ackFrame, why error) {
	s.respondToAckUpdate(update, progress.Response{
		UpdateID: update.updateID, Outcome: progress.Refused, Refusal: fmt.Sprintf("%s refuses: %v", s.links.Self().Region, why),
	})
}
