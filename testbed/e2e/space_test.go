package e2e

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/http"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"
)

func TestFullDisksRefuseWritesUntilMessagesAreAcked(t *testing.T) {
	t.Parallel()
	_, c := upThree(t, "GEMINGA_STORAGE_DISK_LIMIT=64MiB", "GEMINGA_STORAGE_LEDGER_SIZE=4MiB")
	n := c.any()
	n.deduplicate("public/default", true)
	const topic, doomed = "public/default/bulk", "public/default/doomed"
	n.publish(doomed, "a")
	n.subscribe(topic).Close()

	// Half as much again as a disk holds, one message at a time.
	texts := numbered("message", 384, 256<<10)
	producer := n.producer(pulsar.ProducerOptions{Topic: topic, DisableBatching: true, SendTimeout: -1})
	var receipts atomic.Int64
	finished := make(chan error, 1)
	go func() {
		var err error
		for i := 0; i < len(texts) && err == nil; i++ {
			if _, err = producer.Send(context.Background(), &pulsar.ProducerMessage{Payload: []byte(texts[i])}); err == nil {
				receipts.Add(1)
			}
		}
		finished <- err
	}()
	n.awaitRefusal(topic, "disk", "full")
	if stored := int(receipts.Load()); stored < len(texts)/4 || stored == len(texts) {
		t.Fatalf("producers were refused after %d of %d messages", stored, len(texts))
	}
	_, err := n.request(http.MethodDelete, "/admin/v2/persistent/"+doomed)
	check(t, err)

	// The rest can be sent only as the acks give the space back.
	n.ackAll(topic, texts)
	check(t, <-finished)
}

func TestProduceSaysThatTheDiskIsFull(t *testing.T) {
	t.Parallel()
	_, n := serve(t, append(standalone(t.TempDir()), "--set", "storage.diskLimit=64MiB")...)
	n.subscribe("bulk").Close()
	// On a busy machine a send may time out before the disk is full.
	eventually(t, func() error {
		said := n.command("produce bulk --timeout 3s", strings.Join(numbered("message", 256, 256<<10), "\n")).stderr
		if strings.Contains(said, "cannot publish") {
			t.Fatalf("the disk was filled by an attempt that did not say so: %s", said)
		}
		return equal("it names the disk in "+said, strings.Contains(said, "disk is full"), true)
	})
}

func TestDeletesAmidKillsLeaveNoOrphans(t *testing.T) {
	t.Parallel()
	d, c := upThree(t, "GEMINGA_STORAGE_VOLUME_SIZE=4MiB")
	const prefix, workers, perRound, margin = "public/default/brief-", 4, 12, 16 << 20
	used := func(n node) int64 { return diskUse(filepath.Join(n.Dir, "data", "ledgers")) }
	baseline := used(c[0])

	client, payload := c.any().client(), make([]byte, 256<<10)
	_, _ = rand.NewChaCha8([32]byte{}).Read(payload)
	// retry repeats a step that a kill may break, each time through the next node.
	retry := func(ctx context.Context, step func(node) error) (err error) {
		for i := 0; ctx.Err() == nil; i++ {
			if err = step(c[i%len(c)]); err == nil {
				return nil
			}
			time.Sleep(pollSlow)
		}
		return errors.Join(ctx.Err(), err)
	}
	live := func(topic string) error {
		ctx, path := deadline(t), "/admin/v2/persistent/"+topic
		return cmp.Or(
			retry(ctx, func(n node) error { return unless("409", n, http.MethodPut, path+"/subscription/"+subscription) }),
			retry(ctx, func(node) error { return sendCopies(ctx, client, topic, payload, 4) }),
			retry(ctx, func(n node) error { return unless("404", n, http.MethodDelete, path+"?force=true") }),
		)
	}
	var begun, deleted atomic.Int64
	var enough atomic.Bool
	var working sync.WaitGroup
	defer working.Wait()
	defer enough.Store(true)
	for range workers {
		working.Go(func() {
			for !enough.Load() {
				if err := live(fmt.Sprint(prefix, begun.Add(1))); err != nil {
					t.Error(err)
					return
				}
				deleted.Add(1)
			}
		})
	}
	awaitRound := func() {
		goal := deleted.Load() + perRound
		eventually(t, func() error { return equal("another round is deleted", deleted.Load() >= goal, true) })
	}
	for _, n := range c {
		awaitRound()
		d.fault("kill", n.Name)
		awaitRound()
		d.fault("start", n.Name)
	}
	enough.Store(true)
	working.Wait()

	within(t, patience, pollSlow, func() error {
		if left := c[0].ledgers(prefix); len(left) > 0 {
			return fmt.Errorf("ledgers of deleted topics are left: %+v", left)
		}
		for _, n := range c {
			if live, grown := n.metric("geminga_volume_live_bytes"), used(n)-baseline; live >= float64(len(payload)) || grown > margin {
				return fmt.Errorf("after %d topics, %s keeps %v bytes of ledgers, and uses %d more bytes of disk", deleted.Load(), n.Name, live, grown)
			}
		}
		return nil
	})
}

// unless makes a request whose answer may also have a status that says it was done before.
func unless(status string, n node, method, path string) error {
	if _, err := n.request(method, path); err != nil && !strings.Contains(err.Error(), ": "+status+" ") {
		return err
	}
	return nil
}

func sendCopies(ctx context.Context, client pulsar.Client, topic string, payload []byte, count int) error {
	producer, err := client.CreateProducer(pulsar.ProducerOptions{Topic: topic, DisableBatching: true})
	if err != nil {
		return err
	}
	defer producer.Close()
	for i := 0; i < count && err == nil; i++ {
		_, err = producer.Send(ctx, &pulsar.ProducerMessage{Payload: payload})
	}
	return err
}
