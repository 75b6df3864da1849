package replicator

import (
	"encoding/binary"
	"fmt"

	"github.com/geminga-mq/geminga/geo"
	"github.com/geminga-mq/geminga/internal/stored"
	"github.com/geminga-mq/geminga/internal/version"
	"github.com/geminga-mq/geminga/replicator/internal/progress"
)

// Acks travel apart from entries, so that neither waits for the other's window. There are two frames, which differ in
// their body: an update has a subscription's state, and a response says what became of the update.
//
//	u8 version | topic | subscription | generation | region | node | update id | u8 has local list | body
const (
	ackUpdateService   = "acks"
	ackResponseService = "acks-receipt"
)

// ackFrame is an update or a response about one replicated subscription.
type ackFrame struct {
	service                         string
	topic, subscription, generation string
	// from is where the response goes, even if another node forwards the update.
	from     geo.Address
	updateID uint64
	// hasLocalList says that the sender's region has a local replication list for the topic.
	hasLocalList bool
	body         []byte
}

func (frame *ackFrame) size() int64 { return int64(len(frame.body)) }

func (frame *ackFrame) appendHeader(dst []byte) []byte {
	dst = append(dst, version.V1)
	for _, text := range [...]string{frame.topic, frame.subscription, frame.generation, frame.from.Region, frame.from.Node} {
		dst = stored.AppendBytes(dst, text)
	}
	return stored.AppendBool(binary.AppendUvarint(dst, frame.updateID), frame.hasLocalList)
}

func decodeAckFrame(payload []byte) (*ackFrame, error) {
	f := stored.Read(payload)
	if err := frameFormat.Check(int(f.Byte())); err != nil {
		return nil, err
	}
	frame := &ackFrame{
		topic: f.Text(), subscription: f.Text(), generation: f.Text(),
		from: geo.Address{Region: f.Text(), Node: f.Text()}, updateID: f.Uint(), hasLocalList: f.Bool(), body: f.Rest(),
	}
	return frame, wrapDamaged(f.Err())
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
