package ledger

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/geminga-mq/geminga/internal/stored"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/storage/internal/bookie"
)

// A bookie whose disk is low asks every broker which of its ledgers may be evicted, picks the time
// up to which that frees enough, and has each broker evict its own. Only a log's owner deletes.

const (
	evictableMethod = "ledgers.evictable"
	evictMethod     = "ledgers.evict"

	evictInterval = 100 * time.Millisecond
	// evictPause follows a round that found nothing, since each has the brokers look at all their logs.
	evictPause   = time.Second
	evictTimeout = 5 * time.Second
)

var evictionFormat = stored.Format{Name: "eviction call", Version: 1}

// Evictable is a ledger that may be deleted for its space.
type Evictable struct {
	// Written is when its last entry was, in Unix milliseconds.
	Written int64 `json:"written"`
	Bytes   int64 `json:"bytes"`
}

// eviction is the request and the reply of both calls.
type eviction struct {
	Bookie bookie.ID `json:"bookie,omitempty"`
	// Wanted asks for the oldest ledgers that add up to so many bytes.
	Wanted    int64       `json:"wanted,omitempty"`
	Evictable []Evictable `json:"evictable,omitempty"`
	// Through asks to evict those that were written by that time. With zero it only says that space is coming back.
	Through int64   `json:"through,omitempty"`
	Evicted []int64 `json:"evicted,omitempty"`
}

// Evictor is a broker's side of that. Both calls are about the ledgers for which held is true.
type Evictor interface {
	Evictable(held func(ledger int64) bool) []Evictable
	Evict(ctx context.Context, held func(ledger int64) bool, through int64) (ledgers []int64)
}

// ServeEvictions serves the calls of bookies that are low, as tasks of a group.
func (c *Client) ServeEvictions(group *tasks.Group, evictor Evictor) {
	heldBy := func(member bookie.ID) func(int64) bool {
		return func(id int64) bool {
			l, _ := c.known.get(id)
			return slices.Contains(l.Members, member)
		}
	}
	serve(c, evictableMethod, evictionFormat, group.Go, func(_ context.Context, request eviction) (eviction, error) {
		return eviction{Evictable: oldest(evictor.Evictable(heldBy(request.Bookie)), request.Wanted)}, nil
	})
	serve(c, evictMethod, evictionFormat, group.Go, func(ctx context.Context, request eviction) (eviction, error) {
		ctx, cancel := context.WithTimeout(ctx, evictTimeout)
		defer cancel()
		return eviction{Evicted: evictor.Evict(ctx, heldBy(request.Bookie), request.Through)}, nil
	})
}

// oldest returns the fewest of the oldest ledgers that add up to so many bytes, or else all, oldest first.
func oldest(ledgers []Evictable, bytes int64) []Evictable {
	slices.SortFunc(ledgers, func(a, b Evictable) int { return cmp.Compare(a.Written, b.Written) })
	count := 0
	for ; count < len(ledgers) && bytes > 0; count++ {
		bytes -= ledgers[count].Bytes
	}
	return ledgers[:count]
}

func (l *Local) DiskSize() int64 { return l.disk.Size() }

// StartEvicting has ledgers evicted whenever the disk is low, until Close.
func (l *Local) StartEvicting(c *Client) {
	l.tasks.Every(evictInterval, func(ctx context.Context) {
		if wanted, returning := l.disk.Shortage(); wanted+returning > 0 && !l.evictOnce(ctx, c) {
			tasks.Sleep(ctx, evictPause)
		}
	})
}

// evictOnce is one round. It reports false if more is wanted and there is nothing to evict.
func (l *Local) evictOnce(ctx context.Context, c *Client) bool {
	var ledgers []Evictable
	wanted, returning := l.disk.Shortage()
	if wanted > 0 {
		ledgers = c.askBrokers(ctx, evictableMethod, eviction{Bookie: l.ID, Wanted: wanted}).Evictable
		// What was trimmed meanwhile, or evicted for another of its members, must not be made up for twice.
		if len(ledgers) > 0 && l.collectGarbage(ctx, c) != nil {
			return false
		}
		wanted, returning = l.disk.Shortage()
	}
	request := eviction{Bookie: l.ID}
	ledgers = oldest(ledgers, wanted)
	if len(ledgers) > 0 {
		request.Through = ledgers[len(ledgers)-1].Written
	} else if returning == 0 {
		return false
	}
	_ = l.dropDeleted(ctx, c.askBrokers(ctx, evictMethod, request).Evicted) // the next round collects what is left
	return wanted == 0 || len(ledgers) > 0
}

// askBrokers joins the replies. A broker that gives none is asked again in the next round.
func (c *Client) askBrokers(ctx context.Context, method string, request eviction) (all eviction) {
	ctx, cancel := context.WithTimeout(ctx, evictTimeout)
	defer cancel()
	brokers := c.node.LiveBrokerNames()
	replies, _ := tasks.Gather(brokers, len(brokers), func(broker string) (reply eviction, err error) {
		err = c.call(ctx, broker, method, evictionFormat, request, &reply)
		return reply, err
	})
	for _, reply := range replies {
		all.Evictable, all.Evicted = append(all.Evictable, reply.Evictable...), append(all.Evicted, reply.Evicted...)
	}
	return all
}
