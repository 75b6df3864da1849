package config

import (
	"errors"
	"fmt"
	"slices"
	"strings"
)

// A listener is for clients, with or without TLS, or for other nodes.
type audience int

const (
	plainClients audience = iota
	tlsClients
	peers
)

// door is one of a node's listeners, and the settings that describe it.
type door struct {
	name, defaultPort         string
	audience                  audience
	listed, listen, advertise *string
}

func (c *Config) allDoors(n *Node) []door {
	return []door{
		{"pulsar", "6650", plainClients, &n.Pulsar, &c.Listen.Pulsar, &c.Advertise.Pulsar},
		{"pulsarTLS", "6651", tlsClients, &n.PulsarTLS, &c.Listen.PulsarTLS, &c.Advertise.PulsarTLS},
		{"http", "8080", plainClients, &n.HTTP, &c.Listen.HTTP, &c.Advertise.HTTP},
		{"https", "8443", tlsClients, &n.HTTPS, &c.Listen.HTTPS, &c.Advertise.HTTPS},
		{"node", "6660", peers, &n.Node, &c.Listen.Node, &c.Advertise.Node},
		{"geo", "6670", peers, &n.Geo, &c.Listen.Geo, &c.Advertise.Geo},
	}
}

// doors returns the listeners that a node opens.
func (l *loader) doors(n *Node) []door {
	return slices.DeleteFunc(l.config.allDoors(n), func(d door) bool { return !l.opens(n, d) })
}

func (l *loader) opens(n *Node, d door) bool {
	c := &l.config
	certified := c.TLS.forClients().Cert != ""
	switch {
	case d.name == "geo":
		return n.Is(RoleBroker) && len(c.External.NATS) == 0
	case d.audience == peers:
		return true
	case strings.HasPrefix(d.name, "pulsar") && !n.Is(RoleBroker), isOff(*d.listen), isOff(*d.listed):
		return false
	case d.audience == tlsClients:
		return certified
	}
	// Beside TLS, a plain listener is opened only when it is asked for.
	return !certified || *d.listed != "" || l.origins["listen."+d.name] != ""
}

// unlisted reports whether a door that is open is left out of the list of nodes: a plain one beside
// TLS, asked for by listen alone, as for a scraper on the same machine.
func (l *loader) unlisted(d door) bool {
	return d.audience == plainClients && *d.listed == "" && l.config.TLS.forClients().Cert != ""
}

func isOff(address string) bool {
	on, err := parseBool(address)
	return err == nil && !on && address != "0"
}

func (l *loader) checkListeners() error {
	c, self := &l.config, l.config.Self()
	taken, open := map[string]string{}, map[string]bool{}
	for _, d := range c.allDoors(&self) {
		listen, advertise := "listen."+d.name, "advertise."+d.name
		if !l.opens(&self, d) {
			if written := *d.listen + *d.listed; d.audience == tlsClients && written != "" && !isOff(written) && c.TLS.forClients().Cert == "" {
				return l.fault(listen, fmt.Errorf("the %s listener needs a certificate: set tls.cert or tls.clients.cert", d.name))
			}
			continue
		}
		if d.audience == tlsClients && *d.listen == "" {
			*d.listen = "127.0.0.1:" + d.defaultPort
		}
		host, port, err := splitAddress(*d.listen)
		switch lacks := c.lacks(d); {
		case err != nil:
			return l.wrong(listen, *d.listen, err)
		case port != 0 && taken[*d.listen] != "":
			return l.wrong(listen, *d.listen, fmt.Errorf("%s has that address", taken[*d.listen]))
		case !isLoopback(host) && !c.Insecure && lacks != "":
			return l.fault(listen, fmt.Errorf("%s is %s, where other machines could connect without %s, "+
				"or use 127.0.0.1, or accept that with --insecure or \"insecure: true\"", listen, *d.listen, lacks))
		case *d.advertise == "" && isWildcard(host):
			return l.fault(listen, fmt.Errorf("%s is on every interface, so %s must say which host:port to dial", listen, advertise))
		}
		taken[*d.listen], open[d.name] = listen, true
		if *d.advertise != "" {
			if err := checkDialable(*d.advertise); err != nil {
				return l.wrong(advertise, *d.advertise, err)
			}
		}
	}
	switch {
	case self.Is(RoleBroker) && !open["pulsar"] && !open["pulsarTLS"]:
		return l.fault("listen.pulsar", errors.New("a broker needs listen.pulsar or listen.pulsarTLS, and neither is on"))
	case !open["http"] && !open["https"]:
		return l.fault("listen.http", errors.New("a node needs listen.http or listen.https, and neither is on"))
	}
	l.clearClosedDoors(self)
	return nil
}

// lacks names what a listener would need to be safe off loopback, and how to get it.
func (c *Config) lacks(d door) string {
	switch {
	case !c.Auth.Enabled():
		return "authentication; set auth and tls (`geminga init` writes both)"
	case d.audience == plainClients && c.TLS.forClients().Cert != "":
		return "TLS; set it to off"
	case d.audience != tlsClients && c.TLS.Cert == "":
		return "TLS; set tls.cert, tls.key and tls.ca"
	}
	return ""
}

// clearClosedDoors leaves no address for a client listener that is not opened.
func (l *loader) clearClosedDoors(self Node) {
	c := &l.config
	var closed []*string
	for i := range c.Nodes {
		for _, d := range c.allDoors(&c.Nodes[i]) {
			if d.audience != peers && !l.opens(&c.Nodes[i], d) {
				closed = append(closed, d.listed)
			}
		}
	}
	for _, d := range c.allDoors(&self) {
		if d.audience != peers && !l.opens(&self, d) {
			closed = append(closed, d.listen, d.advertise)
		}
	}
	for _, address := range closed {
		*address = ""
	}
}
