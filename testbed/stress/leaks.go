package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"
)

const (
	roundsAtOnce = 32
	// The first rounds take up the namespace's bundles and open the files that then stay.
	warmUpRounds = 64
	settleWithin = time.Minute
	// The audit keeps the last 1,000 deletes. Those that run at once each make room only for themselves.
	maxAudited = 1000 + roundsAtOnce
)

// A holding is something of which the node must not have more after the rounds than before.
type holding struct {
	name, metric string // the ledgers have no metric
	unit         int64
	// slack is how much more it may have all the same, after so many rounds.
	slack func(rounds int) int64
}

func fixed(slack int64) func(int) int64 { return func(int) int64 { return slack } }

var holdings = []holding{
	{"ledgers", "", 1, fixed(0)},
	{"metadata keys", "geminga_metadata_keys", 1, fixed(0)},
	// Whether a volume is open at the moment makes this much difference.
	{"goroutines", "go_goroutines", 1, fixed(15)},
	{"files", "process_open_fds", 1, fixed(10)},
	// The metadata store keeps the history of its last minutes.
	{"MiB of heap", "go_memstats_heap_alloc_bytes", mib, func(rounds int) int64 { return 8*mib + int64(rounds)*4096 }},
}

func manyRounds(ctx context.Context, n *node, s size) (string, error) {
	play := func(first, count int) error {
		return each(ctx, count, roundsAtOnce, func(ctx context.Context, i int) error { return n.round(ctx, first+i) })
	}
	if err := play(0, warmUpRounds); err != nil {
		return "", err
	}
	before, err := n.count(ctx)
	if err != nil {
		return "", err
	}
	if err := play(warmUpRounds, s.rounds); err != nil {
		return "", err
	}

	var changes []string
	var leaks []error
	deadline := time.Now().Add(settleWithin)
	err = until(ctx, func() (bool, error) {
		after, err := n.count(ctx)
		if err != nil {
			return false, err
		}
		changes, leaks = nil, nil
		for i, h := range holdings {
			change := fmt.Sprintf("%d to %d %s", before[i]/h.unit, after[i]/h.unit, h.name)
			changes = append(changes, change)
			if after[i] > before[i]+h.slack(s.rounds) {
				leaks = append(leaks, errors.New("it went from "+change))
			}
		}
		return leaks == nil || time.Now().After(deadline), nil
	})
	return fmt.Sprintf("%d rounds: %s", s.rounds, strings.Join(changes, ", ")), errors.Join(append(leaks, err)...)
}

// round uses a new topic once, in each mode of subscription in turn, and deletes it. Every third
// time it does so under its clients' feet.
func (n *node) round(ctx context.Context, i int) error {
	t := topic(fmt.Sprint("public/default/round-", i))
	client, err := n.client()
	if err != nil {
		return err
	}
	defer client.Close()
	mode := pulsar.SubscriptionType(i % 4)
	consumer, err := client.Subscribe(pulsar.ConsumerOptions{Topic: t.name(), SubscriptionName: "s", Type: mode, AckWithResponse: true})
	if err != nil {
		return err
	}
	defer consumer.Close()
	producer, err := client.CreateProducer(pulsar.ProducerOptions{Topic: t.name(), DisableBatching: true})
	if err != nil {
		return err
	}
	defer producer.Close()
	if _, err := producer.Send(ctx, &pulsar.ProducerMessage{Payload: zeros[:100]}); err != nil {
		return err
	}
	message, err := consumer.Receive(ctx)
	if err != nil {
		return err
	}
	if err := consumer.Ack(message); err != nil {
		return err
	}
	producer.Close()
	consumer.Close()
	// A stock client would come back, and make the topic again.
	if i%3 == 0 {
		r, err := n.openSocket(ctx)
		if err != nil {
			return err
		}
		defer r.Close()
		if err := r.subscribe(t, "s", mode, 1); err != nil {
			return err
		}
	}
	_, err = n.call(ctx, http.MethodDelete, fmt.Sprint(t.path(), "?force=", i%3 == 0), "")
	return err
}

// count returns how much the node has of each holding, after a collection of its garbage.
func (n *node) count(ctx context.Context) ([]int64, error) {
	ledgers, err := n.countRows(ctx, "/geminga/v1/ledgers")
	if err != nil {
		return nil, err
	}
	audited, err := n.countRows(ctx, "/geminga/v1/changes")
	if err != nil {
		return nil, err
	} else if audited > maxAudited {
		return nil, fmt.Errorf("the audit has %d records", audited)
	}
	for range 2 { // pools are emptied by the second
		if _, err := n.call(ctx, http.MethodGet, "/debug/pprof/heap?gc=1", ""); err != nil {
			return nil, err
		}
	}
	var names []string
	for _, h := range holdings[1:] {
		names = append(names, h.metric)
	}
	values, err := n.metrics(ctx, names...)
	if err != nil {
		return nil, err
	}
	values[0] -= audited // the keys of the audit's records, which stay by design
	return append([]int64{ledgers}, values...), nil
}

func (n *node) countRows(ctx context.Context, path string) (int64, error) {
	answer, err := n.call(ctx, http.MethodGet, path, "")
	if err != nil {
		return 0, err
	}
	var rows []json.RawMessage
	err = json.Unmarshal(answer, &rows)
	return int64(len(rows)), err
}
