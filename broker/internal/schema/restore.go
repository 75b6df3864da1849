package schema

import (
	"bytes"
	"context"
	"time"

	"github.com/geminga-mq/geminga/geo"
	"github.com/geminga-mq/geminga/internal/names"
)

const (
	lostSubject = "lost-schema"
	lostTimeout = 5 * time.Second
)

// lostSchema asks a peer for a schema of which no sound copy is left here.
type lostSchema struct {
	Topic  string `json:"topic"`
	Digest []byte `json:"digest"`
}

// AnswerLosses gives other regions the schemas that they have lost, until stop. Only one that had a schema knows its digest.
func (r *Registry) AnswerLosses() (stop func()) {
	return geo.HandleRPC(r.Links, lostSubject, func(ctx context.Context, q lostSchema) (*Schema, error) {
		topic, err := names.ParseTopic(q.Topic)
		if err != nil {
			return nil, err
		}
		seen, err := r.read(ctx, topic)
		v, found := seen.all.live().find(q.Digest)
		if !found {
			return nil, err
		}
		s, err := r.load(ctx, v)
		if err != nil {
			if losses, _ := r.Storage.LossesIn(ctx, []int64{v.Ledger}); len(losses) > 0 && len(losses[0].UnreachableNodes) == 0 {
				return nil, nil
			}
		}
		return &s, err
	})
}

// Restore fetches the schema of a ledger that has no sound copy. If no peer gives it, it returns those that did not answer.
func (r *Registry) Restore(ctx context.Context, topic names.Topic, ledger int64, peers []string) (unreachable []string, err error) {
	seen, err := r.read(ctx, topic)
	v, found := seen.all.first(func(v version) bool { return v.Ledger == ledger })
	if !found {
		return nil, err
	}
	for _, peer := range peers {
		asking, cancel := context.WithTimeout(ctx, lostTimeout)
		s, err := geo.Call[*Schema](asking, r.Links, geo.Address{Region: peer}, lostSubject, lostSchema{seen.topic.String(), v.Digest})
		cancel()
		if err != nil {
			unreachable = append(unreachable, peer+" ("+err.Error()+")")
		} else if s != nil {
			if p, err := r.parse(ctx, *s); err == nil && bytes.Equal(p.digest[:], v.Digest) {
				return nil, r.Storage.ReplaceBlob(ctx, ledger, schemaFormat.Marshal(*s))
			}
		}
	}
	return unreachable, nil
}

// GiveUp deletes the version whose schema was in a ledger. If the same schema is added again, old messages name it
// once more. Where a peer may still have it, the version is only forgotten, since a delete would reach that peer too.
func (r *Registry) GiveUp(ctx context.Context, topic names.Topic, ledger int64, peerMayHold bool) error {
	lost := func(v version) bool { return v.Ledger == ledger }
	sound := func(v version) bool { return !lost(v) }
	return r.update(ctx, topic, func(e *edit) error {
		v, current := e.current.first(lost)
		e.deletedTopic, e.current, e.changed = e.deletedTopic.where(sound), e.current.where(sound), true
		if current && !peerMayHold {
			e.current = e.current.with(history{v}.deleted()[0])
		}
		return nil
	})
}
