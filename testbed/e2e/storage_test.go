package e2e

import (
	"context"
	"fmt"
	"hash/crc32"
	"io/fs"
	"maps"
	"math/rand/v2"
	"path/filepath"
	"slices"
	"strconv"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"
)

func TestCursorAndItsHolesSurviveKill(t *testing.T) {
	t.Parallel()
	d := up(t, "--regions", west)
	const topic, count = "public/default/holes", 1000
	d.in(west).subscribe(topic).Close()
	// Batches of 7, so that the holes fall both between entries and inside them.
	producer := d.in(west).producer(pulsar.ProducerOptions{Topic: topic, BatchingMaxMessages: 7})
	var unacked []string
	for i := range count {
		unacked = append(unacked, strconv.Itoa(i))
		producer.SendAsync(t.Context(), &pulsar.ProducerMessage{Payload: []byte(unacked[i])}, func(pulsar.MessageID, *pulsar.ProducerMessage, error) {})
	}
	check(t, producer.FlushWithCtx(deadline(t)))
	producer.Close()

	// Each life gets just what the ones before left unacked, and is killed with its consumer attached.
	for life, acks := range []func(int) bool{
		func(i int) bool { return i < 100 || i%3 == 0 || (500 <= i && i < 600) },
		func(i int) bool { return i%5 == 0 },
		func(int) bool { return true },
		func(int) bool { return false },
	} {
		last := strconv.Itoa(count + life)
		d.in(west).publish(topic, last)
		consumer, err := d.in(west).client().Subscribe(pulsar.ConsumerOptions{
			Topic: topic, SubscriptionName: subscription, AckWithResponse: true, EnableBatchIndexAcknowledgment: true,
			MaxReconnectToBroker: new(uint(0)),
		})
		check(t, err)
		ctx, expected := deadline(t), append(unacked, last)
		unacked = nil
		for _, want := range expected {
			message, err := consumer.Receive(ctx)
			check(t, err)
			check(t, equal(fmt.Sprint("next message in life ", life), string(message.Payload()), want))
			if number, _ := strconv.Atoi(want); acks(number) {
				check(t, consumer.Ack(message))
			} else {
				unacked = append(unacked, want)
			}
		}
		d.fault("kill", west)
		consumer.Close()
		d.fault("start", west)
	}
}

// It writes 4.5 GB, which would hold up the syncs of any test beside it, so it runs alone.
func TestDiskIsReturned(t *testing.T) {
	const (
		topic = "public/global/bulk"
		size  = 100_000
		count = 15_000
	)
	d := up(t)
	d.retain(topic)

	producer := d.in(west).producer(pulsar.ProducerOptions{Topic: topic, DisableBatching: true, SendTimeout: patience})
	noise := rand.NewChaCha8([32]byte{}) // which no compression can shrink
	sums := make([]uint32, count)
	failures := make(chan error, count)
	for i := range count {
		payload := make([]byte, size)
		_, _ = noise.Read(payload)
		sums[i] = crc32.ChecksumIEEE(payload)
		producer.SendAsync(t.Context(), &pulsar.ProducerMessage{Payload: payload}, func(_ pulsar.MessageID, _ *pulsar.ProducerMessage, err error) {
			failures <- err
		})
	}
	for range count {
		check(t, <-failures)
	}
	if used := diskUse(d.in(west).Dir); used < size*count {
		t.Fatalf("west holds %d unread bytes in %d bytes of disk", size*count, used)
	}

	ctx, cancel := context.WithTimeout(t.Context(), 3*patience)
	defer cancel()
	var reading sync.WaitGroup
	for _, region := range regions {
		consumer := d.in(region).subscribe(topic)
		reading.Go(func() {
			defer consumer.Close()
			if err := drain(ctx, consumer, sums); err != nil {
				t.Errorf("%s: %v", region, err)
			}
		})
	}
	reading.Wait()
	if t.Failed() {
		return
	}
	within(t, 2*time.Minute, 250*time.Millisecond, func() error {
		for _, region := range regions {
			if used := diskUse(d.in(region).Dir); used >= 400e6 {
				return fmt.Errorf("%s uses %d MB", region, used/1e6)
			}
		}
		return nil
	})
}

// drain acks messages that have these checksums.
func drain(ctx context.Context, consumer pulsar.Consumer, sums []uint32) error {
	for i, want := range sums {
		message, err := consumer.Receive(ctx)
		if err != nil {
			return fmt.Errorf("message %d: %w", i, err)
		}
		if crc32.ChecksumIEEE(message.Payload()) != want {
			return fmt.Errorf("message %d is not the one sent", i)
		}
		if err := consumer.Ack(message); err != nil {
			return err
		}
	}
	return nil
}

// diskUse counts as du does. A file may vanish under it.
func diskUse(dir string) (bytes int64) {
	_ = filepath.WalkDir(dir, func(path string, _ fs.DirEntry, _ error) error {
		var stat syscall.Stat_t
		if syscall.Lstat(path, &stat) == nil {
			bytes += stat.Blocks * 512
		}
		return nil
	})
	return bytes
}

func TestLedgersCarryPulsarsMetadata(t *testing.T) {
	t.Parallel()
	d := up(t, "--regions", west)
	const topic = "public/default/metadata"
	n := d.in(west)
	consumer, err := n.client().Subscribe(pulsar.ConsumerOptions{Topic: topic, SubscriptionName: subscription, AckWithResponse: true})
	check(t, err)
	n.publish(topic, "a", "b", "c", "d")
	// A cursor's first state is kept beside its ledger. The acks after it are entries.
	var message pulsar.Message
	for range 3 {
		message, err = consumer.Receive(deadline(t))
		check(t, err)
		check(t, consumer.Ack(message))
	}

	messages := map[string]string{"application": "pulsar", "component": "managed-ledger", "pulsar/managed-ledger": "public/default/persistent/metadata"}
	cursor := maps.Clone(messages)
	cursor["pulsar/cursor"] = subscription
	find := func(metadata map[string]string) (found ledgerInfo) {
		eventually(t, func() error {
			ledgers := n.ledgers("")
			i := slices.IndexFunc(ledgers, func(l ledgerInfo) bool {
				delete(l.Metadata, placementKey)
				return maps.Equal(l.Metadata, metadata) && l.Entries > 0
			})
			if i < 0 {
				return fmt.Errorf("no ledger has entries and %v among %+v", metadata, ledgers)
			}
			found = ledgers[i]
			return nil
		})
		if !slices.Equal(found.Members, []string{n.Name}) || found.WriteQuorum != 1 || found.AckQuorum != 1 || found.UnderReplicated || found.State == "" || found.Bytes == 0 {
			t.Errorf("got %+v", found)
		}
		return found
	}
	check(t, equal("id of the messages' ledger", find(messages).ID, message.ID().LedgerID()))
	find(cursor)
}
