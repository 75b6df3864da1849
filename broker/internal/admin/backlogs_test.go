package admin_test

import (
	"encoding/json"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"

	"github.com/geminga-mq/geminga/cluster/regiontest"
)

// sendBatches sends an entry for each size, with that many messages, and returns the entries' ids.
func (r *region) sendBatches(topic string, sizes ...int) (ids []pulsar.MessageID) {
	r.t.Helper()
	producer, err := r.client().CreateProducer(pulsar.ProducerOptions{Topic: topic, BatchingMaxPublishDelay: time.Hour})
	must(r.t, err)
	defer producer.Close()
	for _, size := range sizes {
		sent := make(chan pulsar.MessageID, size)
		for range size {
			producer.SendAsync(r.t.Context(), &pulsar.ProducerMessage{Payload: []byte("hello")}, func(id pulsar.MessageID, _ *pulsar.ProducerMessage, _ error) { sent <- id })
		}
		must(r.t, producer.FlushWithCtx(r.t.Context()))
		ids = append(ids, <-sent)
	}
	return ids
}

func idBody(id pulsar.MessageID) string {
	return fmt.Sprintf(`"ledgerId":%d,"entryId":%d`, id.LedgerID(), id.EntryID())
}

// answerOf decodes the answer to a request that must succeed.
func answerOf[T any](r *region, request, body string) (answer T) {
	r.t.Helper()
	status, text := r.call(request, body)
	if err := json.Unmarshal([]byte(text), &answer); err != nil || status != http.StatusOK {
		r.t.Fatalf("%s: %d %s", request, status, text)
	}
	return answer
}

type backlogStats struct {
	BacklogSize, StorageSize, EarliestMsgPublishTimeInBacklogs, OldestBacklogMessageAgeSeconds int64
	OldestBacklogMessageSubscriptionName                                                       string
	Subscriptions                                                                              map[string]struct {
		BacklogSize, EarliestMsgPublishTimeInBacklog, NonContiguousDeletedMessagesRanges int64
		DispatchThrottledMsgEventsBySubscriptionLimit                                    int64
	}
}

// measuresBacklogs asks each of some nodes about a topic, of which the first makes every change.
func measuresBacklogs(t *testing.T, nodes ...*region) {
	r := nodes[0]
	r.do("PUT "+orders+"/subscription/audit", `"earliest"`)
	ids := r.sendBatches("acme/shop/orders", 2, 3, 1, 4)
	r.do("PUT "+orders+"/subscription/live", `"latest"`)
	consumer, err := r.client().Subscribe(pulsar.ConsumerOptions{Topic: "acme/shop/orders", SubscriptionName: "audit", Type: pulsar.Shared, AckWithResponse: true})
	must(t, err)
	var published int64
	for i := range 6 { // the first entry and the third
		message, err := consumer.Receive(t.Context())
		must(t, err)
		if i < 2 || i == 5 {
			must(t, consumer.Ack(message))
		} else {
			published = message.PublishTime().UnixMilli()
		}
	}
	consumer.Close()
	r.do("PUT "+orders+"/unload", "")

	for _, r := range nodes {
		const analyze = "POST " + orders + "/subscription/audit/analyzeBacklog"
		r.expect(analyze, "", http.StatusOK, fmt.Sprintf(`"firstMessageId":"%d:%d","lastMessageId":"%d:%d","markerMessages":0,"messages":7`,
			ids[1].LedgerID(), ids[1].EntryID(), ids[3].LedgerID(), ids[3].EntryID()))
		r.expect(analyze, "{"+idBody(ids[2])+"}", http.StatusOK, `"entries":1,`)
		r.expect(analyze, `{"excluded":true,`+idBody(ids[1])+"}", http.StatusOK, `"entries":1,`)
		r.do("PUT "+orders+"/subscription/from-a-batch", `{"batchIndex":1,`+idBody(ids[3])+"}")
		r.expect("POST "+orders+"/subscription/from-a-batch/analyzeBacklog", "", http.StatusOK, `"entries":1,`)
		r.do("DELETE "+orders+"/subscription/from-a-batch", "")
		r.expect("POST "+orders+"/subscription/none/analyzeBacklog", "", http.StatusNotFound, "no subscription")
		r.expect("GET "+orders+"/backlog", "", http.StatusOK, `"messageBacklog":2,`)

		s := answerOf[backlogStats](r, "GET "+orders+"/stats?getEarliestTimeInBacklog=true&subscriptionBacklogSize=false", "")
		audit, live := s.Subscriptions["audit"], s.Subscriptions["live"]
		if s.EarliestMsgPublishTimeInBacklogs != published || audit.EarliestMsgPublishTimeInBacklog != published || live.EarliestMsgPublishTimeInBacklog != -1 ||
			s.OldestBacklogMessageSubscriptionName != "audit" || s.OldestBacklogMessageAgeSeconds < 0 || audit.BacklogSize != -1 || audit.NonContiguousDeletedMessagesRanges != 1 {
			t.Errorf("with a backlog from %d on: %+v", published, s)
		}
		for body, want := range map[string]int64{`"ledgerId":-1,"entryId":-1`: s.StorageSize, idBody(ids[0]): s.BacklogSize, idBody(ids[3]): 0} {
			if got := answerOf[int64](r, "PUT "+orders+"/backlogSize", "{"+body+"}"); got != want {
				t.Errorf("after %s come %d bytes, want %d", body, got, want)
			}
		}
		for index, entry := range []int{0, 0, 1, 1, 1, 2, 3, 3, 3, 3} {
			r.expect(fmt.Sprint("GET ", orders, "/getMessageIdByIndex?index=", index), "", http.StatusOK, idBody(ids[entry]))
		}
		r.expect("GET "+orders+"/getMessageIdByIndex?index=10", "", http.StatusNotFound, "no message")
		r.expect("GET "+orders+"/internalStats?metadata=true", "", http.StatusOK, `writeQuorum=`)
		r.do("PUT "+orders+"/subscription/audit/properties", `{"by":"`+r.self.Name+`"}`)
		r.expect("GET "+orders+"/subscription/audit/properties", "", http.StatusOK, `{"by":"`+r.self.Name+`"}`)
		r.expect("POST "+orders+"/trim", "", http.StatusOK, "")
	}
}

