package e2e

import (
	"cmp"
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/apache/pulsar-client-go/pulsar"

	"github.com/geminga-mq/geminga/testbed/internal/specimen"
)

// Every later version must pass this with the specimens as they are. See CONTRIBUTING.md.
func TestDataOfEveryReleaseOpensWhole(t *testing.T) {
	t.Parallel()
	const folder = "testdata/specimens"
	files, err := os.ReadDir(folder)
	check(t, err)
	for _, file := range files {
		t.Run(file.Name(), func(t *testing.T) {
			packed, err := os.ReadFile(filepath.Join(folder, file.Name()))
			check(t, err)
			dir := t.TempDir()
			contents, err := specimen.Unpack(packed, dir)
			check(t, err)
			if len(contents.Answers) == 0 || len(contents.Streams) == 0 {
				t.Fatal("the specimen does not say what it holds")
			}
			d := startUp(t, dir, geminga(t, "up", "--dir", dir, "--base-port", "0", "--regions", strings.Join(contents.Regions, ",")))
			for _, answer := range contents.Answers {
				d.in(answer.Region).answers(answer)
			}
			// Each stream has nothing more if a new message comes next. That also shows that its topic still takes one.
			var ends []func()
			clients := map[string]pulsar.Client{}
			for _, region := range contents.Regions {
				clients[region] = d.in(region).client()
			}
			for _, stream := range contents.Streams {
				ends = append(ends, readStream(t, clients[stream.Region], stream))
			}
			for _, end := range ends {
				end()
			}
			for _, region := range contents.Regions {
				eventually(t, func() error {
					return equal("a ledger lacks entries in "+region, strings.Contains(d.in(region).get("/geminga/v1/ledgers"), `"underReplicated":true`), false)
				})
			}
		})
	}
}

func (n node) answers(answer specimen.Answer) {
	var got, want any
	body, err := whenReady(func() (string, error) { return n.request(http.MethodGet, answer.Path) })
	check(n.t, cmp.Or(err, json.Unmarshal([]byte(cmp.Or(body, "null")), &got), json.Unmarshal(answer.Body, &want)))
	if !includes(got, want) {
		n.t.Errorf("%s in %s is %v, not %v", answer.Path, answer.Region, got, want)
	}
}

// includes compares JSON values. An object may have more fields than are wanted, and a list any order.
func includes(got, want any) bool {
	switch want := want.(type) {
	case map[string]any:
		object, _ := got.(map[string]any)
		for key, value := range want {
			if !includes(object[key], value) {
				return false
			}
		}
		return object != nil
	case []any:
		list, _ := got.([]any)
		return len(list) == len(want) && !slices.ContainsFunc(want, func(wanted any) bool {
			return !slices.ContainsFunc(list, func(item any) bool { return includes(item, wanted) })
		})
	}
	return got == want
}

// readStream checks a stream's messages, and returns the check that there are no more.
func readStream(t *testing.T, client pulsar.Client, stream specimen.Stream) (end func()) {
	what, ctx := fmt.Sprintf("%s %q in %s", stream.Topic, stream.Subscription, stream.Region), deadline(t)
	options := pulsar.ConsumerOptions{
		Topic: stream.Topic, SubscriptionName: stream.Subscription, ReadCompacted: stream.Compacted, EnableBatchIndexAcknowledgment: true,
	}
	if stream.Shared {
		options.Type = pulsar.Shared
	} else if stream.Subscription == "" {
		options.SubscriptionName, options.SubscriptionInitialPosition = fmt.Sprint("all-", stream.Compacted), pulsar.SubscriptionPositionEarliest
	}
	consumer, err := whenReady(func() (pulsar.Consumer, error) { return client.Subscribe(options) })
	check(t, err)
	expect := func(want specimen.Message) {
		message, err := consumer.Receive(ctx)
		if err != nil {
			t.Fatalf("%s: waiting for %.100q: %v", what, want.Value, err)
		}
		got := specimen.Message{Key: message.Key(), Value: string(message.Payload()), Typed: want.Typed, Properties: message.Properties(), From: message.GetReplicatedFrom()}
		if want.Ledger != 0 {
			got.Ledger, got.Entry = message.ID().LedgerID(), message.ID().EntryID()
		}
		if want.Typed {
			var value map[string]any
			check(t, message.GetSchemaValue(&value))
			text, err := json.Marshal(value)
			check(t, err)
			got.Value = string(text)
		}
		if fmt.Sprint(got) != fmt.Sprint(want) {
			t.Fatalf("%s: got %+.100v, want %+.100v", what, got, want)
		}
	}
	for _, message := range stream.Messages {
		expect(message)
	}
	return func() {
		producer, err := client.CreateProducer(pulsar.ProducerOptions{Topic: stream.Topic, DisableBatching: true})
		check(t, err)
		defer producer.Close()
		_, err = producer.Send(ctx, &pulsar.ProducerMessage{Payload: []byte("new"), DisableReplication: true})
		check(t, err)
		expect(specimen.Message{Value: "new"})
	}
}
