package config

import (
	"fmt"
	"reflect"
	"strings"
	"testing"
)

// region lists nodes n1, n2, ... with these roles; "" leaves them out.
func region(roles ...string) string {
	text := "insecure: true\nnodes:\n"
	for i, role := range roles {
		text += fmt.Sprintf("- {name: n%d, host: h%[1]d, roles: %s}\n", i+1, role)
	}
	return text
}

func as(node string) Sources {
	return Sources{Flags: []Flag{{Name: "--node", Key: "node", Value: node}}}
}

func TestOneFileServesEveryNode(t *testing.T) {
	var first Config
	for i := range 3 {
		c, err := Load(Default(), Sources{File: "../../configs/three-nodes.yaml", Environment: []string{fmt.Sprint("GEMINGA_NODE=us-west-", i+1)}})
		if err != nil {
			t.Fatal(err)
		}
		at := func(port int) string { return fmt.Sprint("127.0.0.1:", port+i) }
		if want := (Addresses{Pulsar: at(6650), HTTP: at(8080), Node: at(6660), Geo: at(6670)}); c.Listen != want || c.Advertise != want || c.Self().Rack != string(rune('a'+i)) {
			t.Errorf("%s listens on %v and advertises %v, want %v", c.Node, c.Listen, c.Advertise, want)
		}
		c.Node, c.Listen, c.Advertise = "", (Addresses{}), (Addresses{})
		if i == 0 {
			first = c
		} else if !reflect.DeepEqual(c, first) {
			t.Errorf("got %+v\nwant %+v", c, first)
		}
	}
}

func TestDefaultRolesAndCopies(t *testing.T) {
	for text, want := range map[string]string{
		region(""):             "1 copies; [broker bookie metadata]",
		region("", "broker"):   "1 copies; [broker bookie metadata] [broker]",
		region("", "", "", ""): "3 copies; [broker bookie metadata] [broker bookie metadata] [broker bookie metadata] [broker bookie]",
		region("", "Metadata"): "1 copies; [broker bookie] [metadata]",
		region("", "bookie", "") + "external: {etcd: 'http://e:2379'}": "3 copies; [broker bookie] [bookie] [broker bookie]",
		region("", "", "") + "storage: {copies: 1}":                    "1 copies; [broker bookie metadata] [broker bookie metadata] [broker bookie metadata]",
		"external: {etcd: 'http://e:2379'}\nstorage: {copies: 3}":      "3 copies;",
	} {
		c, err := load(t, minimal+text, as("n1"))
		got := fmt.Sprint(c.Storage.Copies, " copies;")
		for _, n := range c.Nodes {
			got += fmt.Sprint(" ", n.Roles)
		}
		if err != nil || got != want {
			t.Errorf("%s\ngot %s, %v\nwant %s", text, got, err, want)
		}
	}
}

func TestListenOverridesOnlyWhereANodeBinds(t *testing.T) {
	c, err := load(t, minimal+"insecure: true\nnodes: [{name: only, host: '2001:db8::1', http: 'lb:80'}]\nlisten: {http: '0.0.0.0:8080'}", Sources{})
	want := Addresses{Pulsar: "[2001:db8::1]:6650", HTTP: "lb:80", Node: "[2001:db8::1]:6660", Geo: "[2001:db8::1]:6670"}
	if err != nil || c.Node != "only" || c.Advertise != want {
		t.Fatalf("got %+v, %v", c, err)
	}
	want.HTTP = "0.0.0.0:8080"
	if c.Listen != want {
		t.Errorf("it listens on %v", c.Listen)
	}
}

func TestRegionsThatCannotWorkAreRefused(t *testing.T) {
	three := region("", "", "")
	for _, test := range []struct{ text, node, want string }{
		{region("", ""), "n1", "line 5: a region of two bookies could not recover"},
		{region("", "metadata", "metadata"), "n1", "2 nodes have the role metadata; give it to 1, 3 or 5"},
		{region("", "metadata", "metadata", "metadata", "metadata"), "n1", "4 nodes have the role metadata"},
		{region("bookie"), "n1", "no node has the role broker"},
		{region("broker"), "n1", "no node has the role bookie"},
		{region("[]"), "n1", "node n1 has no role"},
		{region("[bokie]"), "n1", `line 5: nodes[0].roles[0] cannot be "bokie": write one of broker, bookie, metadata`},
		{three, "n4", `--node: node cannot be "n4": it is not in nodes, which lists n1, n2, n3`},
		{three, "", "say which node this is"},
		{three + "- {name: n1, host: h4}", "n1", `line 8: nodes[3].name cannot be "n1": an earlier item`},
		{three + "- {name: n4, host: H1}", "n1", "line 8: the pulsar address of node n4 is H1:6650, and so is the pulsar address of node n1"},
		{three + "- {name: n4, host: h4, geo: 8080}", "n1", "the geo address of node n4 is h4:8080, and so is the http address of node n4"},
		{three + "- {name: n4, host: 'h4:6650'}", "n1", `nodes[3].host cannot be "h4:6650": write one host's name`},
		{three + "- {name: n4, host: 0.0.0.0}", "n1", `nodes[3].host cannot be "0.0.0.0"`},
		{three + "- {name: n4, host: h4, node: 0}", "n1", "nobody can dial that"},
		{three + "- {name: n4, pulsar: 'h4:1'}", "n1", "node n4 needs a host, or else a host:port in http"},
		{three + "advertise: {node: 'x:1'}", "n1", "nodes tells the others to dial h1:6660"},
		{three + "storage: {copies: 2}", "n1", "line 8: storage.copies is 2, but must be 1, 3, 5"},
		{three + "storage: {copies: -1}", "n1", "storage.copies is -1, but must be"},
		{three + "storage: {copies: 5}", "n1", "each copy needs a bookie, and the region has 3"},
		{"storage: {copies: 3}", "n1", "each copy needs a bookie, and the region has 1"},
		{"storage: {diskLimit: 1MiB}", "n1", "storage.diskLimit is 1MiB, but must be from 64MiB"},
		{"storage: {copies: all}", "n1", "write a whole number"},
		{"nodes: [{name: n1, host: h1}]", "n1", "line 3: listen.pulsar is h1:6650, where other machines could connect"},
		{region("", "metadata") + "external: {etcd: 'http://e:1'}", "n1", "node n2 has the role metadata, but external.etcd"},
		{"external: {etcd: 'e:2379'}", "n1", "external.etcd[0] must be written http://host:port"},
		{"external: {nats: 'http://u:secret@n'}", "n1", `external.nats[0]: "http://n" is neither`},
	} {
		if _, err := load(t, minimal+test.text, as(test.node)); err == nil || !strings.Contains(err.Error(), test.want) {
			t.Errorf("%s\ngot %v\nwant %s", test.text, err, test.want)
		}
	}
}
