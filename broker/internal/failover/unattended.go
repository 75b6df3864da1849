package failover

import (
	"context"
	"sync"
	"time"

	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/tasks"
)

// unattendedAfter is longer than a caller pauses between two steps.
const unattendedAfter = 2 * time.Second

// unattended goes on with the moves whose callers have stopped asking, since their clients wait until they end.
type unattended struct {
	mu     sync.Mutex
	moves  map[names.Namespace]*tasks.Group
	closed bool
}

// start repeats a step of a namespace's move until it reports that the move has ended, or until stop.
func (u *unattended) start(namespace names.Namespace, step func(context.Context) (ended bool)) {
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.closed || u.moves[namespace] != nil {
		return
	}
	if u.moves == nil {
		u.moves = map[names.Namespace]*tasks.Group{}
	}
	group := tasks.NewGroup()
	u.moves[namespace] = group
	group.Go(func(ctx context.Context) {
		for tasks.Sleep(ctx, unattendedAfter) && !step(ctx) {
		}
		u.mu.Lock()
		defer u.mu.Unlock()
		if u.moves[namespace] == group {
			delete(u.moves, namespace)
		}
	})
}

// stop returns once no step of the namespace's move runs unattended.
func (u *unattended) stop(namespace names.Namespace) {
	u.mu.Lock()
	group := u.moves[namespace]
	delete(u.moves, namespace)
	u.mu.Unlock()
	if group != nil {
		group.Stop()
	}
}

func (u *unattended) close() {
	u.mu.Lock()
	moves := u.moves
	u.moves, u.closed = nil, true
	u.mu.Unlock()
	for _, group := range moves {
		group.Stop()
	}
}
