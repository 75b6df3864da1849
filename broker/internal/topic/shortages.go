package topic

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"time"

	"github.com/geminga-mq/geminga/storage"
)

const (
	shortagesMethod = "shortages"
	// evictionsShownFor is how long an eviction counts as a problem. A topic's stats keep it for good.
	evictionsShownFor = time.Hour
)

// Shortages says, for every broker that answers, what it has dropped or holds up for lack of disk or memory.
func (r *Registry) Shortages(ctx context.Context) []string {
	others := r.enforcer.tenants.others()
	replies := make(chan []byte, len(others))
	for _, m := range others {
		r.node.Send(m.Name, shortagesMethod, nil, func(reply []byte, _ error) { replies <- reply })
	}
	all := r.ownShortages(time.Now())
	for range others {
		select {
		case reply := <-replies:
			// A broker that is silent shows as such in other ways, and an older one has nothing to tell.
			var theirs []string
			if json.Unmarshal(reply, &theirs) == nil {
				all = append(all, theirs...)
			}
		case <-ctx.Done():
		}
	}
	slices.Sort(all)
	return all
}

func (r *Registry) answerShortages() {
	r.node.Handle(shortagesMethod, func(_ []byte, reply func(error, ...[]byte)) {
		if !r.tasks.Go(func(context.Context) {
			encoded, err := json.Marshal(r.ownShortages(time.Now()))
			reply(err, encoded)
		}) {
			reply(context.Canceled)
		}
	})
}

func (r *Registry) ownShortages(now time.Time) []string {
	return append(r.diskShortages(now), r.memoryShortages()...)
}

func (r *Registry) diskShortages(now time.Time) []string {
	var latest *Topic
	var evictions storage.Evictions
	count := 0
	for _, t := range r.Loaded() {
		if e := t.log.Evictions(); now.Sub(time.UnixMilli(e.Last)) < evictionsShownFor {
			count++
			if e.Last > evictions.Last {
				latest, evictions = t, e
			}
		}
	}
	if count == 0 {
		return nil
	}
	problem := fmt.Sprintf("a disk was nearly full %s ago, and topic %s, which had no subscription, has had its oldest %d entries evicted",
		now.Sub(time.UnixMilli(evictions.Last)).Round(time.Second), latest.name, evictions.Entries)
	if count > 1 {
		problem += fmt.Sprintf("; so have %d more topics of node %s", count-1, r.node.Self().Name)
	}
	return []string{problem}
}
