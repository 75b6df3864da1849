package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"text/tabwriter"
	"time"

	"golang.org/x/sync/errgroup"
)

// failoverTimeSuite is a benchmark. A round fails if a message is lost, repeated or out of order, and never for being slow.
var failoverTimeSuite = suite{
	name: "failover-time", about: "measures how soon Go, Java and Python producers have receipts again when the home is killed", onRequest: true,
	prepare: func(ctx context.Context, w *workshop) (p plan, err error) {
		for i := range w.Rounds {
			p.tests = append(p.tests, fmt.Sprint("round-", i+1))
		}
		return p, errors.Join(currentJava.install(ctx, w), pythonProgram{}.install(ctx, w))
	},
	run: func(ctx context.Context, s *shard) error {
		times := map[string][]time.Duration{}
		err := s.each(ctx, func(name string) error {
			took, err := (&round{shard: s, name: name}).run(ctx)
			if err != nil {
				return err
			}
			for client, d := range took {
				times[client] = append(times[client], d)
			}
			return nil
		})
		return errors.Join(err, printTimes(os.Stdout, times))
	},
}

const (
	timedNamespace = "public/global"
	// Each producer has receiptsBefore when the home is killed, by which time the regions have settled, and receiptsAfter from the standby.
	receiptsBefore, receiptsAfter = 600, 100
	roundTimeout                  = 2 * time.Minute
)

var timedClients = []string{"Go", "Java", "Python"}

// A round kills the home of a new deployment once.
type round struct {
	*shard
	name  string
	given settings
}

func (r *round) file(name string) string { return r.path(filepath.Join(r.name, name)) }

func timedTopic(client string) string { return "persistent://" + timedNamespace + "/" + client }

// run returns, for each client, the time from the kill to the receipt of the first message that was sent after it.
func (r *round) run(ctx context.Context) (took map[string]time.Duration, err error) {
	ctx, cancel := context.WithTimeout(ctx, roundTimeout)
	defer cancel()
	defer func() {
		for _, server := range r.servers {
			err = errors.Join(err, server.stop())
		}
		r.servers = nil
	}()
	r.given, err = r.startThreeRegions(ctx, r.name)
	if err != nil {
		return nil, err
	}
	for _, policy := range [][2]string{
		{"deduplication", "true"},
		{"retention", `{"retentionTimeInMinutes": -1, "retentionSizeInMB": -1}`},
		{"remoteAcks", "1"},
		{"autoFailover", `{"regions": ["home", "standby"], "afterSeconds": 3}`},
	} {
		if err := r.changePolicy(ctx, http.MethodPost, policy[0], policy[1]); err != nil {
			return nil, err
		}
	}

	running, producing := errgroup.WithContext(ctx)
	running.Go(func() error { return produceTimed(producing, r.settingsOf("Go")) })
	running.Go(func() error { return r.produceWith(producing, "Java", currentJava, "Timed.produce") })
	running.Go(func() error { return r.produceWith(producing, "Python", pythonProgram{}, "timed.produce") })
	running.Go(func() (err error) {
		took, err = r.killHome(producing)
		return errors.Join(err, os.WriteFile(r.file("stop"), nil, 0o644))
	})
	if err := running.Wait(); err != nil {
		return nil, err
	}
	return took, r.verify(ctx)
}

func (r *round) produceWith(ctx context.Context, client string, p program, check string) error {
	return r.runChecks(ctx, r.name+"/"+client, p, r.settingsOf(client), []string{check}, func(_ string, _ time.Duration, failure error) error { return failure })
}

func (r *round) settingsOf(client string) settings {
	return settings{"ALL_PULSAR": r.given["ALL_PULSAR"], "TOPIC": timedTopic(client), "RECEIPTS": r.file(client + ".receipts"), "STOP": r.file("stop")}
}

func (r *round) changePolicy(ctx context.Context, method, name, value string) error {
	return poll(ctx, func() error {
		return callAt(ctx, r.given["STANDBY_HTTP"], method, "/admin/v2/namespaces/"+timedNamespace+"/"+name, "", value)
	})
}

func (r *round) fault(ctx context.Context, verb string) error {
	_, err := output(ctx, "", r.Geminga, "fault", "--dir", r.given["THREE_REGIONS"], verb, "home")
	return err
}

func (r *round) killHome(ctx context.Context) (took map[string]time.Duration, err error) {
	if _, err := r.awaitReceipts(ctx, time.Time{}, receiptsBefore); err != nil {
		return nil, err
	}
	began := time.Now()
	if err := r.fault(ctx, "kill"); err != nil {
		return nil, err
	}
	first, err := r.awaitReceipts(ctx, time.Now(), receiptsAfter)
	took = map[string]time.Duration{}
	for client, at := range first {
		took[client] = at.Sub(began)
	}
	return took, err
}

// awaitReceipts waits until each client has so many for messages that were sent after since, and says when it had the first.
func (r *round) awaitReceipts(ctx context.Context, since time.Time, count int) (first map[string]time.Time, err error) {
	first = map[string]time.Time{}
	return first, poll(ctx, func() error {
		for _, client := range timedClients {
			receipts := r.receipts(client, since)
			if len(receipts) < count {
				return fmt.Errorf("%s has %d of %d receipts", client, len(receipts), count)
			}
			first[client] = receipts[0]
		}
		return nil
	})
}

// receipts says when a client had those of the messages that it sent after since.
func (r *round) receipts(client string, since time.Time) (times []time.Time) {
	text, _ := os.ReadFile(r.settingsOf(client)["RECEIPTS"]) // there is none until the client has started
	for line := range strings.Lines(string(text)) {
		var sent, done int64
		if _, err := fmt.Sscan(line, &sent, &done); err == nil && strings.HasSuffix(line, "\n") && time.UnixMilli(sent).After(since) {
			times = append(times, time.UnixMilli(done))
		}
	}
	return times
}

// verify brings the home back, and reads each region's own copy of each topic.
func (r *round) verify(ctx context.Context) error {
	if err := r.fault(ctx, "start"); err != nil {
		return err
	}
	if err := r.changePolicy(ctx, http.MethodDelete, "autoFailover", ""); err != nil {
		return err
	}
	for _, client := range timedClients {
		topic, count := timedTopic(client), len(r.receipts(client, time.Time{}))
		for _, region := range threeRegions {
			if err := poll(ctx, func() error { return storedOnce(ctx, r.given, region, topic, count) }); err != nil {
				return fmt.Errorf("%s in %s: %w", topic, region, err)
			}
		}
	}
	return nil
}

// poll tries until an attempt succeeds, and returns the last failure if ctx ends first.
func poll(ctx context.Context, attempt func() error) error {
	for {
		err := attempt()
		if err == nil {
			return nil
		}
		select {
		case <-ctx.Done():
			return err
		case <-time.After(100 * time.Millisecond):
		}
	}
}

func printTimes(out io.Writer, times map[string][]time.Duration) error {
	table := tabwriter.NewWriter(out, 0, 0, 3, ' ', 0)
	fmt.Fprintln(table, "\nCLIENT\tMEDIAN\tWORST\tEACH ROUND")
	for _, client := range slices.Sorted(maps.Keys(times)) {
		var each []string
		for _, d := range times[client] {
			each = append(each, fmt.Sprintf("%.1f", d.Seconds()))
		}
		sorted := slices.Sorted(slices.Values(times[client]))
		fmt.Fprintf(table, "%s\t%.1f s\t%.1f s\t%s\n", client, sorted[len(sorted)/2].Seconds(), sorted[len(sorted)-1].Seconds(), strings.Join(each, " "))
	}
	return table.Flush()
}
