package e2e

import (
	"cmp"
	"crypto/rand"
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

// releaseVersions has the version of the regions that each release's specimens hold.
var releaseVersions = map[string]int{"0.1.0": 1}

// Every later version must pass this with the specimens as they are. See CONTRIBUTING.md.
func TestDataOfEveryReleaseOpensWhole(t *testing.T) {
	t.Parallel()
	files, err := os.ReadDir(specimens)
	check(t, err)
	check(t, equal("the first release has a specimen", slices.ContainsFunc(files, func(f os.DirEntry) bool { return f.Name() == "0.1.0.tar.gz" }), true))
	for _, file := range files {
		t.Run(file.Name(), func(t *testing.T) {
			t.Parallel()
			release, _, _ := strings.Cut(strings.TrimSuffix(file.Name(), ".tar.gz"), "-")
			d, contents := upOnSpecimen(t, file.Name())
			d.fault("start", contents.Regions...)
			newest := d.expectVersion(contents.Regions, releaseVersions[release])
			check(t, equal("this build has a later version than the first release", newest > releaseVersions["0.1.0"], true))
			d.expectContents(contents, false, func() {})

			// The consumers of this round stay attached while their regions are finalized.
			d.expectContents(contents, false, func() {
				for _, region := range contents.Regions {
					d.cluster(region)[0].upgrade("finalize").succeeds()
				}
			})
			d.expectVersion(contents.Regions, newest)
			d.expectContents(contents, true, func() {})

			d.fault("kill", contents.Regions...)
			d.fault("start", contents.Regions...)
			d.expectVersion(contents.Regions, newest)
			d.expectContents(contents, true, func() {})
		})
	}
}

// expectVersion checks the regions' version, and returns the newest that this build has.
func (d *deployment) expectVersion(regions []string, want int) (newest int) {
	d.t.Helper()
	var status struct{ Version, NewestVersion int }
	for _, region := range regions {
		d.cluster(region)[0].read("/geminga/v1/upgrade", &status)
		check(d.t, equal("the version of "+region, status.Version, want))
	}
	return status.NewestVersion
}

// expectContents checks all that a specimen holds, and acks nothing. It calls meanwhile before it checks the streams' ends.
func (d *deployment) expectContents(contents specimen.Contents, finalized bool, meanwhile func()) {
	for _, answer := range contents.Answers {
		d.cluster(answer.Region)[0].answers(answer)
	}
	clients := map[string]pulsar.Client{}
	for _, region := range contents.Regions {
		clients[region] = d.cluster(region)[0].client()
	}
	var readers []*streamReader
	for _, stream := range contents.Streams {
		r := newStreamReader(d.t, clients[stream.Region], stream, finalized)
		defer r.consumer.Close()
		for _, message := range stream.Messages {
			r.expect(message)
		}
		readers = append(readers, r)
	}
	meanwhile()
	for _, r := range readers {
		r.expectEnd()
	}
	for _, region := range contents.Regions {
		eventually(d.t, func() error {
			return equal("a ledger lacks entries in "+region, strings.Contains(d.cluster(region)[0].get("/geminga/v1/ledgers"), `"underReplicated":true`), false)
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

// streamReader checks the messages of one of a specimen's streams.
type streamReader struct {
	t        testing.TB
	stream   specimen.Stream
	client   pulsar.Client
	consumer pulsar.Consumer
	receive  func() (pulsar.Message, error)
	// finalized says that a replicated topic may give portable ids in place of positions.
	finalized bool
}

func newStreamReader(t testing.TB, client pulsar.Client, stream specimen.Stream, finalized bool) *streamReader {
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
	return &streamReader{t, stream, client, consumer, withoutPortableRepeats(firstDeliveries(t, consumer)), finalized}
}

func (r *streamReader) String() string {
	return fmt.Sprintf("%s %q in %s", r.stream.Topic, r.stream.Subscription, r.stream.Region)
}

func (r *streamReader) expect(want specimen.Message) {
	r.t.Helper()
	message, err := r.receive()
	if err != nil {
		r.t.Fatalf("%v: waiting for %.100q: %v", r, want.Value, err)
	}
	got := specimen.Message{Key: message.Key(), Value: string(message.Payload()), Typed: want.Typed, Properties: message.Properties(), From: message.GetReplicatedFrom()}
	if r.finalized && hasPortableID(message) {
		want.Ledger, want.Entry = 0, 0
	}
	if want.Ledger != 0 {
		got.Ledger, got.Entry = message.ID().LedgerID(), message.ID().EntryID()
	}
	if want.Typed {
		var value map[string]any
		check(r.t, message.GetSchemaValue(&value))
		text, err := json.Marshal(value)
		check(r.t, err)
		got.Value = string(text)
	}
	if fmt.Sprint(got) != fmt.Sprint(want) {
		r.t.Fatalf("%v: got %+.100v, want %+.100v", r, got, want)
	}
}

// expectEnd sends a new message, which must be the next but for those of earlier calls. So the stream has no more of
// its own, and its topic still takes messages.
func (r *streamReader) expectEnd() {
	r.t.Helper()
	producer, err := whenReady(func() (pulsar.Producer, error) {
		return r.client.CreateProducer(pulsar.ProducerOptions{Topic: r.stream.Topic, DisableBatching: true})
	})
	check(r.t, err)
	defer producer.Close()
	sent := "new " + rand.Text()
	_, err = producer.Send(deadline(r.t), &pulsar.ProducerMessage{Payload: []byte(sent), DisableReplication: true})
	check(r.t, err)
	for got := ""; got != sent; {
		message, err := r.receive()
		if err != nil {
			r.t.Fatalf("%v: waiting for a new message: %v", r, err)
		}
		got = string(message.Payload())
		if !strings.HasPrefix(got, "new ") || message.GetReplicatedFrom() != "" {
			r.t.Fatalf("%v: got %.100q from %q after the last message", r, got, message.GetReplicatedFrom())
		}
	}
}

func hasPortableID(message pulsar.Message) bool { return message.ID().LedgerID() >= 1<<62 }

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
			if !hasPortableID(message) {
				byPosition[content] = true
			} else if byPosition[content] {
				continue
			}
			return message, nil
		}
	}
}
