package broker_test

import (
	"errors"
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"

	"github.com/geminga-mq/geminga/broker"
	"github.com/geminga-mq/geminga/broker/internal/stats"
	"github.com/geminga-mq/geminga/cluster/regiontest"
	"github.com/geminga-mq/geminga/policy"
	"github.com/geminga-mq/geminga/storage"
)

// moment returns a time that is after every entry so far, and no later than any to come.
func moment(t *testing.T) time.Time {
	next := time.Now().Truncate(time.Millisecond).Add(time.Millisecond)
	regiontest.Eventually(t, "the clock has moved on", func() bool { return time.Now().After(next) })
	return next
}

func TestTimeToLiveDropsOnlyWhatIsOldAndCountsIt(t *testing.T) {
	g := startPolicyBroker(t)
	g.setPolicies(policy.Policies{MaxUnackedPerConsumer: new(3), Retention: &policy.Retention{Minutes: -1, Megabytes: -1}})
	g.idleSubscription("t")
	stuck := g.consumer(pulsar.ConsumerOptions{Topic: "t", SubscriptionName: "stuck", Type: pulsar.Shared, AckWithResponse: true})
	old := kilobytes(50)
	g.publish("t", old...)
	check(t, stuck.Ack(g.expect(stuck, old[:3]...)[1]))
	reader := must(g.client.CreateReader(pulsar.ReaderOptions{Topic: "t", StartMessageID: pulsar.EarliestMessageID(), ReceiverQueueSize: 1}))
	defer reader.Close()
	boundary := moment(t)
	g.publish("t", "young")

	g.setPolicies(policy.Policies{MessageTTL: new(time.Hour)}, "t")
	g.server.CheckPoliciesAt(t.Context(), boundary.Add(time.Hour))
	g.expect(stuck, "young")
	g.expect(g.consumer(pulsar.ConsumerOptions{Topic: "t"}), "young")
	same(t, g.rest(reader), append(old, "young"))
	subs := g.stats("t").Subscriptions
	if idle, stuck := subs["s"], subs["stuck"]; idle.TotalMsgExpired != 50 || idle.LastExpireTimestamp == 0 || stuck.TotalMsgExpired != 49 || stuck.UnAckedMessages != 1 {
		t.Errorf("the stats are %+v", subs)
	}
}

func TestTenantsTimeToLiveHoldsUnlessTheNamespaceHasItsOwn(t *testing.T) {
	g := startPolicyBroker(t)
	g.idleSubscription("t")
	g.publish("t", "old")
	g.limitTenant(policy.DefaultTTL, 1)
	g.await("the message has expired", "t", func(s stats.Topic) bool { return s.Subscriptions["s"].TotalMsgExpired == 1 })

	g.setPolicies(policy.Policies{MessageTTL: new(time.Duration)}, "t")
	g.publish("t", "kept")
	g.checkAfter(time.Hour)
	g.expect(g.consumer(pulsar.ConsumerOptions{Topic: "t"}), "kept")
}

func TestBacklogQuotaStopsProducersUntilThereIsRoom(t *testing.T) {
	quotas := map[string]func(policy.QuotaAction) policy.Policies{
		"destination_storage": func(action policy.QuotaAction) policy.Policies {
			return policy.Policies{BacklogSize: &policy.BacklogQuota{Size: 5000, Action: action}}
		},
		"message_age": func(action policy.QuotaAction) policy.Policies {
			return policy.Policies{BacklogAge: &policy.BacklogQuota{Age: time.Second, Action: action}}
		},
	}
	codes := map[policy.QuotaAction]string{
		policy.HoldProducers: "ProducerBlockedQuotaExceededError", policy.RefuseProducers: "ProducerBlockedQuotaExceededException",
	}
	for kind, quota := range quotas {
		for action, code := range codes {
			t.Run(kind+"/"+string(action), func(t *testing.T) {
				g, log := startPolicyBroker(t).withClientLog()
				consumer, producer := g.consumer(pulsar.ConsumerOptions{Topic: "t"}), g.promptProducer("t")
				g.sendAll(producer, kilobytes(6))
				g.setPolicies(quota(action))
				log.await(logsRefusal)
				refused(t, g.producerRefusal("t"), code, "backlogQuota", kind)

				late := g.sendLater(producer, "late")
				log.await(logsKeeping)
				if action == policy.RefuseProducers {
					if err := g.outcome(late); !errors.Is(err, pulsar.ErrProducerBlockedQuotaExceeded) {
						t.Fatalf("the send ended with %v", err)
					}
				}
				if backlog := g.inspect("t").Subscriptions["s"].MsgBacklog; backlog != 6 {
					t.Fatalf("the backlog is %d", backlog)
				}
				g.drain(consumer, kilobytes(6)...)
				if action == policy.RefuseProducers {
					log.await(logsReturn)
					late = g.sendLater(producer, "late")
				}
				check(t, g.outcome(late))
				g.expect(consumer, "late")
			})
		}
	}
}

