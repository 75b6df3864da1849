package config

import (
	"reflect"
	"strings"
	"testing"
)

const threeListed = `
node: b
nodes:
  - {name: a, host: 127.0.0.1, listeners: [{name: outside, advertise: "pulsar://a.example.org:1"}]}
  - {name: b, host: 127.0.0.2, listeners: [{name: outside, listen: "127.0.0.2:8", advertise: "pulsar://b.example.org:1"}]}
  - {name: c, host: 127.0.0.3, roles: [bookie]}
`

func TestANodesEntryOverridesAListenersAddresses(t *testing.T) {
	c, err := load(t, minimal+threeListed+`listeners: [{name: outside, listen: "127.0.0.1:7"}, {name: door, singleAddress: true, advertise: "pulsar+ssl://door:9"}]`, Sources{})
	if err != nil {
		t.Fatal(err)
	}
	door := Listener{Name: "door", Advertise: "pulsar+ssl://door:9", SingleAddress: true}
	for i, want := range [][]Listener{
		{{Name: "outside", Listen: "127.0.0.1:7", Advertise: "pulsar://a.example.org:1"}, door},
		{{Name: "outside", Listen: "127.0.0.2:8", Advertise: "pulsar://b.example.org:1"}, door},
		nil,
	} {
		if got := c.ListenersOf(c.Nodes[i]); !reflect.DeepEqual(got, want) {
			t.Errorf("node %s has %+v, want %+v", c.Nodes[i].Name, got, want)
		}
	}
}

func TestWrongListenersAreRefused(t *testing.T) {
	for text, want := range map[string]string{
		`listeners: [{advertise: "pulsar://h:1"}]`:                                     "listeners[0].name must be set",
		`listeners: [{name: x}]`:                                                       "listener x needs advertise",
		`listeners: [{name: x, advertise: "pulsar://h:1"}, {name: x}]`:                 "an earlier item has that name",
		`listeners: [{name: x, advertise: "h:1"}]`:                                     "write pulsar://host:port",
		`listeners: [{name: x, advertise: "pulsar://0.0.0.0:1"}]`:                      "that clients can dial",
		`listeners: [{name: x, advertise: "pulsar://h:1", listen: "7"}]`:               "write host:port",
		`listeners: [{name: x, advertise: "pulsar://h:1", listen: "0.0.0.0:7"}]`:       "without authentication",
		`listeners: [{name: x, advertise: "pulsar://h:1", listen: "127.0.0.1:8080"}]`:  "listen.http has that address",
		`listeners: [{name: x, advertise: "pulsar+ssl://h:1", listen: "localhost:7"}]`: "needs a certificate",
		`regions: [{name: east, geo: "e:1", listeners: [{name: x, pulsar: "e:2"}]}]`:   "write pulsar://host:port",
		threeListed: `the listener "outside", which listeners does not have`,
		strings.ReplaceAll(threeListed, "b.example", "a.example") + "listeners: [{name: outside}]": "nodes a and b both advertise",
	} {
		if _, err := load(t, minimal+text, Sources{}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", text, err, want)
		}
	}
}

func TestBrokersThatReadOneFileShareAnAddressOnlyIfItIsSingle(t *testing.T) {
	const nodes = "nodes: [{name: a, host: 127.0.0.1}, {name: b, host: 127.0.0.2}, {name: c, host: 127.0.0.3}]\n"
	const shared = `listeners: [{name: outside, advertise: "pulsar://door:1"}]`
	named := Sources{Flags: []Flag{{Name: "--node", Key: "node", Value: "c"}}}
	if _, err := load(t, minimal+nodes+shared, named); err == nil || !strings.Contains(err.Error(), "nodes a and b both advertise pulsar://door:1") {
		t.Errorf("one address for all: got %v", err)
	}
	if _, err := load(t, minimal+nodes+strings.Replace(shared, "}", ", singleAddress: true}", 1), named); err != nil {
		t.Errorf("a single address: %v", err)
	}
	if _, err := load(t, minimal+nodes+"node: c\n"+shared, Sources{}); err != nil {
		t.Errorf("a node's own file: %v", err)
	}
}
