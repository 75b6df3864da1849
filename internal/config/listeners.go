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
	return slices.DeleteFunc(l.config.allListeners(n), func(ln listener) bool { return !l.opens(n, ln) })
}

func (l *loader) opens(n *Node, ln listener) bool {
	c := &l.config
	certified := c.TLS.forClients().Cert != ""
	switch {
	case ln.name == "geo":
		return n.Is(RoleBroker) && len(c.External.NATS) == 0
	case ln.kind == peers:
		return true
	case strings.HasPrefix(ln.name, "pulsar") && !n.Is(RoleBroker), isOff(*ln.listen), isOff(*ln.listed):
		return false
	case ln.kind == tlsClients:
		return certified
	}
	// Beside TLS, a plain listener is opened only when it is asked for.
	return !certified || *ln.listed != "" || l.setAt["listen."+ln.name] != ""
}

// unlisted reports whether an open listener is left out of the list of nodes: a plain one beside TLS, asked for by
// listen alone, as for a scraper on the same machine.
func (l *loader) unlisted(ln listener) bool {
	return ln.kind == plainClients && *ln.listed == "" && l.config.TLS.forClients().Cert != ""
}

func isOff(address string) bool {
	on, err := parseBool(address)
	return err == nil && !on && address != "0"
}

func (l *loader) checkListeners() error {
	c, self := &l.config, l.config.Self()
	taken, open := map[string]string{}, map[string]bool{}
	for _, ln := range c.allListeners(&self) {
		listen, advertise := "listen."+ln.name, "advertise."+ln.name
		if !l.opens(&self, ln) {
			if written := *ln.listen + *ln.listed; ln.kind == tlsClients && written != "" && !isOff(written) && c.TLS.forClients().Cert == "" {
				return l.errorAt(listen, fmt.Errorf("the %s listener needs a certificate: set tls.cert or tls.clients.cert", ln.name))
			}
			continue
		}
		if ln.kind == tlsClients && *ln.listen == "" {
			*ln.listen = "127.0.0.1:" + ln.defaultPort
		}
		host, port, err := splitAddress(*ln.listen)
		switch lacks := c.missingSecurity(ln); {
		case err != nil:
			return l.invalidValue(listen, *ln.listen, err)
		case port != 0 && taken[*ln.listen] != "":
			return l.invalidValue(listen, *ln.listen, fmt.Errorf("%s has that address", taken[*ln.listen]))
		case !isLoopback(host) && !c.Insecure && lacks != "":
			return l.errorAt(listen, fmt.Errorf("%s is %s, where other machines could connect without %s, "+
				"or use 127.0.0.1, or accept that with --insecure or \"insecure: true\"", listen, *ln.listen, lacks))
		case *ln.advertise == "" && isWildcard(host):
			return l.errorAt(listen, fmt.Errorf("%s is on every interface, so %s must say which host:port to dial", listen, advertise))
		}
		taken[*ln.listen], open[ln.name] = listen, true
		if *ln.advertise != "" {
			if err := checkDialable(*ln.advertise); err != nil {
				return l.invalidValue(advertise, *ln.advertise, err)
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
func (c *Config) missingSecurity(ln listener) string {
	switch {
	case !c.Auth.Enabled():
		return "authentication; set auth and tls (`geminga init` writes both)"
	case ln.kind == plainClients && c.TLS.forClients().Cert != "":
		return "TLS; set it to off"
	case ln.kind != tlsClients && c.TLS.Cert == "":
		return "TLS; set tls.cert, tls.key and tls.ca"
	}
	return ""
}

// clearClosedListeners leaves no address for a client listener that is not opened.
func (l *loader) clearClosedListeners(self Node) {
	c := &l.config
	var closed []*string
	for i := range c.Nodes {
		for _, ln := range c.allListeners(&c.Nodes[i]) {
			if ln.kind != peers && !l.opens(&c.Nodes[i], ln) {
				closed = append(closed, ln.listed)
			}
		}
	}
	for _, ln := range c.allListeners(&self) {
		if ln.kind != peers && !l.opens(&self, ln) {
			closed = append(closed, ln.listen, ln.advertise)
		}
	}
	for _, address := range closed {
		*address = ""
	}
}
