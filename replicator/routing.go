package replicator

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/geminga-mq/geminga/geo"
)

const (
	// maxPendingLookups bounds the frames that wait for their topic to be looked up or loaded.
	maxPendingLookups = 256
	lookupTimeout     = 15 * time.Second
)

// topicKey identifies a frame that waits for its topic. A later frame with the same key replaces it.
type topicKey struct{ topic, region, subscription string }

// inboundFrame is a frame from another region on its way to its topic.
type inboundFrame struct {
	topicKey
	generation string
	// forwarded says that it has come through another node of this region.
	forwarded bool
	// hasLocalList says that its sender's region has a local replication list for the topic.
	hasLocalList bool

	// dropEntries, unless nil, is called if the frame has to wait. In the end at most one of the three below is called.
	dropEntries func()
	handle      func(*Topic)
	refuse      func(why error)
	forward     func(to geo.Address)
}

// route gets a frame to the topic's owner, which loads the topic. It does not block.
func (s *Service) route(frame *inboundFrame) {
	if retired := s.retired.Load(); retired != nil && (*retired)(frame.region) {
		frame.refuse(fmt.Errorf("region %s has been retired", frame.region))
		return
	}
	if t := s.attached(frame.topic); t != nil {
		frame.handle(t)
		return
	}
	if frame.dropEntries != nil {
		frame.dropEntries()
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	_, started := s.pendingLookups[frame.topicKey]
	if !started && len(s.pendingLookups) == maxPendingLookups {
		return // the sender will ask again
	}
	s.pendingLookups[frame.topicKey] = frame
	if !started {
		s.tasks.Go(func(ctx context.Context) { s.lookUpTopic(ctx, frame.topicKey, frame.generation, frame.hasLocalList) })
	}
}

func (s *Service) lookUpTopic(ctx context.Context, key topicKey, generation string, hasLocalList bool) {
	ctx, cancel := context.WithTimeout(ctx, lookupTimeout)
	defer cancel()
	t, owner, err := s.topics.Replica(ctx, key.topic, generation, hasLocalList)
	s.mu.Lock()
	latest := s.pendingLookups[key]
	delete(s.pendingLookups, key)
	s.mu.Unlock()
	switch {
	case err != nil:
		latest.refuse(err)
	case t != nil:
		latest.handle(t)
	case latest.forwarded:
		latest.refuse(errors.New("the topic is moving to another node"))
	default:
		latest.forward(geo.Address{Region: s.links.Self().Region, Node: owner})
	}
}
