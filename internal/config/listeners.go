package config

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/geminga-mq/geminga/internal/names"
)

// maxListeners keeps a node's record, and its region's, small.
const maxListeners = 16

// Listener is a further, named address of a broker, for the clients of another network.
type Listener struct {
	Name string `yaml:"name"`
	// Listen is the host:port that chooses it. Without one, only a client's listenerName does.
	Listen string `yaml:"listen"`
	// Advertise is the pulsar:// or pulsar+ssl:// URL that its clients are told. Its scheme says whether Listen has TLS.
	Advertise     string `yaml:"advertise"`
	SingleAddress bool   `yaml:"singleAddress"`
}

// HasTLS reports whether its clients come over TLS.
func (l Listener) HasTLS() bool { return strings.HasPrefix(l.Advertise, "pulsar+ssl://") }

// NodeListener gives one node its own addresses for a listener.
type NodeListener struct {
	Name      string `yaml:"name"`
	Listen    string `yaml:"listen"`
	Advertise string `yaml:"advertise"`
}

// RegionListener is where the clients of a listener are sent when another region serves them.
type RegionListener struct {
	Name   string `yaml:"name"`
	Pulsar string `yaml:"pulsar"`
}

// ListenersOf returns a node's named listeners. Only a broker has any.
func (c Config) ListenersOf(n Node) []Listener {
	if !n.Is(RoleBroker) {
		return nil
	}
	listeners := slices.Clone(c.Listeners)
	for i, l := range listeners {
		for _, own := range n.Listeners {
			if own.Name == l.Name {
				listeners[i].Listen, listeners[i].Advertise = cmp.Or(own.Listen, l.Listen), cmp.Or(own.Advertise, l.Advertise)
			}
		}
	}
	return listeners
}

// checkNamedListeners checks how they are written, for every node.
func (l *loader) checkNamedListeners() (err error) {
	c, declared := &l.config, map[string]bool{}
	addresses := func(key, listen, advertise string) error {
		var malformed error
		if listen != "" {
			_, _, malformed = splitAddress(listen)
		}
		return cmp.Or(l.invalidValue(key+".listen", listen, malformed), l.invalidValue(key+".advertise", advertise, checkBrokerURL(advertise)))
	}
	if len(c.Listeners) > maxListeners {
		return l.errorf("listeners", "there are %d listeners, and the limit is %d", len(c.Listeners), maxListeners)
	}
	for i, listener := range c.Listeners {
		key := index("listeners", i)
		err = cmp.Or(err, l.checkItemName(key, listener.Name, names.Check("listener", listener.Name), declared),
			addresses(key, listener.Listen, listener.Advertise))
	}
	for i, n := range c.Nodes {
		seen := map[string]bool{}
		for j, own := range n.Listeners {
			key := index(index("nodes", i)+".listeners", j)
			var invalid error
			if !declared[own.Name] {
				invalid = fmt.Errorf("node %s has addresses for the listener %q, which listeners does not have", n.Name, own.Name)
			} else if !n.Is(RoleBroker) {
				invalid = fmt.Errorf("node %s has addresses for the listener %q, but is no broker", n.Name, own.Name)
			}
			err = cmp.Or(err, l.checkItemName(key, own.Name, invalid, seen), addresses(key, own.Listen, own.Advertise))
		}
	}
	for i, region := range c.Regions {
		seen := map[string]bool{}
		for j, listener := range region.Listeners {
			key := index(index("regions", i)+".listeners", j)
			err = cmp.Or(err, l.checkItemName(key, listener.Name, names.Check("listener", listener.Name), seen), l.required(key+".pulsar", listener.Pulsar),
				l.invalidValue(key+".pulsar", listener.Pulsar, checkURL(listener.Pulsar, "pulsar", "pulsar+ssl")))
		}
	}
	return cmp.Or(err, l.checkOwnListeners(), l.checkListenersDiffer())
}

func checkBrokerURL(text string) error {
	scheme, address, _ := strings.Cut(text, "://")
	if text != "" && (scheme != "pulsar" && scheme != "pulsar+ssl" || strings.ContainsAny(address, ",@") || checkDialable(address) != nil) {
		return errors.New("write pulsar://host:port or pulsar+ssl://host:port, with one host that clients can dial")
	}
	return nil
}

// checkOwnListeners holds this node's to the rules of its other ports.
func (l *loader) checkOwnListeners() error {
	c := &l.config
	taken := map[string]string{}
	for _, ln := range c.allListeners(new(Node)) {
		taken[*ln.listen] = "listen." + ln.name
	}
	for i, named := range c.ListenersOf(c.Self()) {
		key, ln := index("listeners", i), listener{kind: plainClients}
		if named.HasTLS() {
			ln.kind = tlsClients
		}
		host, port, _ := splitAddress(named.Listen)
		switch lacks := c.missingSecurity(ln); {
		case named.Advertise == "":
			return l.errorf(key, "listener %s needs advertise, the URL that its clients dial, here or in the entry of node %s", named.Name, c.Node)
		case named.Listen == "":
		case port != 0 && taken[named.Listen] != "":
			return l.errorf(key, "listener %s cannot listen on %s: %s has that address", named.Name, named.Listen, taken[named.Listen])
		case named.HasTLS() && c.TLS.forClients().Cert == "":
			return l.errorf(key, "listener %s has a pulsar+ssl URL, and so needs a certificate: set tls.cert or tls.clients.cert", named.Name)
		case !isLoopback(host) && !c.Insecure && lacks != "":
			return l.errorf(key, "listener %s is on %s, where other machines could connect without %s, "+
				"or use 127.0.0.1, or accept that with --insecure or \"insecure: true\"", named.Name, named.Listen, lacks)
		}
		taken[named.Listen] = "listener " + named.Name
	}
	return nil
}

// checkListenersDiffer refuses two brokers whose clients would be sent to one of them for the topics of both.
func (l *loader) checkListenersDiffer() error {
	c, owners := l.config, map[NodeListener]string{}
	// A file that names its node, a variable or a flag may give this node an address that the others are not given.
	if inFile := l.file + ", line "; strings.HasPrefix(l.setAt["node"], inFile) || !strings.HasPrefix(l.setAt["listeners"], inFile) {
		c.Listeners = slices.Clone(c.Listeners)
		for i := range c.Listeners {
			c.Listeners[i].Advertise = ""
		}
	}
	for _, n := range c.Nodes {
		for i, listener := range c.ListenersOf(n) {
			address := NodeListener{Name: listener.Name, Advertise: listener.Advertise}
			if other := owners[address]; other != "" && listener.Advertise != "" && !listener.SingleAddress {
				return l.errorf(index("listeners", i), "nodes %s and %s both advertise %s: give each its own, or set singleAddress for listener %s",
					other, n.Name, listener.Advertise, listener.Name)
			}
			owners[address] = n.Name
		}
	}
	return nil
}