func TestAQuotaBySizeDoesNotWaitForARoundOfChecks(t *testing.T) {
	g := policyBroker{startRegion(t, func(o *broker.Options) { o.SetPolicyInterval(time.Hour) })}
	g.setPolicies(policy.Policies{BacklogSize: &policy.BacklogQuota{Size: 5000, Action: policy.HoldProducers}})
	g.idleSubscription("t")
	producer := g.promptProducer("t")
	g.sendAll(producer, kilobytes(5))
	g.await("the producer is closed", "t", func(s stats.Topic) bool { return len(s.Publishers) == 0 })
}

func TestEvictionKeepsTheNewest(t *testing.T) {
	g := startPolicyBroker(t)
	g.idleSubscription("t")
	payloads := kilobytes(40)
	g.publish("t", payloads[:35]...)
	boundary := moment(t)
	g.publish("t", payloads[35:]...)

	g.setPolicies(policy.Policies{BacklogSize: &policy.BacklogQuota{Size: 10_000, Action: policy.EvictBacklog}}, "t")
	g.checkAfter(0)
	if s := g.inspect("t").Subscriptions["s"]; s.MsgBacklog != 8 || s.TotalMsgEvicted != 32 || s.TotalMsgExpired != 0 {
		t.Fatalf("by size, the stats are %+v", s)
	}
	g.setPolicies(policy.Policies{BacklogAge: &policy.BacklogQuota{Age: time.Hour, Action: policy.EvictBacklog}}, "t")
	g.server.CheckPoliciesAt(t.Context(), boundary.Add(time.Hour))
	g.publish("t", "welcome")
	g.expect(g.consumer(pulsar.ConsumerOptions{Topic: "t"}), append(payloads[35:], "welcome")...)
}

// refuseCopies has a topic refuse copies, by a quota of one byte that a local message exceeds.
func (g policyBroker) refuseCopies(name string) {
	g.t.Helper()
	g.idleSubscription(name)
	_, err := g.promptProducer(name).Send(g.t.Context(), &pulsar.ProducerMessage{Payload: []byte("local"), DisableReplication: true})
	check(g.t, err)
	g.setTopicPolicy(name, "backlogQuota", `{"limitSize": 1, "policy": "producer_request_hold"}`)
}

func (g policyBroker) awaitRefusalBy(peer, name string) {
	g.t.Helper()
	g.await("the peer refuses", name, func(s stats.Topic) bool { return strings.Contains(s.Replication[peer].Waiting, "quota exceeded") })
}

func TestReplicationResumesOnceThePeersQuotaClears(t *testing.T) {
	for _, action := range []policy.QuotaAction{policy.HoldProducers, policy.RefuseProducers} {
		t.Run(string(action), func(t *testing.T) {
			regions := startPolicyRegions(t, "a", "b")
			a, b := regions[0], regions[1]
			b.idleSubscription("t")
			b.setTopicPolicy("t", "backlogQuota", fmt.Sprintf(`{"limitSize": 20000, "policy": %q}`, action))
			producer, payloads := a.promptProducer("t"), kilobytes(200)
			a.sendAll(producer, payloads[:25])
			b.await("the quota is full", "t", func(s stats.Topic) bool { return s.BacklogSize > 20_000 })
			a.sendAll(producer, payloads[25:])
			a.awaitRefusalBy("b", "t")
			if peer := a.inspect("t").Replication["b"]; peer.ReplicationBacklog < 175 || peer.Connected {
				t.Fatalf("while it is refused, the sender shows %+v", peer)
			}

			consumer := b.consumer(pulsar.ConsumerOptions{Topic: "t"})
			b.drain(consumer, payloads...)
			a.sendAll(producer, []string{"last"})
			b.drain(consumer, "last")
			a.await("the stream has caught up", "t", func(s stats.Topic) bool {
				return s.Replication["b"].Connected && s.Replication["b"].ReplicationBacklog == 0
			})
		})
	}
}

