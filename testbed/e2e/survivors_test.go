package e2e

import (
	"cmp"
	"encoding/json"
	"fmt"
	"strings"
	"sync"
	"testing"

	"github.com/apache/pulsar-client-go/pulsar"
)

type peerLag struct {
	ReplicationBacklog, RelayBacklog                  int64
	BacklogMessages, OldestAgeMillis, IncomingBacklog *int64
	Missing                                           string
}

type lagStats struct {
	Replication                         map[string]peerLag
	ReplicationSkipped, ReceiptsWaiting int64
}

func (n node) lag(topic string) (stats lagStats) {
	n.t.Helper()
	check(n.t, json.Unmarshal([]byte(n.get("/admin/v2/persistent/"+topic+"/stats")), &stats))
	return stats
}

func counting(prefix string, count int) (texts []string) {
	for i := range count {
		texts = append(texts, fmt.Sprint(prefix, i))
	}
	return texts
}

func contains(what, text, words string) error {
	if !strings.Contains(text, words) {
		return fmt.Errorf("%s lacks %q:\n%s", what, words, text)
	}
	return nil
}

func TestSurvivorsLevel(t *testing.T) {
	t.Parallel()
	d := up(t)
	const topic, subset = "public/global/survivors", "public/global/subset"
	d.retain(topic)
	d.retain(subset)

	// One link is cut, and then the origin dies.
	d.fault("cut", west, south)
	texts := counting("west-", 1000)
	producer := d.in(west).producer(pulsar.ProducerOptions{Topic: topic, BatchingMaxMessages: 10})
	for _, text := range texts {
		producer.SendAsync(t.Context(), &pulsar.ProducerMessage{Payload: []byte(text)}, func(pulsar.MessageID, *pulsar.ProducerMessage, error) {})
	}
	check(t, producer.FlushWithCtx(deadline(t)))
	producer.Close()
	producer = d.in(west).producer(pulsar.ProducerOptions{Topic: subset})
	for _, message := range []*pulsar.ProducerMessage{{Payload: []byte("only for south"), ReplicationClusters: []string{south}}, {Payload: []byte("for all")}} {
		_, err := producer.Send(deadline(t), message)
		check(t, err)
	}
	producer.Close()
	eventually(t, func() error {
		unsent := *cmp.Or(d.in(west).lag(topic).Replication[south].BacklogMessages, new(int64(-1)))
		return cmp.Or(equal("messages for south", unsent, 1000), equal("backlog to eu", d.in(west).backlogTo(eu, topic)+d.in(west).backlogTo(eu, subset), 0))
	})
	d.fault("kill", west)
	consumer := d.in(south).subscribe(topic)
	receive := firstDeliveries(t, consumer)
	for _, want := range texts {
		message, err := receive()
		check(t, err)
		check(t, cmp.Or(equal("message", string(message.Payload()), want), equal("its origin", message.GetReplicatedFrom(), west)))
	}
	consumer.Close()

	// What only the origin has is waited for, until the origin is given up.
	eventually(t, func() error {
		status := d.in(south).command("status --topics", "")
		return cmp.Or(equal("exit code", status.code, 1), contains("status", status.stdout, "the link to us-west is down"),
			contains("status", status.stdout, "entry 1 of us-west is missing here"))
	})
	t.Log(d.in(south).command("status --topics", "").stdout)
	d.in(south).command("retire "+south+" --yes", "").fails(1, "cannot retire itself")
	d.in(south).command("retire "+west, "no\n").fails(1, "nothing was changed")
	preview := d.in(south).command("retire "+west+" --dry-run", "").succeeds()
	t.Log(preview)
	check(t, cmp.Or(contains("the dry run", preview, subset), equal("skipped", d.in(south).lag(subset).ReplicationSkipped, 0)))
	d.in(south).command("retire "+west, "yes\n").succeeds()
	d.in(south).expect(subset, "for all")
	check(t, equal("skipped", d.in(south).lag(subset).ReplicationSkipped, 1))
	eventually(t, func() error {
		return contains("status", d.in(eu).command("status --json", "").stdout, `"healthy":true`)
	})

	// It comes back after all, and repeats nothing.
	d.fault("start", west)
	d.fault("heal")
	d.in(west).publish(topic, "back")
	eventually(t, func() error {
		return contains("status", d.in(west).command("status", "").stdout, "region us-west has been retired")
	})
	d.in(eu).command("retire "+west+" --undo", "").succeeds()
	texts = append(texts, "back")
	d.in(south).expect(topic, texts...)
	d.in(eu).expect(topic, texts...)

	pair := d.replicatedSubscription(t, "pair", pulsar.Shared)
	d.in(west).adminCommand("topics create " + pair.topic)
	check(t, d.in(west).topicPolicies(true).SetReplicationClusters(t.Context(), topicName(t, pair.topic), []string{west, eu}))
	eventually(t, func() error {
		list, err := d.in(south).topicPolicies(true).GetReplicationClusters(t.Context(), topicName(t, pair.topic), false)
		return cmp.Or(err, sameSet("the list", list, []string{west, eu}))
	})
	consumer = pair.subscribe(west)
	pair.send(west, span(0, 3))
	pair.take(consumer, 3, 1)
	pair.awaitBacklog(west, 1)
	pair.awaitCopies(west, eu)
	pair.awaitSynced(west, eu)
	consumer.Close()

	// Rebuilt from empty disks, it gets its own messages back with no client asking, and is heard.
	d.fault("kill", west)
	d.fault("wipe", west)
	d.fault("start", west)
	eventually(t, func() error {
		stats, err := d.in(west).admin().Topics().GetStats(topicName(t, topic))
		return cmp.Or(err, equal("messages refilled", stats.MsgCounterIn, int64(len(texts))))
	})
	d.in(west).publish(topic, "new life")
	for _, region := range regions {
		d.in(region).expect(topic, append(texts, "new life")...)
	}

	// It gets its subscriptions back too. It hears of them before their topic's list, and they stay within that all the same.
	pair.awaitBacklog(west, 1)
	eventually(t, func() error { return equal("peers", len(d.in(west).lag(pair.topic).Replication), 1) })
	pair.expect(west, pair.subscribe(west), []int{1}, 0)
	check(t, equal("south has the topic", strings.Contains(d.in(south).adminCommand("topics list public/global"), pair.topic), false))
}

