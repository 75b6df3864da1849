package config

import (
	"errors"
	"fmt"
	"slices"
	"strings"
)

// A listener is for clients, with or without TLS, or for other nodes.
type listenerKind int

const (
	plainClients listenerKind = iota
	tlsClients
	peers
)

// listener is one of a node's listeners, and the settings that describe it.
type listener struct {
	name, defaultPort         string
	kind                      listenerKind
	listed, listen, advertise *string
}

func (c *Config) allListeners(n *Node) []listener {
	return []listener{
		{"pulsar", "6650", plainClients, &n.Pulsar, &c.Listen.Pulsar, &c.Advertise.Pulsar},
		{"pulsarTLS", "6651", tlsClients, &n.PulsarTLS, &c.Listen.PulsarTLS, &c.Advertise.PulsarTLS},
		{"http", "8080", plainClients, &n.HTTP, &c.Listen.HTTP, &c.Advertise.HTTP},
		{"https", "8443", tlsClients, &n.HTTPS, &c.Listen.HTTPS, &c.Advertise.HTTPS},
		{"node", "6660", peers, &n.Node, &c.Listen.Node, &c.Advertise.Node},
		{"geo", "6670", peers, &n.Geo, &c.Listen.Geo, &c.Advertise.Geo},
	}
}

// openListeners returns the listeners that a node opens.
func (l *loader) openListeners(n *Node) []listener {
	return slices.DeleteFunc(l.config.allListeners(n), func(d listener) bool { return !l.opens(n, d) })
}

func (l *loader) opens(n *Node, d listener) bool {
	c := &l.config
	certified := c.TLS.forClients().Cert != ""
	switch {
	case d.name == "geo":
		return n.Is(RoleBroker) && len(c.External.NATS) == 0
	case d.kind == peers:
		return true
	case strings.HasPrefix(d.name, "pulsar") && !n.Is(RoleBroker), isOff(*d.listen), isOff(*d.listed):
		return false
	case d.kind == tlsClients:
		return certified
	}
	// Beside TLS, a plain listener is opened only when it is asked for.
	return !certified || *d.listed != "" || l.setAt["listen."+d.name] != ""
}

// unlisted reports whether a door that is open is left out of the list of nodes: a plain one beside
// TLS, asked for by listen alone, as for a scraper on the same machine.
func (l *loader) unlisted(d listener) bool {
	return d.kind == plainClients && *d.listed == "" && l.config.TLS.forClients().Cert != ""
}

func isOff(address string) bool {
	on, err := parseBool(address)
	return err == nil && !on && address != "0"
}

func (l *loader) checkListeners() error {
	c, self := &l.config, l.config.Self()
	taken, open := map[string]string{}, map[string]bool{}
	for _, d := range c.allListeners(&self) {
		listen, advertise := "listen."+d.name, "advertise."+d.name
		if !l.opens(&self, d) {
			if written := *d.listen + *d.listed; d.kind == tlsClients && written != "" && !isOff(written) && c.TLS.forClients().Cert == "" {
				return l.errorAt(listen, fmt.Errorf("the %s listener needs a certificate: set tls.cert or tls.clients.cert", d.name))
			}
			continue
		}
		if d.kind == tlsClients && *d.listen == "" {
			*d.listen = "127.0.0.1:" + d.defaultPort
		}
		host, port, err := splitAddress(*d.listen)
		switch lacks := c.missingSecurity(d); {
		case err != nil:
			return l.invalidValue(listen, *d.listen, err)
		case port != 0 && taken[*d.listen] != "":
			return l.invalidValue(listen, *d.listen, fmt.Errorf("%s has that address", taken[*d.listen]))
		case !isLoopback(host) && !c.Insecure && lacks != "":
			return l.errorAt(listen, fmt.Errorf("%s is %s, where other machines could connect without %s, "+
				"or use 127.0.0.1, or accept that with --insecure or \"insecure: true\"", listen, *d.listen, lacks))
		case *d.advertise == "" && isWildcard(host):
			return l.errorAt(listen, fmt.Errorf("%s is on every interface, so %s must say which host:port to dial", listen, advertise))
		}
		taken[*d.listen], open[d.name] = listen, true
		if *d.advertise != "" {
			if err := checkDialable(*d.advertise); err != nil {
				return l.invalidValue(advertise, *d.advertise, err)
			}
		}
	}
	switch {
	case self.Is(RoleBroker) && !open["pulsar"] && !open["pulsarTLS"]:
		return l.errorAt("listen.pulsar", errors.New("a broker needs listen.pulsar or listen.pulsarTLS, and neither is on"))
	case !open["http"] && !open["https"]:
		return l.errorAt("listen.http", errors.New("a node needs listen.http or listen.https, and neither is on"))
	}
	l.clearClosedListeners(self)
	return nil
}

// missingSecurity names what a listener would need to be safe off loopback, and how to get it.
func (c *Config) missingSecurity(d listener) string {
	switch {
	case !c.Auth.Enabled():
		return "authentication; set auth and tls (`geminga init` writes both)"
	case d.kind == plainClients && c.TLS.forClients().Cert != "":
		return "TLS; set it to off"
	case d.kind != tlsClients && c.TLS.Cert == "":
		return "TLS; set tls.cert, tls.key and tls.ca"
	}
	return ""
}

// clearClosedListeners leaves no address for a client listener that is not opened.
func (l *loader) clearClosedListeners(self Node) {
	c := &l.config
	var closed []*string
	for i := range c.Nodes {
		for _, d := range c.allListeners(&c.Nodes[i]) {
			if d.kind != peers && !l.opens(&c.Nodes[i], d) {
				closed = append(closed, d.listed)
			}
		}
	}
	for _, d := range c.allListeners(&self) {
		if d.kind != peers && !l.opens(&self, d) {
			closed = append(closed, d.listen, d.advertise)
		}
	}
	for _, address := range closed {
		*address = ""
	}
}