func TestARegionWithNoClientsBuildsNoBacklog(t *testing.T) {
	// With no subscription, a ledger is kept a while for a consumer that starts late.
	regions := startTunedRegions(t, func(o *storage.Options) { o.UnsubscribedRetention = time.Second }, "a", "b")
	a, b := regions[0], regions[1]
	for _, g := range regions {
		g.setPolicies(policy.Policies{InactiveTopics: &policy.InactiveTopics{Delete: true, CaughtUp: true, After: time.Second}})
	}
	consumer, payloads := a.consumer(pulsar.ConsumerOptions{Topic: "t"}), kilobytes(200)
	a.sendAll(a.promptProducer("t"), payloads)
	a.drain(consumer, payloads...)
	regiontest.Eventually(t, "the passive region has the topic", func() bool { return b.holdsTopic("t") })
	b.await("every copy has arrived", "t", func(s stats.Topic) bool {
		if backlog := s.Replication["a"].ReplicationBacklog; backlog != 0 {
			t.Fatalf("the passive region has %d entries to send", backlog)
		}
		return s.Replication["a"].MsgInCount == 200
	})
	b.await("the copies are released", "t", func(s stats.Topic) bool { return s.StorageSize < 2*smallLedger })
	b.checkAfter(24 * time.Hour)
	if peer := b.inspect("t").Replication["a"]; !peer.Connected || peer.MsgInCount != 200 {
		t.Fatalf("after a day with no clients, the passive region shows %+v", peer)
	}
	b.publish("t", "late")
	a.expect(consumer, "late")
}

func TestWhatExpiresBeforeItIsCopiedIsCountedAsSkipped(t *testing.T) {
	regions := startPolicyRegions(t, "a", "b")
	a, b := regions[0], regions[1]
	b.refuseCopies("t")
	a.publish("t", numbered(10)...)
	boundary := moment(t)
	a.publish("t", "young")
	a.awaitRefusalBy("b", "t")
	a.setTopicPolicy("t", "messageTTL?messageTTL=3600", "")
	a.server.CheckPoliciesAt(t.Context(), boundary.Add(time.Hour))

	b.drain(b.consumer(pulsar.ConsumerOptions{Topic: "t"}), "local", "young")
	if skipped := b.inspect("t").Replication["a"].Skipped; skipped != 10 {
		t.Errorf("%d entries are counted as skipped", skipped)
	}
}

func TestOldCopiesDoNotTakeYoungerMessagesWithThem(t *testing.T) {
	regions := startPolicyRegions(t, "a", "b")
	a, b := regions[0], regions[1]
	b.refuseCopies("t")
	a.publish("t", numbered(30)...)
	boundary := moment(t)
	// A crawling stream lets a message of the other region in among the copies.
	a.setTopicPolicy("t", "replicatorDispatchRate", `{"dispatchThrottlingRateInMsg": 1, "ratePeriodInSecond": 86400}`)
	b.http(http.MethodDelete, topics+"t/backlogQuota")
	b.await("one copy has arrived", "t", func(s stats.Topic) bool { return s.Replication["a"].MsgInCount == 1 })
	b.publish("t", "young")
	a.http(http.MethodDelete, topics+"t/replicatorDispatchRate")
	b.await("every copy has arrived", "t", func(s stats.Topic) bool { return s.Replication["a"].MsgInCount == 30 })

	b.setTopicPolicy("t", "messageTTL?messageTTL=3600", "")
	b.server.CheckPoliciesAt(t.Context(), boundary.Add(time.Hour))
	b.expect(b.consumer(pulsar.ConsumerOptions{Topic: "t"}), "young")
}

// Were it otherwise, two regions that are full of entries for each other would wait for ever.
func TestWhatARegionHasYetToSendStopsItsProducersButNotItsPeers(t *testing.T) {
	regions := startPolicyRegions(t, "a", "b")
	a, b := regions[0], regions[1]
	producer := a.promptProducer("t")
	a.setTopicPolicy("t", "replicatorDispatchRate", `{"dispatchThrottlingRateInMsg": 1, "ratePeriodInSecond": 86400}`)
	a.sendAll(producer, kilobytes(50))

	a.setTopicPolicy("t", "backlogQuota", `{"limitSize": 20000, "policy": "producer_request_hold"}`)
	refused(t, a.producerRefusal("t"), "backlogQuota")
	a.limitTenant(policy.StorageQuota, 20_000)
	regiontest.Eventually(t, "the tenant is over its quota", func() bool {
		return strings.Contains(a.rawProducerRefusal("t"), "storageQuota")
	})
	b.publish("t", "from b")
	a.await("the copy has arrived", "t", func(s stats.Topic) bool { return s.Replication["b"].MsgInCount == 1 })
}

func TestAStorageQuotaMakesPeersWait(t *testing.T) {
	regions := startPolicyRegions(t, "a", "b")
	a, b := regions[0], regions[1]
	consumer := b.consumer(pulsar.ConsumerOptions{Topic: "t"})
	_, err := b.promptProducer("hoard").Send(t.Context(), &pulsar.ProducerMessage{Payload: make([]byte, 30_000), DisableReplication: true})
	check(t, err)
	b.limitTenant(policy.StorageQuota, 20_000)
	b.await("the producer is closed", "hoard", func(s stats.Topic) bool { return len(s.Publishers) == 0 })
	a.publish("t", "m")
	a.awaitRefusalBy("b", "t")
	b.http(http.MethodDelete, topics+"hoard?force=true")
	b.expect(consumer, "m")
}