func TestBacklogsAreMeasuredThroughAnyNode(t *testing.T) {
	t.Parallel()
	measuresBacklogs(t, startSeveral(t)...)
}

func TestBacklogsOfAReplicatedTopicAreMeasured(t *testing.T) {
	t.Parallel()
	p := startPair(t)
	p.replicate()
	measuresBacklogs(t, p.a)

	p.a.do("POST "+orders+"/subscription/audit/replicatedSubscriptionStatus", "true")
	p.b.await("GET "+orders+"/subscription/audit/properties", http.StatusOK, `"by"`)
	p.a.awaitCopied("orders")
	p.b.expect("POST "+orders+"/subscription/audit/analyzeBacklog", "", http.StatusOK, `"messages":7`)
	p.b.do("PUT "+orders+"/subscription/audit/properties", `{"owner":"b"}`)
	p.a.await("GET "+orders+"/subscription/audit/properties", http.StatusOK, `{"owner":"b"}`)
}

func TestOperationsOnTopicsHaveTheirEffect(t *testing.T) {
	t.Parallel()
	node := start(t, "a")
	for name, test := range map[string]func(t *testing.T, r *region, topic, path string){
		"trim": func(t *testing.T, r *region, topic, path string) {
			r.do("PUT "+path+"/subscription/audit", "")
			r.sendBatches(topic, 2, 1)
			r.do("POST "+path+"/trim", "")
			r.expect("GET "+path+"/internalStats", "", http.StatusOK, `"numberOfEntries":2`)
			r.do("POST "+path+"/subscription/audit/skip_all", "")
			r.do("POST "+path+"/trim", "")
			r.expect("GET "+path+"/internalStats", "", http.StatusOK, `"numberOfEntries":0`)
			r.do("PUT "+path+"/unload", "")
			ids := r.sendBatches(topic, 1)
			r.expect("GET "+path+"/getMessageIdByIndex?index=2", "", http.StatusOK, `"ledgerId":-1`)
			r.expect("GET "+path+"/getMessageIdByIndex?index=3", "", http.StatusOK, idBody(ids[0]))
		},
		"long-analysis": func(t *testing.T, r *region, topic, path string) {
			r.do("PUT "+path+"/subscription/audit", "")
			producer, err := r.client().CreateProducer(pulsar.ProducerOptions{Topic: topic, DisableBatching: true})
			must(t, err)
			defer producer.Close()
			for range 10_001 {
				producer.SendAsync(t.Context(), &pulsar.ProducerMessage{}, func(pulsar.MessageID, *pulsar.ProducerMessage, error) {})
			}
			last, err := producer.Send(t.Context(), &pulsar.ProducerMessage{})
			must(t, err)
			r.expect("GET "+path+"/getMessageIdByIndex?index=10001", "", http.StatusOK, idBody(last))
			var entries, rounds int64
			for body, more := "", true; more; rounds++ {
				a := answerOf[struct {
					Entries       int64
					Aborted       bool
					LastMessageID string
				}](r, "POST "+path+"/subscription/audit/analyzeBacklog", body)
				var ledger, entry int64
				_, err := fmt.Sscanf(a.LastMessageID, "%d:%d", &ledger, &entry)
				must(t, err)
				entries, more, body = entries+a.Entries, a.Aborted, fmt.Sprintf(`{"ledgerId":%d,"entryId":%d}`, ledger, entry+1)
			}
			if entries != 10_002 || rounds < 2 {
				t.Errorf("%d analyses found %d entries", rounds, entries)
			}
		},
		"partitions": func(t *testing.T, r *region, topic, path string) {
			r.do("PUT "+path+"/partitions", `{"partitions":2,"properties":{"owner":"a,b"}}`)
			r.expect("GET "+path+"/partitions", "", http.StatusOK, `"properties":{"owner":"a,b"}`)
			r.expect("GET "+shopTopics+"?properties=owner%3Da%252Cb", "", http.StatusOK, `["persistent://`+topic+`-partition-0","persistent://`+topic+`-partition-1"]`)
			loaded := func() int {
				_, all := r.call("GET /admin/v2/broker-stats/topics", "")
				return strings.Count(all, topic+"-partition-")
			}
			before := loaded()
			r.do("POST "+path+"/createMissedPartitions", "")
			if after := loaded(); before != 0 || after != 2 {
				t.Errorf("it had %d partitions, and now has %d", before, after)
			}
			r.do("PUT "+path+"/subscription/audit", `{"ledgerId":-1,"entryId":-1,"properties":{"a":"1"}}`)
			r.expect("GET "+path+"-partition-1/subscription/audit/properties", "", http.StatusOK, `{"a":"1"}`)
			r.expect("PUT "+path+"/subscription/audit/properties", `{"b":"`+strings.Repeat("2", 17<<10)+`"}`, http.StatusPreconditionFailed, "limits")
			r.do("PUT "+path+"/subscription/audit/properties", `{"b":"2"}`)
			r.do("PUT "+path+"/unload", "")
			r.expect("GET "+path+"/subscription/audit/properties", "", http.StatusOK, `{"b":"2"}`)

			r.say(topic+"-partition-1", "late")
			s := answerOf[backlogStats](r, "GET "+path+"/partitioned-stats?getEarliestTimeInBacklog=true", "")
			if want := r.messages(topic + "-partition-1")[0].PublishTime().UnixMilli(); s.EarliestMsgPublishTimeInBacklogs != want || s.Subscriptions["audit"].EarliestMsgPublishTimeInBacklog != want {
				t.Errorf("with a backlog from %d on: %+v", want, s)
			}
			r.expect("GET "+path+"/backlog", "", http.StatusOK, `"messageBacklog":1,`)
			r.expect("PUT "+path+"/backlogSize", "{}", http.StatusMethodNotAllowed, "name one")
			r.expect("DELETE "+path+"-partition-0/partitions", "", http.StatusPreconditionFailed, "-partition-")
		},
		"plain": func(t *testing.T, r *region, topic, path string) {
			r.expect("PUT "+path, `{"PULSAR.SHADOW_SOURCE":"other"}`, http.StatusNotImplemented, "shadow")
			r.expect("DELETE "+path+"/partitions", "", http.StatusNotFound, "not found")
			r.do("PUT "+path, "")
			r.expect("DELETE "+path+"/partitions", "", http.StatusConflict, "please call delete")
			r.expect("POST "+path+"/createMissedPartitions", "", http.StatusNotFound, "no partitioned topic")
			r.expect("POST "+path+"/entryFilters", `{"entryFilterNames":"jms"}`, http.StatusBadRequest, "no entry filter")
			own, err := r.Topics().GetBundleRange(topicName(t, topic))
			must(t, err)
			boundaries := answerOf[struct{ Boundaries []string }](r, "GET "+shop+"/bundles", "").Boundaries
			for i, high := range boundaries[1:] {
				bundle := boundaries[i] + "_" + high
				if listed := answerOf[[]string](r, "GET "+shopTopics+"?bundle="+bundle, ""); slices.Contains(listed, "persistent://"+topic) != (bundle == own) {
					t.Errorf("the topic is in %s, and %s has %q", own, bundle, listed)
				}
			}
		},
		"types": func(t *testing.T, r *region, topic, path string) {
			subscribe := func(kind pulsar.SubscriptionType) error {
				consumer, err := r.client().Subscribe(pulsar.ConsumerOptions{Topic: topic, SubscriptionName: fmt.Sprint(kind), Type: kind})
				if err == nil {
					consumer.Close()
				}
				return err
			}
			r.do("PUT "+path, `{"owner":"billing"}`)
			r.expect("POST "+path+"/subscriptionTypesEnabled", `["Round_Robin"]`, http.StatusPreconditionFailed, "Key_Shared")
			r.do("POST "+path+"/subscriptionTypesEnabled", `["Shared"]`)
			r.do("POST "+path+"/subscriptionTypesEnabled?isGlobal=true", `["Failover"]`)
			if err := subscribe(pulsar.Exclusive); err == nil || !strings.Contains(err.Error(), "subscriptionTypesEnabled") {
				t.Errorf("an Exclusive consumer got %v", err)
			}
			must(t, subscribe(pulsar.Shared))
			r.expect("GET "+path+"/subscriptions", "", http.StatusOK, `["1"]`)
			r.do("DELETE "+path+"/policies", "")
			must(t, subscribe(pulsar.Exclusive))
			r.expect("GET "+path+"/properties", "", http.StatusOK, "billing")
		},
		"rates": func(t *testing.T, r *region, topic, path string) {
			r.do("PUT "+path, "")
			r.do("POST "+path+"/slow/dispatchRate", `{"dispatchThrottlingRateInMsg":1,"ratePeriodInSecond":3600}`)
			r.do("POST "+path+"/subscriptionDispatchRate", `{"dispatchThrottlingRateInMsg":1000}`)
			r.expect("GET "+path+"/fast/dispatchRate", "", http.StatusNoContent, "")
			r.expect("GET "+path+"/fast/dispatchRate?applied=true", "", http.StatusOK, `InMsg":1000`)
			consumers := map[string]pulsar.Consumer{}
			for _, name := range []string{"slow", "fast"} {
				consumer, err := r.client().Subscribe(pulsar.ConsumerOptions{Topic: topic, SubscriptionName: name})
				must(t, err)
				defer consumer.Close()
				consumers[name] = consumer
			}
			r.sendBatches(topic, 1, 1, 1)
			receiveAll := func(name string) {
				for range 3 {
					_, err := consumers[name].Receive(t.Context())
					must(t, err)
				}
			}
			receiveAll("fast")
			regiontest.Eventually(t, "the slow one is held back", func() bool {
				return answerOf[backlogStats](r, "GET "+path+"/stats", "").Subscriptions["slow"].DispatchThrottledMsgEventsBySubscriptionLimit > 0
			})
			r.expect("GET "+path+"/stats", "", http.StatusOK, `"msgOutCounter":4`)
			r.do("DELETE "+path+"/slow/dispatchRate", "")
			receiveAll("slow")
		},
		"metrics": func(t *testing.T, r *region, topic, path string) {
			r.do("PUT "+path+"/subscription/audit", "")
			labels := `{cluster="a",namespace="acme/shop",topic="persistent://` + topic + `"} `
			if _, metrics := r.call("GET /metrics", ""); strings.Contains(metrics, "pulsar_entry_size_count"+labels) {
				t.Error("an idle topic has buckets")
			}
			r.say(topic, "small")
			r.say(topic, strings.Repeat("large", 1000))
			for _, sample := range []string{"entry_size_le_128 1", "entry_size_le_4_kb 0", "entry_size_le_16_kb 1", "entry_size_count 2", "storage_write_latency_count 2"} {
				r.expect("GET /metrics", "", http.StatusOK, "\npulsar_"+strings.Replace(sample, " ", labels, 1)+"\n")
			}
			regiontest.Eventually(t, "the backlog has an age", func() bool {
				_, metrics := r.call("GET /metrics", "")
				_, age, found := strings.Cut(metrics, "pulsar_storage_backlog_age_seconds"+labels)
				return found && age[0] != '0'
			})
			r.do("POST "+path+"/subscription/audit/skip_all", "")
			r.expect("GET /metrics", "", http.StatusOK, "pulsar_storage_backlog_age_seconds"+labels+"0\n")
		},
		"made-on-asking": func(t *testing.T, r *region, _, _ string) {
			const namespace, asked = "/admin/v2/namespaces/acme/auto", "GET /admin/v2/persistent/acme/auto/t/partitions"
			r.do("PUT "+namespace, "")
			r.do("POST "+namespace+"/autoTopicCreation", `{"allowAutoTopicCreation":false}`)
			r.expect(asked+"?checkAllowAutoCreation=true", "", http.StatusNotFound, "not found")
			r.do("POST "+namespace+"/autoTopicCreation", `{"allowAutoTopicCreation":true,"topicType":"partitioned","defaultNumPartitions":3}`)
			r.expect(asked, "", http.StatusNotFound, "not found")
			r.expect(asked+"?checkAllowAutoCreation=true", "", http.StatusOK, `"partitions":3`)
		},
	} {
		t.Run(name, func(t *testing.T) {
			r := *node
			r.t = t
			r.connect()
			test(t, &r, "acme/shop/"+name, shopTopics+"/"+name)
		})
	}
}
