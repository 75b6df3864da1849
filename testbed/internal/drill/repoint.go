package drill

import (
	"context"
	"fmt"
	"net/http"
	"strings"

	"github.com/geminga-mq/geminga/testbed/internal/judge"
	"github.com/geminga-mq/geminga/testbed/internal/workload"
)

// repoint has the service URL of a region's clients lead to another, as a balancer or a change in DNS would. No region is told.
func (e *exercise) repoint(ctx context.Context, of, to string) error {
	left, began := e.hostOf(of), e.load.Now()
	e.endPostings()
	e.history.Moves = append(e.history.Moves, judge.Move{From: of, To: to})
	e.site.pointClients(of, to)
	e.repointed[of] = to
	if _, down := e.site.outages[left]; down {
		e.noteBreak(left, func(b *judge.Break) { b.Left = true })
	} else if left != e.hostOf(of) {
		if err := e.eventually(ctx, func() error { return e.unloadClients(ctx, of, left) }); err != nil {
			return err
		}
		e.history.Breaks = append(e.history.Breaks, judge.Break{Region: left, From: began, Until: e.load.Now()})
	}
	e.post()
	return nil
}

// unloadClients unloads each topic to which clients of a region are attached in the host, so that they
// look it up again. It succeeds once it finds none.
func (e *exercise) unloadClients(ctx context.Context, of, host string) (found error) {
	for _, topic := range []string{workload.Ordered, workload.Shared, workload.Trimmed, workload.Compacted} {
		var stats struct {
			Publishers    []struct{ ProducerName string }
			Subscriptions map[string]struct {
				Consumers []struct{ ConsumerName string }
			}
		}
		if err := unless(e.admin.call(ctx, host, http.MethodGet, e.topicPath(topic)+"/stats", nil, &stats), http.StatusNotFound); err != nil {
			return err
		}
		attached := false
		for _, p := range stats.Publishers {
			attached = attached || strings.HasPrefix(p.ProducerName, of+"/")
		}
		for _, subscription := range stats.Subscriptions {
			for _, c := range subscription.Consumers {
				attached = attached || strings.HasPrefix(c.ConsumerName, of+"/")
			}
		}
		if !attached {
			continue
		}
		if err := e.admin.call(ctx, host, http.MethodPut, e.topicPath(topic)+"/unload", nil, nil); err != nil {
			return err
		}
		found = fmt.Errorf("clients of %s are attached to %s in %s", of, topic, host)
	}
	return found
}
