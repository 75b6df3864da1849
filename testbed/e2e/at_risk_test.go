package e2e

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"
	"github.com/apache/pulsar-client-go/pulsaradmin/pkg/utils"
)

var smallLedgers = []string{"GEMINGA_STORAGE_LEDGER_SIZE=64KiB"}

// padded makes a message so large that some sixty fill a small ledger.
func padded(m *pulsar.ProducerMessage) {
	m.Properties = map[string]string{"padding": strings.Repeat("x", 1000)}
}

func addressedTo(regions ...string) func(*pulsar.ProducerMessage) {
	return func(m *pulsar.ProducerMessage) { m.ReplicationClusters = regions }
}

type riskStats struct {
	StorageSize, MsgInCounter, ReplicationSkipped int64
	OnlyHere                                      struct{ BacklogMessages *int64 }
	SubscriptionsOnlyHere, BacklogOnlyHere        int64
	Replication                                   map[string]peerLag
	Subscriptions                                 map[string]struct {
		AckSync map[string]struct {
			Synced                      bool
			MissingBacklog, LostBacklog int64
		}
	}
}

func (r *replicatedSubscription) awaitStats(region string, test func(riskStats) error) {
	r.t.Helper()
	within(r.t, patience, 20*time.Millisecond, func() error {
		body, err := r.in(region).request("GET", "/admin/v2/persistent/"+r.topic+"/stats")
		var stats riskStats
		if err = cmp.Or(err, json.Unmarshal([]byte(body), &stats)); err != nil {
			return err
		}
		return test(stats)
	})
}

func (r *replicatedSubscription) awaitAtRisk(region string, messages int64) {
	r.t.Helper()
	r.awaitStats(region, func(s riskStats) error {
		return equal("messages at risk in "+region, *cmp.Or(s.OnlyHere.BacklogMessages, new(int64(-1))), messages)
	})
}

func (r *replicatedSubscription) awaitTrimmed(region string) {
	r.t.Helper()
	r.awaitStats(region, func(s riskStats) error { return equal(region+" has trimmed "+r.topic, s.StorageSize < 200_000, true) })
}

// awaitCaughtUp waits until a region knows that all of its peers have all that it has.
func (r *replicatedSubscription) awaitCaughtUp(region string, messages int64) {
	r.t.Helper()
	r.awaitStats(region, func(s riskStats) error {
		err := equal("messages in "+region, s.MsgInCounter, messages)
		for peer, lag := range s.Replication {
			err = cmp.Or(err, equal("entries for "+peer, lag.ReplicationBacklog+lag.RelayBacklog, 0))
		}
		return err
	})
}

// local attaches to a subscription that is not replicated.
func (r *replicatedSubscription) local(region string) pulsar.Consumer {
	return r.in(region).consumer(pulsar.ConsumerOptions{
		Topic: r.topic, SubscriptionName: "local", SubscriptionInitialPosition: pulsar.SubscriptionPositionEarliest,
	})
}

func (r *replicatedSubscription) consumeLocally(region string, count int) {
	r.t.Helper()
	consumer := r.local(region)
	r.take(consumer, count)
	consumer.Close()
}

// awaitHousekeeping returns once a region has trimmed what it would by now: it has done so with a topic that has no peers.
func (d *deployment) awaitHousekeeping(t *testing.T, region string) {
	witness := d.replicatedSubscription(t, "witness", pulsar.Exclusive)
	d.in(region).adminCommand("topics create " + witness.topic)
	check(t, d.in(region).topicPolicies(false).SetReplicationClusters(t.Context(), topicName(t, witness.topic), []string{region}))
	witness.send(region, span(0, 300), padded)
	witness.consumeLocally(region, 300)
	witness.awaitTrimmed(region)
}

