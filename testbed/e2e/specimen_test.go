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
	"go.yaml.in/yaml/v3"

	"github.com/geminga-mq/geminga/testbed/internal/specimen"
)

const specimens = "testdata/specimens"

// Every later version must pass this with the specimens as they are. See CONTRIBUTING.md.
func TestDataOfEveryReleaseOpensWhole(t *testing.T) {
	t.Parallel()
	files, err := os.ReadDir(specimens)
	check(t, err)
	for _, file := range files {
		t.Run(file.Name(), func(t *testing.T) {
			t.Parallel()
			d, contents := upOnSpecimen(t, file.Name())
			d.fault("start", contents.Regions...)
			for _, answer := range contents.Answers {
				d.cluster(answer.Region)[0].answers(answer)
			}
			// Each stream has nothing more if a new message comes next. That also shows that its topic still takes one.
			var ends []func()
			clients := map[string]pulsar.Client{}
			for _, region := range contents.Regions {
				clients[region] = d.cluster(region)[0].client()
			}
			for _, stream := range contents.Streams {
				ends = append(ends, readStream(t, clients[stream.Region], stream))
			}
			for _, region := range contents.Regions {
				d.cluster(region)[0].upgrade("finalize").succeeds()
			}
			for _, end := range ends {
				end()
			}
			for _, region := range contents.Regions {
				eventually(t, func() error {
					return equal("a ledger lacks entries in "+region, strings.Contains(d.cluster(region)[0].get("/geminga/v1/ledgers"), `"underReplicated":true`), false)
				})
			}
		})
	}
}

// upOnSpecimen returns a deployment whose nodes are down, and have the folders of a specimen.
func upOnSpecimen(t *testing.T, name string) (*deployment, specimen.Contents) {
	packed, err := os.ReadFile(filepath.Join(specimens, name))
	check(t, err)
	unpacked := t.TempDir()
	contents, err := specimen.Unpack(packed, unpacked)
	check(t, err)
	if len(contents.Answers) == 0 || len(contents.Streams) == 0 {
		t.Fatal("the specimen does not say what it holds")
	}
	d := up(t, "--regions", strings.Join(contents.Regions, ","), "--nodes", fmt.Sprint(max(contents.Nodes, 1)))
	d.fault("kill", contents.Regions...)
	for _, region := range contents.Regions {
		for _, n := range d.cluster(region) {
			data := filepath.Join(n.Dir, "data")
			check(t, cmp.Or(os.RemoveAll(data), os.Rename(filepath.Join(unpacked, n.Name, "data"), data)))
			if contents.Nodes > 1 {
				check(t, specimen.Readdress(data, n.memberAddresses()))
			}
		}
	}
	return d, contents
}

// memberAddresses reads where the nodes of its region are from a node's configuration.
func (n node) memberAddresses() map[string]string {
	var config struct{ Nodes []struct{ Name, Node string } }
	text, err := os.ReadFile(filepath.Join(n.Dir, "geminga.yaml"))
	check(n.t, cmp.Or(err, yaml.Unmarshal(text, &config)))
	addresses := map[string]string{}
	for _, member := range config.Nodes {
		addresses[member.Name] = member.Node
	}
	return addresses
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
	receive := withoutPortableRepeats(firstDeliveries(t, consumer))
	expect := func(want specimen.Message) {
		message, err := receive()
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
		producer, err := whenReady(func() (pulsar.Producer, error) {
			return client.CreateProducer(pulsar.ProducerOptions{Topic: stream.Topic, DisableBatching: true})
		})
		check(t, err)
		defer producer.Close()
		_, err = producer.Send(ctx, &pulsar.ProducerMessage{Payload: []byte("new"), DisableReplication: true})
		check(t, err)
		expect(specimen.Message{Value: "new"})
	}
}

// withoutPortableRepeats passes over a message that came under its position, and comes again under a portable id.
// That is how a consumer that reconnects after finalizing is sent what it has not acked.
func withoutPortableRepeats(receive func() (pulsar.Message, error)) func() (pulsar.Message, error) {
	byPosition := map[string]bool{}
	return func() (pulsar.Message, error) {
		for {
			message, err := receive()
			if err != nil {
				return nil, err
			}
			content := fmt.Sprint(message.ProducerName(), message.PublishTime().UnixMilli(), message.Key(), string(message.Payload()))
			if message.ID().LedgerID() < 1<<62 {
				byPosition[content] = true
			} else if byPosition[content] {
				continue
			}
			return message, nil
		}
	}
}
