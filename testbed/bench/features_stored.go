package main

import (
	"cmp"
	"context"
	"fmt"
	"math/rand/v2"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"

	"github.com/geminga-mq/geminga/testbed/internal/load"
)

// publishOrders sends batches of JSON records of about 200 bytes, each with one of so many keys, and notes the keys.
func (g *growing) publishOrders(ctx context.Context, topic string, count, keys int, used map[string]bool) error {
	sender, err := g.editingSender(topic, 10*time.Millisecond, func(i int, m *pulsar.ProducerMessage) {
		m.Key = fmt.Sprint("user-", rand.IntN(keys))
		m.Payload = fmt.Appendf(nil, `{"order":%d,"user":%q,"shop":%d,"total":%.2f,"note":"%0120x"}`, i, m.Key, i%50, 100*rand.Float64(), rand.Uint64())
		used[m.Key] = true
	})
	if err != nil {
		return err
	}
	defer sender.Close()
	return g.meter.Publish(ctx, sender, load.Plan{Size: load.StampSize, Count: int64(count)})
}

// withCompaction has five messages to a key, on average.
func (g *growing) withCompaction(ctx context.Context, count int) error {
	const topic = "compacted"
	keys, used := max(count/5, 1), map[string]bool{}
	if err := g.publishOrders(ctx, topic, count, keys, used); err != nil {
		return err
	}
	if err := g.cost(ctx, compactCPU, func() (int64, error) { return int64(count), g.compact(ctx, topic) }); err != nil {
		return err
	}
	if err := g.publishOrders(ctx, topic, max(count/100, 1), keys, used); err != nil {
		return err
	}
	if err := g.elapsed(ctx, compactAgain, func() error { return g.compact(ctx, topic) }); err != nil {
		return err
	}
	return g.elapsed(ctx, readCompacted, func() error {
		reader, err := g.first().client.CreateReader(pulsar.ReaderOptions{Topic: g.fullNames(topic)[0], StartMessageID: pulsar.EarliestMessageID(), ReadCompacted: true})
		if err != nil {
			return err
		}
		defer reader.Close()
		for len(used) > 0 {
			message, err := reader.Next(ctx)
			if err != nil {
				return err
			} else if !used[message.Key()] {
				return fmt.Errorf("key %s has a second message after compaction", message.Key())
			}
			delete(used, message.Key())
		}
		return nil
	})
}

func (g *growing) compact(ctx context.Context, topic string) error {
	url := g.route(g.first(), topic) + "/compaction"
	if err := call(ctx, http.MethodPut, url, nil); err != nil {
		return err
	}
	return until(ctx, func() error {
		var state struct{ Status, LastError string }
		err := call(ctx, http.MethodGet, url, &state)
		if err == nil && state.Status != "SUCCESS" {
			return fmt.Errorf("the compaction is in state %s %s", state.Status, state.LastError)
		}
		return err
	})
}

// withSQL times whole runs of the command, from its start.
func (g *growing) withSQL(ctx context.Context, count int) error {
	const topic, recent = "orders", 100
	if err := g.publishOrders(ctx, topic, count, 1000, map[string]bool{}); err != nil {
		return err
	}
	load.Sleep(ctx, pollInterval)
	since := time.Now().UTC().Format("2006-01-02 15:04:05.000")
	if err := g.publishOrders(ctx, topic, recent, 1000, map[string]bool{}); err != nil {
		return err
	}
	query := func(figure, text string, want int) error {
		return g.elapsed(ctx, figure, func() error {
			printed, err := output(ctx, g.program, "sql", "--url", g.first().adminURL, "--csv", text)
			if err == nil && !strings.HasSuffix(printed, "\n"+strconv.Itoa(want)) {
				return fmt.Errorf("%s gives %q, and not %d", text, printed, want)
			}
			return err
		})
	}
	return cmp.Or(
		query(sqlScan, "SELECT sum(n) FROM (SELECT count(*) AS n, sum(value->>'total') FROM orders GROUP BY value->>'shop')", count+recent),
		query(sqlFirst, "SELECT count(value) FROM (SELECT value FROM orders LIMIT 10)", 10),
		query(sqlRecent, "SELECT count(value) FROM orders WHERE time >= '"+since+"'", recent),
	)
}

// withLists gives each topic a subscription and a message, and takes the median of three answers to each request.
func (g *growing) withLists(ctx context.Context, count int) error {
	topics := numbered("topic-", count)
	if err := g.gemingaServer.create(ctx, topics); err != nil {
		return err
	}
	if err := g.publishToEach(ctx, topics, 1, messageSize); err != nil {
		return err
	}
	base := g.first().adminURL
	for _, request := range [][2]string{
		{statsTime, g.route(g.first(), topics[0]) + "/stats"},
		{namesTime, base + "/admin/v2/persistent/" + g.namespace},
		{searchTime, base + "/geminga/v1/topics?sort=backlog&limit=50"},
		{namespacesTime, base + "/geminga/v1/namespaces"},
		{statusTime, base + "/geminga/v1/status"},
		{ledgersTime, base + "/geminga/v1/ledgers"},
		{topicLedgerTime, base + "/geminga/v1/ledgers?topic=" + g.fullNames(topics[0])[0]},
		{metricsTime, base + "/metrics"},
	} {
		figure, url := request[0], request[1]
		var times []float64
		_, err := g.phase(ctx, figure, func() (_ int64, err error) {
			for len(times) < 3 && err == nil {
				began := time.Now()
				err = call(ctx, http.MethodGet, url, nil)
				times = append(times, milliseconds(time.Since(began)))
			}
			return 1, err
		})
		if err != nil {
			return err
		}
		slices.Sort(times)
		g.figures[figure] = times[1]
	}
	return g.timeRestart(ctx, topics[count-1], "stop", restartStopped)
}

func (g *growing) publishToEach(ctx context.Context, topics []string, messages, size int) error {
	sender, err := g.sender(ctx, topics, sending{mode: async, window: 2 * len(topics)})
	if err != nil {
		return err
	}
	defer sender.Close()
	return g.meter.Publish(ctx, sender, load.Plan{Size: size, Count: int64(messages * len(topics))})
}

// withLedgers spreads them over a hundred topics. Each message fills a ledger of the smallest size that can be set.
func (g *growing) withLedgers(ctx context.Context, count int) error {
	topics := numbered("topic-", 100)
	each := max(count/len(topics), 1)
	if err := g.publishToEach(ctx, topics, each, 64<<10); err != nil {
		return err
	}
	var internal struct{ Ledgers []struct{} }
	if err := call(ctx, http.MethodGet, g.route(g.first(), topics[0])+"/internalStats", &internal); err != nil {
		return err
	} else if len(internal.Ledgers) < each {
		return fmt.Errorf("a topic has %d ledgers, and not %d", len(internal.Ledgers), each)
	}
	if err := g.timeRestart(ctx, topics[0], "kill", restartCrashed); err != nil {
		return err
	}
	return g.timeRestart(ctx, topics[0], "stop", restartStopped)
}