func TestSubscriptionsOfACutOffRegionGetTheirMessagesInTheOthers(t *testing.T) {
	t.Parallel()
	d := upWith(t, smallLedgers)
	made, sought := d.replicatedSubscription(t, "made", pulsar.Exclusive), d.replicatedSubscription(t, "sought", pulsar.Exclusive)
	grown, ended := d.replicatedSubscription(t, "grown", pulsar.Exclusive), d.replicatedSubscription(t, "ended", pulsar.Exclusive)
	added := func(r *replicatedSubscription) *replicatedSubscription {
		return d.replicatedSubscription(t, r.topic[len("public/global/"):]+"-partition-1", r.mode)
	}
	for _, r := range []*replicatedSubscription{grown, ended} {
		check(t, d.in(west).admin().Topics().Create(topicName(t, r.topic), 1))
		d.in(eu).awaitPartitions(r.topic, 1)
	}
	ended.subscribe(west).Close()
	d.replicatedSubscription(t, "ended-partition-0", ended.mode).awaitSynced(west, eu)

	sought.local(west).Close()
	consumer := sought.subscribe(west)
	for _, r := range []*replicatedSubscription{made, sought} {
		r.send(west, span(0, 1000), padded)
		for _, region := range regions {
			r.awaitCaughtUp(region, 1000)
		}
	}
	sought.expect(west, consumer, span(0, 1000), 0)
	consumer.Close()
	sought.awaitBacklog(eu, 0)

	d.fault("cut", west, eu)
	d.fault("cut", west, south)
	made.subscribe(west).Close()
	d.in(west).adminCommand("topics reset-cursor " + sought.topic + " -s " + subscription + " --messageId earliest")
	grown.subscribe(west).Close()
	check(t, d.in(west).admin().Subscriptions().Delete(topicName(t, ended.topic), subscription))

	made.consumeLocally(eu, 1000)
	for _, r := range []*replicatedSubscription{grown, ended} {
		check(t, d.in(eu).admin().Topics().Update(topicName(t, r.topic), 2))
	}
	added(ended).awaitSynced(eu, south)
	added(grown).send(eu, span(0, 10))
	d.awaitHousekeeping(t, eu)

	d.fault("heal")
	for _, r := range []*replicatedSubscription{made, sought} {
		r.awaitSynced(west, eu)
	}
	d.replicatedSubscription(t, "grown-partition-0", grown.mode).awaitSynced(west, eu)
	d.replicatedSubscription(t, "ended-partition-0", ended.mode).await(eu, func(s *roamingStats) error { return equal("it is gone", s == nil, true) })
	d.fault("kill", west)

	together(t, map[string]func(*testing.T){
		"made from the earliest": func(t *testing.T) {
			r := d.replicatedSubscription(t, "made", pulsar.Exclusive)
			r.awaitBacklog(eu, 1000)
			r.expect(eu, r.subscribe(eu), span(0, 1000), 0)
		},
		"sought back": func(t *testing.T) {
			r := d.replicatedSubscription(t, "sought", pulsar.Exclusive)
			r.awaitBacklog(eu, 1000)
			r.expect(eu, r.subscribe(eu), span(0, 1000), 0)
		},
		"made before a partition was added": func(t *testing.T) {
			r := d.replicatedSubscription(t, "grown-partition-1", pulsar.Exclusive)
			r.awaitSynced(eu, south)
			r.expect(south, r.subscribe(south), span(0, 10), 0)
		},
		"ended before a partition was added": func(t *testing.T) {
			for _, region := range []string{eu, south} {
				d.replicatedSubscription(t, "ended-partition-1", pulsar.Exclusive).await(region, func(s *roamingStats) error {
					return equal("it is gone in "+region, s == nil, true)
				})
			}
		},
		"a dead region holds up no receipt": func(t *testing.T) {
			r := d.replicatedSubscription(t, "receipts", pulsar.Exclusive)
			d.in(eu).adminCommand("topics create " + r.topic)
			d.in(eu).adminCommand("topicPolicies set-remote-acks " + r.topic + " --regions 1")
			for i := range 3 {
				r.in(eu).consumer(pulsar.ConsumerOptions{Topic: r.topic, SubscriptionName: fmt.Sprint("s", i), ReplicateSubscriptionState: true})
				r.send(eu, span(0, 10))
			}
		},
	})

	// Once the last region is done with the messages, all release them.
	d.fault("start", west)
	for _, region := range regions {
		made.awaitTrimmed(region)
	}
}

func TestAddedPartitionsGetAReplicatedSubscriptionOnWhicheverNodeOwnsThem(t *testing.T) {
	t.Parallel()
	d := up(t, "--regions", west+","+eu, "--nodes", "3")
	r := d.replicatedSubscription(t, "spread", pulsar.Shared)
	r.nodes = map[string]node{west: d.cluster(west)[0]}
	check(t, r.in(west).admin().Topics().Create(topicName(t, r.topic), 1))
	r.subscribe(west).Close()
	check(t, r.in(west).admin().Topics().Update(topicName(t, r.topic), 8))
	for i := range 8 {
		r.topic = fmt.Sprint("public/global/spread-partition-", i)
		r.awaitSynced(west, eu)
	}
}

