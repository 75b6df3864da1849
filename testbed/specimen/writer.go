package main

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"
	"github.com/apache/pulsar-client-go/pulsar/log"

	"github.com/geminga-mq/geminga/testbed/internal/deployment"
	"github.com/geminga-mq/geminga/testbed/internal/specimen"
)

// place is a topic of the namespace, in one region.
type place struct{ region, topic string }

func (p place) fullName() string { return "persistent://" + namespace + "/" + p.topic }

// writer changes a deployment through stock clients, and notes what that must leave behind.
type writer struct {
	ctx        context.Context
	deployment *deployment.Deployment
	contents   specimen.Contents
	logs       map[place][]specimen.Message
	streams    []func() specimen.Stream
}

func (w *writer) node(region string) deployment.Node {
	return w.deployment.Regions()[slices.Index(w.contents.Regions, region)][0]
}

func (w *writer) fault(verb string, targets ...string) {
	_, err := w.deployment.Inject(w.ctx, deployment.Fault{Verb: verb, Targets: targets})
	must(err)
}

func (w *writer) request(region, method, path, body string) (string, error) {
	request, err := http.NewRequestWithContext(w.ctx, method, w.node(region).HTTP+path, strings.NewReader(body))
	must(err)
	request.Header.Set("Content-Type", "application/json")
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return "", err
	}
	defer response.Body.Close()
	answer, err := io.ReadAll(response.Body)
	if response.StatusCode >= http.StatusMultipleChoices {
		return "", fmt.Errorf("%s %s in %s: %s: %s", method, path, region, response.Status, answer)
	}
	return string(answer), err
}

func (w *writer) call(region, method, path, body string) {
	_, err := w.request(region, method, path, body)
	must(err)
}

// await waits until the answer to a GET has the words.
func (w *writer) await(region, path, words string) {
	for ; ; time.Sleep(50 * time.Millisecond) {
		answer, err := w.request(region, http.MethodGet, path, "")
		if err == nil && strings.Contains(answer, words) {
			return
		} else if w.ctx.Err() != nil {
			must(fmt.Errorf("%s in %s never had %s", path, region, words))
		}
	}
}

func (w *writer) expect(path, body string, regions ...string) {
	for _, region := range regions {
		w.contents.Answers = append(w.contents.Answers, specimen.Answer{Region: region, Path: path, Body: json.RawMessage(body)})
	}
}

// set changes something in west, which both regions must then give back.
func (w *writer) set(method, path, body string) {
	w.call(west, method, path, body)
	w.expect(path, body, west, east)
}

func (w *writer) client(region string) pulsar.Client {
	client, err := pulsar.NewClient(pulsar.ClientOptions{URL: w.node(region).Pulsar, Logger: log.DefaultNopLogger()})
	must(err)
	return client
}

// publish sends the messages at once, so that they share a batch unless the options forbid it.
func (w *writer) publish(at place, options pulsar.ProducerOptions, messages ...*pulsar.ProducerMessage) {
	client := w.client(at.region)
	defer client.Close()
	options.Topic, options.BatchingMaxPublishDelay = at.fullName(), time.Hour
	producer, err := client.CreateProducer(options)
	must(err)
	stored := make([]specimen.Message, len(messages))
	var receipts sync.WaitGroup
	for i, m := range messages {
		stored[i] = specimen.Message{Key: m.Key, Value: string(m.Payload), Properties: m.Properties}
		if m.Value != nil {
			text, err := json.Marshal(m.Value)
			must(err)
			stored[i].Value, stored[i].Typed = string(text), true
		}
		receipts.Add(1)
		producer.SendAsync(w.ctx, m, func(id pulsar.MessageID, _ *pulsar.ProducerMessage, err error) {
			defer receipts.Done()
			must(err)
			stored[i].Ledger, stored[i].Entry = id.LedgerID(), id.EntryID()
		})
	}
	must(producer.FlushWithCtx(w.ctx))
	receipts.Wait()
	w.logs[at] = append(w.logs[at], stored...)

	other := place{map[string]string{west: east, east: west}[at.region], at.topic}
	for i, m := range messages {
		if !m.DisableReplication && (m.ReplicationClusters == nil || slices.Contains(m.ReplicationClusters, other.region)) {
			stored[i].From, stored[i].Ledger, stored[i].Entry = at.region, 0, 0
			w.logs[other] = append(w.logs[other], stored[i])
		}
	}
}

// consume reads the whole log through a new subscription, and has the acks of the chosen messages confirmed.
// Those that are left are then expected of the subscription in a region.
func (w *writer) consume(at place, name string, chosen func(n int) bool, resumeIn string) {
	client := w.client(at.region)
	defer client.Close()
	consumer, err := client.Subscribe(pulsar.ConsumerOptions{
		Topic: at.fullName(), SubscriptionName: name, SubscriptionInitialPosition: pulsar.SubscriptionPositionEarliest,
		AckWithResponse: true, EnableBatchIndexAcknowledgment: true, ReplicateSubscriptionState: resumeIn != at.region,
	})
	must(err)
	var acks []pulsar.MessageID
	acked := map[string]bool{}
	for n, stored := range w.logs[at] {
		message, err := consumer.Receive(w.ctx)
		must(err)
		if chosen(n) {
			acks, acked[stored.Value] = append(acks, message.ID()), true
		}
	}
	if len(acks) > 0 {
		must(consumer.AckIDList(acks))
	}
	w.later(func() specimen.Stream {
		left := slices.DeleteFunc(slices.Clone(w.logs[place{resumeIn, at.topic}]), func(m specimen.Message) bool { return acked[m.Value] })
		return specimen.Stream{Region: resumeIn, Topic: at.fullName(), Subscription: name, Messages: left}
	})
}

// later expects a stream that is known only once everything is published.
func (w *writer) later(stream func() specimen.Stream) { w.streams = append(w.streams, stream) }
