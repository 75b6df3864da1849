package main

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"syscall"
	"time"

	"github.com/geminga-mq/geminga/testbed/internal/load"
)

// These cases measure what Geminga spends on keeping topics, and not on their messages.

const (
	idleTopics, churnedTopics = 3000, 300

	topicMemory   = "kilobytesPerTopic"
	topicCPU      = "millisPerTopic"
	slowestMinute = "slowestMinuteMessagesPerSecond"
	diskUsed      = "mostDiskMB"
)

var liveHeap = regexp.MustCompile(`(?m)^# HeapAlloc = (\d+)$`)

// heap is what a node's live objects take, just after a collection.
func heap(ctx context.Context, r pulsarRegion) (float64, error) {
	var profile []byte
	// The second collection empties the pools of buffers.
	for range 2 {
		if err := call(ctx, http.MethodGet, r.adminURL+"/debug/pprof/heap?gc=1&debug=1", &profile); err != nil {
			return 0, err
		}
	}
	found := liveHeap.FindSubmatch(profile)
	if found == nil {
		return 0, errors.New("the heap profile has no total")
	}
	return strconv.ParseFloat(string(found[1]), 64)
}

// holdIdleTopics counts the whole node's growth, so the topics' records in the metadata store's index are in it.
func holdIdleTopics(ctx context.Context, t *trial) (figures, error) {
	region := t.server.(*gemingaServer).first()
	// Earlier cases leave caches and buffers, which a node hands back once it is idle.
	load.Sleep(ctx, settleTime)
	before, err := heap(ctx, region)
	if err != nil {
		return nil, err
	}
	if _, err := t.create(ctx, idleTopics); err != nil {
		return nil, err
	}
	after, err := heap(ctx, region)
	return figures{topicMemory: (after - before) / 1000 / idleTopics}, err
}

// churnTopics makes topics, has every region store a message of each, and deletes them.
func churnTopics(ctx context.Context, t *trial) (figures, error) {
	g := t.server.(*gemingaServer)
	measured, err := t.measure(ctx, func() (int64, error) {
		topics, err := t.create(ctx, churnedTopics)
		if err != nil {
			return 0, err
		}
		sender, err := g.sender(ctx, topics, sending{mode: async})
		if err != nil {
			return 0, err
		}
		err = t.touch(ctx, sender, load.Plan{Size: t.size}, churnedTopics)
		sender.Close()
		if err := errors.Join(err, g.awaitCaughtUp(ctx), g.remove(ctx, topics)); err != nil {
			return 0, err
		}
		t.topics = nil
		return churnedTopics, g.awaitNoTopics(ctx)
	})
	return figures{topicCPU: measured[serverCPU] / 1000}, err
}

func (g *gemingaServer) awaitNoTopics(ctx context.Context) error {
	return until(ctx, func() error {
		for _, region := range g.regions {
			var left []string
			if err := call(ctx, http.MethodGet, region.adminURL+"/admin/v2/persistent/"+g.namespace, &left); err != nil {
				return err
			} else if len(left) > 0 {
				return fmt.Errorf("%d topics are not deleted", len(left))
			}
		}
		return nil
	})
}

// sustain runs for long enough that ledgers are trimmed and volumes reclaimed all the while.
func sustain(ctx context.Context, t *trial) (figures, error) {
	topics, err := t.create(ctx, 1)
	if err != nil {
		return nil, err
	}
	stop, err := t.server.consume(ctx, topics, t.meter.Receive, t.meter.Fail)
	if err != nil {
		return nil, err
	}
	defer stop()
	sender, err := t.server.sender(ctx, topics, t.sending)
	if err != nil {
		return nil, err
	}
	defer sender.Close()
	var rates []float64
	watching, stopWatching := context.WithCancel(ctx)
	defer stopWatching()
	mostDisk := make(chan float64, 1)
	go func() { mostDisk <- watchDisk(watching, t.dir) }()
	measured, err := t.measure(ctx, func() (int64, error) {
		for range t.minutes {
			before, began := t.meter.Receipted.Load(), time.Now()
			if err := t.meter.Publish(ctx, sender, load.Plan{Size: t.size, Duration: time.Minute, Lead: tailLead}); err != nil {
				return 0, err
			}
			rates = append(rates, float64(t.meter.Receipted.Load()-before)/time.Since(began).Seconds())
			fmt.Fprintf(os.Stderr, "  minute %d: %s msg/s, %s MB on disk\n", len(rates), number(rates[len(rates)-1]), number(allocated(t.dir)/1e6))
		}
		return t.meter.Receipted.Load(), t.awaitConsumed(ctx, topics...)
	})
	if err != nil {
		return nil, err
	}
	stopWatching()
	measured[slowestMinute], measured[diskUsed] = slices.Min(rates), <-mostDisk/1e6
	return measured, t.checkStored(ctx, topics, t.meter.Receipted.Load())
}

// watchDisk returns the most that a folder takes, until ctx ends. It looks each second, since volumes come and go faster
// than by the minute.
func watchDisk(ctx context.Context, dir string) (most float64) {
	for ; ctx.Err() == nil; load.Sleep(ctx, time.Second) {
		most = max(most, allocated(dir))
	}
	return most
}

// allocated counts blocks, since a volume's files are sparse. Files that go meanwhile count for nothing.
func allocated(dir string) (bytes float64) {
	_ = filepath.Walk(dir, func(_ string, info fs.FileInfo, err error) error {
		if err == nil {
			bytes += 512 * float64(info.Sys().(*syscall.Stat_t).Blocks)
		}
		return nil
	})
	return bytes
}