func TestAtRiskCountsAllThatLosingTheRegionWouldLose(t *testing.T) {
	t.Parallel()
	d := upWith(t, smallLedgers)
	d.fault("cut", west, south)
	d.fault("cut", eu, south)
	listed := d.replicatedSubscription(t, "listed", pulsar.Shared)
	together(t, map[string]func(*testing.T){
		"a replication list": func(t *testing.T) {
			r := d.replicatedSubscription(t, "listed", pulsar.Shared)
			r.send(west, span(0, 40), addressedTo(south))
			r.send(west, span(40, 45), addressedTo(eu))
			r.send(west, span(45, 50))
			r.awaitCopies(west, eu)
			r.awaitAtRisk(west, 40)
			r.awaitAtRisk(eu, 0)
		},
		"local messages and subscriptions": func(t *testing.T) {
			r := d.replicatedSubscription(t, "local", pulsar.Shared)
			r.batched = true
			consumer := r.subscribe(west)
			r.local(west).Close()
			r.send(west, span(0, 700), func(m *pulsar.ProducerMessage) { m.DisableReplication = true })
			r.awaitAtRisk(west, 700)
			r.awaitStats(west, func(s riskStats) error {
				peer := s.Subscriptions[subscription].AckSync[eu]
				return cmp.Or(equal("synced", peer.Synced, false), equal("subscriptions only here", s.SubscriptionsOnlyHere, 1),
					equal("the backlog that eu lacks", peer.MissingBacklog, s.BacklogOnlyHere))
			})
			r.expect(west, consumer, span(0, 700), 0)
			r.awaitSynced(west, eu)
			r.consumeLocally(west, 700)
			r.awaitAtRisk(west, 0)
		},
		"a backlog that the peer has trimmed": func(t *testing.T) {
			r := d.replicatedSubscription(t, "trimmed", pulsar.Shared)
			d.in(west).adminCommand("topics create " + r.topic)
			check(t, d.in(west).topicPolicies(true).SetReplicationClusters(t.Context(), topicName(t, r.topic), []string{west, eu}))
			r.send(west, span(0, 300), padded)
			r.awaitCaughtUp(eu, 300)
			r.awaitAtRisk(west, 0)
			check(t, d.in(eu).topicPolicies(false).SetRetention(t.Context(), topicName(t, r.topic), utils.NewRetentionPolicies(0, 0)))
			r.awaitTrimmed(eu)
			consumer := r.subscribe(west)
			r.awaitStats(west, func(s riskStats) error {
				peer := s.Subscriptions[subscription].AckSync[eu]
				if peer.LostBacklog < 150 {
					return fmt.Errorf("eu is said to have lost %d entries of the backlog", peer.LostBacklog)
				}
				return cmp.Or(equal("synced", peer.Synced, false), equal("at risk", *cmp.Or(s.OnlyHere.BacklogMessages, new(int64)), peer.LostBacklog))
			})
			check(t, contains("status", r.in(west).command("status", "").stdout, eu+" has dropped"))
			r.expect(west, consumer, span(0, 300), 0)
			r.awaitSynced(west, eu)
			r.awaitAtRisk(west, 0)
		},
	})
	check(t, contains("status", d.in(west).command("status", "").stdout, "In no other region yet: 40 messages"))
	d.fault("kill", west)
	d.fault("start", west)
	listed.awaitAtRisk(west, 40)
	d.fault("heal")
	listed.awaitAtRisk(west, 0)
}

func TestARebuiltRegionKeepsToItsFormerListsAndSkipsNothing(t *testing.T) {
	t.Parallel()
	d := up(t)
	private, listed := d.replicatedSubscription(t, "private", pulsar.Exclusive), d.replicatedSubscription(t, "listed", pulsar.Exclusive)
	d.in(west).adminCommand("topics create " + private.topic)
	check(t, d.in(west).topicPolicies(false).SetReplicationClusters(t.Context(), topicName(t, private.topic), []string{west, eu}))
	private.send(west, span(0, 10))
	private.awaitCopies(west, eu)
	d.fault("kill", eu) // the relay, as soon as it has the messages
	d.fault("start", eu)
	listed.send(west, span(0, 5), addressedTo(south))
	listed.send(west, span(5, 6))
	listed.awaitCopies(west, eu)
	listed.awaitCopies(west, south)

	// Only the region that is away has the first five now.
	d.fault("kill", south)
	d.fault("kill", west)
	d.fault("wipe", west)
	d.fault("start", west)
	private.awaitStats(west, func(s riskStats) error { return equal("messages refilled", s.MsgInCounter, 10) })
	listed.awaitStats(west, func(s riskStats) error {
		return contains("what is missing", s.Replication[south].Missing, "entry 1 of")
	})
	d.fault("start", south)
	listed.expect(west, listed.subscribe(west), span(0, 6), 0)

	private.send(west, span(10, 11))
	private.awaitCaughtUp(west, 11)
	private.awaitCaughtUp(eu, 1) // it counts from its start
	private.awaitStats(south, func(s riskStats) error {
		return errors.Join(equal("messages in south", s.MsgInCounter, 1), equal("skipped", s.ReplicationSkipped, 0))
	})
	private.expect(south, private.subscribe(south), []int{10}, 0)
}
