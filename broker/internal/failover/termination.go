package failover

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/topic"
	"github.com/geminga-mq/geminga/geo"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/internal/version"
)

const (
	terminationSubject = "termination"
	terminationTimeout = 5 * time.Second
)

type termination struct {
	Topic string `json:"topic"`
	topic.Termination
	Forwarded bool `json:"forwarded,omitempty"`
}

// terminations tells the peers of each topic that this region has terminated, so that it stays terminated for
// the region's clients after any kind of move. It does so at once, since a region that is lost no longer can.
type terminations struct {
	service *Service
	told    sync.Map // of announcement
}

type announcement struct {
	topic *topic.Topic
	peer  string
}

// announceAll leaves what fails to the next round.
func (ts *terminations) announceAll(ctx context.Context) {
	due := map[announcement]bool{}
	for _, t := range ts.service.Topics.Loaded() {
		_, peers := t.Termination()
		for _, peer := range peers {
			due[announcement{t, peer}] = true
		}
	}
	ts.forget(func(a announcement) bool { return !due[a] })
	tasks.Each(slices.Collect(maps.Keys(due)), atOnce, func(a announcement) { _ = ts.announce(ctx, a) })
}

// linkUp has a peer told again, since it may have been rebuilt.
func (ts *terminations) linkUp(peer string) {
	ts.forget(func(a announcement) bool { return a.peer == peer })
}

func (ts *terminations) forget(which func(announcement) bool) {
	for a := range ts.told.Range {
		if which(a.(announcement)) {
			ts.told.Delete(a)
		}
	}
}

// announce does nothing unless the topic is terminated here, and the peer can be told and has not been.
func (ts *terminations) announce(ctx context.Context, a announcement) error {
	notice, peers := a.topic.Termination()
	links, name := ts.service.Links, a.topic.Name().String()
	if _, told := ts.told.Load(a); told || !slices.Contains(peers, a.peer) || links.Version(a.peer) < version.V2 {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, terminationTimeout)
	defer cancel()
	if _, err := geo.Ask[struct{}](ctx, links, geo.Address{Region: a.peer}, terminationSubject, termination{Topic: name, Termination: notice}); err != nil {
		return fmt.Errorf("telling %s that %s is terminated: %w", a.peer, name, err)
	}
	ts.told.Store(a, true)
	return nil
}

func (s *Service) answerTermination(ctx context.Context, q termination) (none struct{}, err error) {
	name, err := names.ParseTopic(q.Topic)
	if err != nil {
		return none, err
	}
	owner, local, err := s.Topics.Locate(ctx, name)
	if err != nil {
		return none, err
	}
	if !local && !q.Forwarded {
		q.Forwarded = true
		return geo.Ask[struct{}](ctx, s.Links, geo.Address{Region: s.Node.Region(), Node: owner.Name}, terminationSubject, q)
	}
	t, err := s.Topics.Open(ctx, name, false)
	if err != nil {
		return none, err
	}
	return none, t.NoteTermination(ctx, q.Termination)
}