func TestNoReceiptedMessageIsLostWithItsRegion(t *testing.T) {
	t.Parallel()
	d := up(t, "--regions", west+","+eu, "--rtt", "80ms")
	const topic = "public/global/orders"
	d.in(west).adminCommand("namespaces set-remote-acks public/global --regions 1")
	eventually(t, func() error {
		return contains("the policy", d.in(eu).get("/admin/v2/namespaces/public/global/remoteAcks"), "1")
	})
	d.in(eu).subscribe(topic).Close()

	var mu sync.Mutex
	receipted := map[string]bool{}
	receipts := func() int {
		mu.Lock()
		defer mu.Unlock()
		return len(receipted)
	}
	send := func(producer pulsar.Producer, texts ...string) {
		for _, text := range texts {
			producer.SendAsync(t.Context(), &pulsar.ProducerMessage{Payload: []byte(text)}, func(_ pulsar.MessageID, _ *pulsar.ProducerMessage, err error) {
				mu.Lock()
				defer mu.Unlock()
				if err == nil {
					receipted[text] = true
				}
			})
		}
	}
	options := pulsar.ProducerOptions{Topic: topic, DisableBatching: true, SendTimeout: -1, MaxPendingMessages: 5000, MaxReconnectToBroker: new(uint(0))}
	atWest := d.in(west).producer(options)
	send(atWest, counting("first-", 500)...)
	send(d.in(eu).producer(options), counting("eu-", 500)...)
	eventually(t, func() error { return equal("receipts", receipts(), 1000) })

	d.fault("isolate", west)
	send(atWest, counting("isolated-", 100)...)
	eventually(t, func() error { return equal("receipts waiting", d.in(west).lag(topic).ReceiptsWaiting, 100) })
	d.in(west).publish("public/default/other", "still served")
	check(t, equal("receipts", receipts(), 1000))
	d.fault("heal")
	eventually(t, func() error { return equal("receipts", receipts(), 1100) })

	send(atWest, counting("last-", 500)...)
	within(t, patience, pollFast, func() error { return equal("some more receipts", receipts() > 1100, true) })
	send(atWest, counting("doomed-", 500)...)
	d.fault("kill", west)
	d.fault("wipe", west)

	receive, held := firstDeliveries(t, d.in(eu).subscribe(topic)), map[string]bool{}
	for range d.in(eu).stats(topic).Subscriptions[subscription].MsgBacklog {
		message, err := receive()
		check(t, err)
		held[string(message.Payload())] = true
	}
	mu.Lock()
	defer mu.Unlock()
	for text := range receipted {
		check(t, equal(text+" has a receipt, and is in "+eu, held[text], true))
	}
}
