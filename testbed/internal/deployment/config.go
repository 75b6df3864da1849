package deployment

import (
	"bytes"
	"cmp"
	"fmt"
	"os"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/geminga-mq/geminga/testbed/internal/ports"
)

// settings is the part of a node's configuration file that the testbed writes.
type settings struct {
	Region    string
	Node      string
	DataDir   string `yaml:"dataDir"`
	Nodes     []nodeSettings
	Listen    struct{ Node string }
	Regions   []regionSettings
	Bootstrap struct{ Tenants, Namespaces []scopeSettings }
}

type nodeSettings struct {
	Name, Pulsar, HTTP, Node, Geo, Rack string
	PulsarTLS                           string `yaml:"pulsarTLS,omitempty"`
	HTTPS                               string `yaml:",omitempty"`
}

type regionSettings struct {
	Name         string
	Geo          []string `yaml:",flow"`
	Pulsar, HTTP string
}

type scopeSettings struct {
	Name        string
	Regions     []string `yaml:",flow"`
	Replication []string `yaml:",flow,omitempty"`
}

func (d *Deployment) writeConfig(n *node) error {
	s := settings{Region: n.region, Node: n.name, DataDir: n.dataDir()}
	s.Listen.Node = ports.Address(n.ports.node)
	for i, peer := range d.listed(d.nodesOf(n.region)) {
		s.Nodes = append(s.Nodes, nodeSettings{
			Name: peer.name, Rack: fmt.Sprint("rack-", i+1), Node: peer.advertised(),
			Pulsar: ports.Address(peer.ports.pulsar), HTTP: ports.Address(peer.ports.http), Geo: ports.Address(peer.ports.geo),
			PulsarTLS: d.options.PulsarTLS, HTTPS: d.options.HTTPS,
		})
	}

	var all []string
	for _, r := range d.regions {
		all = append(all, r.name)
		entry := regionSettings{Name: r.name}
		var pulsar, http []string
		for _, peer := range r.nodes {
			pulsar, http = append(pulsar, ports.Address(peer.ports.pulsar)), append(http, ports.Address(peer.ports.http))
			entry.Geo = append(entry.Geo, d.network.geoAddress(n, peer))
		}
		entry.Pulsar, entry.HTTP = "pulsar://"+strings.Join(pulsar, ","), "http://"+strings.Join(http, ",")
		s.Regions = append(s.Regions, entry)
	}
	s.Bootstrap.Tenants = []scopeSettings{{Name: "public", Regions: all}}
	s.Bootstrap.Namespaces = []scopeSettings{
		{Name: "public/default", Regions: all},
		{Name: "public/global", Regions: all, Replication: all},
	}

	text := bytes.NewBufferString("# Written anew by each `geminga up`. The node addresses, and other regions' geo addresses, are its proxies.\n")
	encoder := yaml.NewEncoder(text)
	encoder.SetIndent(2)
	if err := cmp.Or(encoder.Encode(s), encoder.Close(), os.MkdirAll(n.dir, 0o755)); err != nil {
		return err
	}
	return os.WriteFile(n.configPath(), text.Bytes(), 0o644)
}
