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

// topicKey tells the frames that wait apart. A later one replaces an earlier.
type topicKey struct{ topic, region, subscription string }

// inboundFrame is a frame from another region on its way to its topic.
type inboundFrame struct {
	topicKey
	generation string
	// forwarded says that it has come through another node of this region.
	forwarded bool
	// hasLocalList says that its sender has a replication list for itself alone.
	hasLocalList bool

	// dropEntries, unless nil, runs before it has to wait. Then at most one of the others does.
	dropEntries func()
	handle      func(*Topic)
	refuse      func(why error)
	forward     func(to geo.Address)
}

// route gets a frame to the topic's owner, which loads the topic. It does not block.
func (s *Service) route(p *inboundFrame) {
	if retired := s.retired.Load(); retired != nil && (*retired)(p.region) {
		p.refuse(fmt.Errorf("region %s has been retired", p.region))
		return
	}
	if t := s.attached(p.topic); t != nil {
		p.handle(t)
		return
	}
	if p.dropEntries != nil {
		p.dropEntries()
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	_, started := s.pendingLookups[p.topicKey]
	if !started && len(s.pendingLookups) == maxPendingLookups {
		return // the sender will ask again
	}
	s.pendingLookups[p.topicKey] = p
	if !started {
		s.tasks.Go(func(ctx context.Context) { s.lookUpTopic(ctx, p.topicKey, p.generation, p.hasLocalList) })
	}
}

func (s *Service) lookUpTopic(ctx context.Context, key topicKey, generation string, ownList bool) {
	ctx, cancel := context.WithTimeout(ctx, lookupTimeout)
	defer cancel()
	t, owner, err := s.topics.Replica(ctx, key.topic, generation, ownList)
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
