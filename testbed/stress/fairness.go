package main

import (
	"context"
	"errors"
	"fmt"
	"math"
	"net/http"
	"slices"
	"sync/atomic"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"
)

const (
	flooders     = 12
	floodMessage = 100_000
)

// floodAndTrickle judges by how much of the flood gets in ahead of a quiet tenant's message, which does not
// depend on the machine's speed. In one queue for all it would be the whole publish buffer, and more.
func floodAndTrickle(ctx context.Context, n *node, s size) (string, error) {
	if _, err := n.call(ctx, http.MethodPut, "/admin/v2/namespaces/sample/quiet", ""); err != nil {
		return "", err
	}
	client, err := n.client()
	if err != nil {
		return "", err
	}
	defer client.Close()
	quiet, err := client.CreateProducer(pulsar.ProducerOptions{Topic: "persistent://sample/quiet/trickle", DisableBatching: true})
	if err != nil {
		return "", err
	}
	var flooded atomic.Int64
	alone, _, err := trickle(ctx, quiet, s.probes, &flooded)
	if err != nil {
		return "", err
	}

	flooding, stop := context.WithCancelCause(ctx)
	stopped := make(chan struct{})
	defer func() { stop(nil); <-stopped }()
	go func() {
		defer close(stopped)
		stop(each(flooding, flooders, flooders, func(ctx context.Context, i int) error {
			return n.produce(ctx, stream{
				topic: topic(fmt.Sprint("public/default/flood-", i)), count: math.MaxInt, size: floodMessage,
				receipted: func() { flooded.Add(floodMessage) },
			})
		}))
	}()
	publishBuffer := s.budget / 16
	if until(flooding, func() (bool, error) { return flooded.Load() > 2*publishBuffer, nil }) != nil {
		return "", context.Cause(flooding)
	}
	before, began := flooded.Load(), time.Now()
	waits, ahead, err := trickle(flooding, quiet, s.probes, &flooded)
	if err != nil {
		return "", errors.Join(err, context.Cause(flooding))
	}
	rate := float64(flooded.Load()-before) / 1e6 / time.Since(began).Seconds()
	if rate == 0 {
		err = errors.New("the flood stood still")
	} else if median(ahead) > publishBuffer/4*3 {
		err = fmt.Errorf("%s of the flood went ahead of the median quiet message: more than a tenant may hold even alone", inMiB(median(ahead)))
	}
	ms := func(d time.Duration) float64 { return d.Seconds() * 1000 }
	return fmt.Sprintf("quiet tenant's receipts: median %.1f ms, worst %.0f ms, behind %s of a %.0f MB/s flood (alone %.1f ms)",
		ms(median(waits)), ms(slices.Max(waits)), inMiB(median(ahead)), rate, ms(median(alone))), err
}

// trickle sends messages one by one, and returns for each how long it took and how far the flood got meanwhile.
func trickle(ctx context.Context, producer pulsar.Producer, count int, flooded *atomic.Int64) (waits []time.Duration, ahead []int64, err error) {
	for range count {
		before, began := flooded.Load(), time.Now()
		if _, err := producer.Send(ctx, &pulsar.ProducerMessage{Payload: zeros[:100]}); err != nil {
			return nil, nil, fmt.Errorf("a message of the quiet tenant: %w", err)
		}
		waits, ahead = append(waits, time.Since(began)), append(ahead, flooded.Load()-before)
	}
	return waits, ahead, nil
}

func median[T ~int64](values []T) T { return slices.Sorted(slices.Values(values))[len(values)/2] }
