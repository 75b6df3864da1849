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

type terminationRequest struct {
	Topic string `json:"topic"`
	topic.Termination
	Forwarded bool `json:"forwarded,omitempty"`
}

// terminationAnnouncer tells a topic's peers when this region has terminated it, so that it stays terminated for the
// region's clients after any kind of move. It tells them at once, because a region that is lost no longer can.
type terminationAnnouncer struct {
	*Options
	announced sync.Map // of announcement
}

type announcement struct {
	topic *topic.Topic
	peer  string
}

// announceAll leaves what fails to the next round.
func (ts *terminationAnnouncer) announceAll(ctx context.Context) {
	due := map[announcement]bool{}
	for _, t := range ts.Topics.Loaded() {
		_, peers := t.Termination()
		for _, peer := range peers {
			due[announcement{t, peer}] = true
		}
	}
	for a := range ts.announced.Range {
		if !due[a.(announcement)] {
			ts.announced.Delete(a)
		}
	}
	tasks.Each(slices.Collect(maps.Keys(due)), maxConcurrency, func(a announcement) { _ = ts.announce(ctx, a) })
}

// announce does nothing unless the topic is terminated here, and the peer can be told and has not been.
func (ts *terminationAnnouncer) announce(ctx context.Context, a announcement) error {
	notice, peers := a.topic.Termination()
	name := a.topic.Name().String()
	if _, told := ts.announced.Load(a); told || !slices.Contains(peers, a.peer) || ts.Links.Version(a.peer) < version.V2 {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, terminationTimeout)
	defer cancel()
	if _, err := geo.Call[struct{}](ctx, ts.Links, geo.Address{Region: a.peer}, terminationSubject, terminationRequest{Topic: name, Termination: notice}); err != nil {
		return fmt.Errorf("telling %s that %s is terminated: %w", a.peer, name, err)
	}
	ts.announced.Store(a, true)
	return nil
}

// receive notes a termination that a peer has announced, on the broker that owns the topic.
func (ts *terminationAnnouncer) receive(ctx context.Context, q terminationRequest) (none struct{}, err error) {
	name, err := names.ParseTopic(q.Topic)
	if err != nil {
		return none, err
	}
	owner, local, err := ts.Topics.Locate(ctx, name)
	if err != nil {
		return none, err
	}
	if !local && !q.Forwarded {
		q.Forwarded = true
		return geo.Call[struct{}](ctx, ts.Links, geo.Address{Region: ts.Node.Region(), Node: owner.Name}, terminationSubject, q)
	}
	t, err := ts.Topics.Open(ctx, name, false)
	if err != nil {
		return none, err
	}
	return none, t.NoteTermination(ctx, q.Termination)
}
