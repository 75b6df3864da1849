package quota

import (
	"cmp"
	"encoding/json"
	"sync"
	"sync/atomic"

	"github.com/geminga-mq/geminga/broker/internal/throttle"
	"github.com/geminga-mq/geminga/cluster"
)

// An exchange lets the brokers of a region tell each other, once a round, their parts of some named totals.
type exchange[T any] struct {
	node   *cluster.Node
	method string
	own    atomic.Pointer[[]byte] // this broker's latest parts, encoded

	mu     sync.Mutex
	others map[string]*report[T] // by node
}

// A report is what another broker last answered.
type report[T any] struct {
	parts map[string]T
	// current says that it answered the last call to have ended. One that is silent is taken to hold what it last did, and to
	// want all it can get.
	current bool
	asking  bool
}

// newExchange starts answering the other brokers.
func newExchange[T any](node *cluster.Node, method string) *exchange[T] {
	e := &exchange[T]{node: node, method: method}
	e.own.Store(new([]byte("{}")))
	node.Handle(method, func(_ []byte, reply func(error, ...[]byte)) { reply(nil, *e.own.Load()) })
	return e
}

// round publishes this broker's parts. Unless it has none, it returns the others' last reports, and asks them again.
func (e *exchange[T]) round(own map[string]T) (reports []report[T]) {
	encoded, _ := json.Marshal(own) // numbers always encode
	e.own.Store(&encoded)
	var brokers []cluster.Member
	if len(own) > 0 {
		brokers = e.node.OtherBrokers()
	}

	e.mu.Lock()
	before, ask := e.others, map[string]*report[T]{}
	e.others = map[string]*report[T]{}
	for _, m := range brokers {
		r := cmp.Or(before[m.Name], new(report[T]))
		e.others[m.Name], reports = r, append(reports, *r)
		if !r.asking {
			r.asking, ask[m.Name] = true, r
		}
	}
	e.mu.Unlock()

	for name, r := range ask {
		e.node.Send(name, e.method, nil, func(reply []byte, err error) {
			var parts map[string]T
			err = cmp.Or(err, json.Unmarshal(reply, &parts))
			e.mu.Lock()
			defer e.mu.Unlock()
			r.asking, r.current = false, err == nil
			if r.current {
				r.parts = parts
			}
		})
	}
	return reports
}

// share returns this broker's part of a limit, by what it and the others that use the limit would let through.
func share[T any](limit int64, name string, own T, others []report[T], demand func(T) int64) int64 {
	if limit <= 0 {
		return 0
	}
	var demands []int64
	for _, r := range others {
		if theirs, uses := r.parts[name]; !r.current {
			demands = append(demands, throttle.Unbounded)
		} else if uses {
			demands = append(demands, demand(theirs))
		}
	}
	return throttle.Share(limit, demand(own), demands)
}
