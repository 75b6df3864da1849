package config

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"

	"github.com/geminga-mq/geminga/internal/names"
)

const (
	RoleBroker   = "broker"
	RoleBookie   = "bookie"
	RoleMetadata = "metadata"
)

// Node is one of a region's nodes. Load fills in its roles, and the addresses that those need.
type Node struct {
	Name string `yaml:"name"`
	// Host stands, with the default port, for each address that is left out.
	Host      string   `yaml:"host"`
	Pulsar    string   `yaml:"pulsar"`
	HTTP      string   `yaml:"http"`
	PulsarTLS string   `yaml:"pulsarTLS"`
	HTTPS     string   `yaml:"https"`
	Node      string   `yaml:"node"`
	Geo       string   `yaml:"geo"`
	Rack      string   `yaml:"rack"`
	Roles     []string `yaml:"roles"`

	Listeners []NodeListener `yaml:"listeners"`
}

func (n Node) Is(role string) bool { return slices.Contains(n.Roles, role) }

// Self returns this node's entry. A node that is configured with no list has every role that its region needs.
func (c Config) Self() Node {
	if i := slices.IndexFunc(c.Nodes, func(n Node) bool { return n.Name == c.Node }); i >= 0 {
		return c.Nodes[i]
	}
	self := Node{Name: c.Node, Roles: []string{RoleBroker, RoleBookie}}
	if len(c.External.Etcd) == 0 {
		self.Roles = append(self.Roles, RoleMetadata)
	}
	return self
}

func (c Config) NodesWith(role string) []Node {
	return slices.DeleteFunc(slices.Clone(c.Nodes), func(n Node) bool { return !n.Is(role) })
}

// resolveNodes completes the list of nodes, checks that they make a region, and finds this one among them.
func (l *loader) resolveNodes() error {
	c := &l.config
	if len(c.Nodes) == 0 {
		c.Node = cmp.Or(c.Node, c.Region+"-1")
		return l.resolveCopies()
	}
	return cmp.Or(l.resolveRoles(), l.resolveAddresses(), l.checkRoleCounts(), l.resolveCopies(), l.findSelf())
}

func (l *loader) resolveRoles() error {
	c, seen := &l.config, map[string]bool{}
	for i := range c.Nodes {
		n, key := &c.Nodes[i], index("nodes", i)
		if err := l.checkItemName(key, n.Name, names.Check("node", n.Name), seen); err != nil {
			return err
		}
		if err := names.Check("rack", n.Rack); err != nil && n.Rack != "" {
			return l.errorAt(key+".rack", err)
		}
		if n.Roles == nil {
			n.Roles = []string{RoleBroker, RoleBookie}
		} else if len(n.Roles) == 0 {
			return l.errorf(key+".roles", "node %s has no role; leave roles out for a broker and bookie", n.Name)
		}
		for j := range n.Roles {
			n.Roles[j] = strings.ToLower(n.Roles[j])
			if err := l.oneOf(index(key+".roles", j), n.Roles[j], RoleBroker, RoleBookie, RoleMetadata); err != nil {
				return err
			}
		}
		if n.Is(RoleMetadata) && len(c.External.Etcd) > 0 {
			return l.errorf(key+".roles", "node %s has the role metadata, but external.etcd keeps the metadata", n.Name)
		}
	}
	if len(c.External.Etcd) == 0 && len(c.NodesWith(RoleMetadata)) == 0 {
		for i := range threeOrOne(len(c.Nodes)) {
			c.Nodes[i].Roles = append(c.Nodes[i].Roles, RoleMetadata)
		}
	}
	return nil
}

// threeOrOne is how many of so many nodes hold a copy by default. Two would outlive the loss of neither.
func threeOrOne(nodes int) int {
	if nodes >= 3 {
		return 3
	}
	return 1
}

func (l *loader) resolveAddresses() error {
	c, taken := &l.config, map[string]string{}
	for i := range c.Nodes {
		n, item := &c.Nodes[i], index("nodes", i)
		host := strings.Trim(n.Host, "[]")
		if _, err := netip.ParseAddr(host); n.Host != "" && (isWildcard(host) || (err != nil && strings.ContainsAny(host, ":/, "))) {
			return l.invalidValue(item+".host", n.Host, errors.New("write one host's name or IP address; other ports go in pulsar, http, node and geo"))
		}
		for _, ln := range l.listedListeners(n) {
			key := item + "." + ln.name
			switch {
			case *ln.listed == "" && host == "":
				return l.errorf(item, "node %s needs a host, or else a host:port in %s", n.Name, ln.name)
			case *ln.listed == "":
				*ln.listed = net.JoinHostPort(host, ln.defaultPort)
			case host != "" && strings.Trim(*ln.listed, "0123456789") == "":
				*ln.listed = net.JoinHostPort(host, *ln.listed)
			}
			if err := checkDialable(*ln.listed); err != nil {
				return l.invalidValue(key, *ln.listed, err)
			}
			address := strings.Replace(strings.ToLower(*ln.listed), "localhost:", "127.0.0.1:", 1)
			if taken[address] != "" {
				return l.errorf(key, "the %s address of node %s is %s, and so is %s", ln.name, n.Name, *ln.listed, taken[address])
			}
			taken[address] = fmt.Sprintf("the %s address of node %s", ln.name, n.Name)
		}
	}
	return nil
}

func (l *loader) checkRoleCounts() error {
	c := l.config
	switch bookies, members := len(c.NodesWith(RoleBookie)), len(c.NodesWith(RoleMetadata)); {
	case len(c.NodesWith(RoleBroker)) == 0:
		return l.errorf("nodes", "no node has the role broker, so nothing would serve clients")
	case bookies == 0:
		return l.errorf("nodes", "no node has the role bookie, so nothing would store messages")
	case bookies == 2:
		return l.errorf("nodes", "a region of two bookies could not recover from losing either; give it one, or three or more")
	case len(c.External.Etcd) == 0 && !slices.Contains([]int{1, 3, 5}, members):
		return l.errorf("nodes", "%d nodes have the role metadata; give it to 1, 3 or 5", members)
	}
	return nil
}

func (l *loader) resolveCopies() error {
	const key = "storage.copies"
	c := &l.config
	bookies := max(1, len(c.NodesWith(RoleBookie)))
	if _, set := l.setAt[key]; !set {
		c.Storage.Copies = threeOrOne(bookies)
	}
	// Around an external etcd, nodes find each other with no list, so their number is not known here.
	counted := len(c.Nodes) > 0 || len(c.External.Etcd) == 0
	switch copies := c.Storage.Copies; {
	case copies%2 != 1:
		return l.errorf(key, "%s is %d, but must be 1, 3, 5 or another odd number: a majority confirms each entry", key, copies)
	case counted && copies > bookies:
		return l.errorf(key, "%s is %d, but each copy needs a bookie, and the region has %d", key, copies, bookies)
	}
	return nil
}

// UnnamedNodeError is for settings that list several nodes, and do not say which this is.
type UnnamedNodeError struct{ Nodes []string }

func (e UnnamedNodeError) Error() string {
	return `say which node this is, with --node, GEMINGA_NODE or "node:"; the nodes are ` + strings.Join(e.Nodes, ", ")
}

// findSelf takes this node's addresses from its entry.
func (l *loader) findSelf() error {
	c := &l.config
	var listed []string
	for _, n := range c.Nodes {
		listed = append(listed, n.Name)
	}
	if len(listed) == 1 {
		c.Node = cmp.Or(c.Node, listed[0])
	}
	i := slices.Index(listed, c.Node)
	if c.Node == "" {
		return l.errorAt("node", UnnamedNodeError{listed})
	} else if i < 0 {
		return l.invalidValue("node", c.Node, fmt.Errorf("it is not in nodes, which lists %s", strings.Join(listed, ", ")))
	}
	for _, ln := range l.listedListeners(&c.Nodes[i]) {
		if *ln.advertise != "" && *ln.advertise != *ln.listed {
			return l.invalidValue("advertise."+ln.name, *ln.advertise, fmt.Errorf("nodes tells the others to dial %s", *ln.listed))
		}
		*ln.advertise = *ln.listed
		if listen := "listen." + ln.name; l.setAt[listen] == "" {
			*ln.listen, l.setAt[listen] = *ln.listed, l.setAt[index("nodes", i)]
		}
	}
	return nil
}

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

// listedListeners are the open ones that the list of nodes gives an address. It leaves out a plain one beside TLS that
// is asked for by listen alone, as for a scraper on the same machine.
func (l *loader) listedListeners(n *Node) []listener {
	return slices.DeleteFunc(l.config.allListeners(n), func(ln listener) bool {
		return !l.opens(n, ln) || ln.kind == plainClients && *ln.listed == "" && l.config.TLS.forClients().Cert != ""
	})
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
				return l.errorf(listen, "the %s listener needs a certificate: set tls.cert or tls.clients.cert", ln.name)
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
			return l.errorf(listen, "%s is on every interface, so %s must say which host:port to dial", listen, advertise)
		}
		taken[*ln.listen], open[ln.name] = listen, true
		if err := checkDialable(*ln.advertise); err != nil && *ln.advertise != "" {
			return l.invalidValue(advertise, *ln.advertise, err)
		}
	}
	switch {
	case self.Is(RoleBroker) && !open["pulsar"] && !open["pulsarTLS"]:
		return l.errorf("listen.pulsar", "a broker needs listen.pulsar or listen.pulsarTLS, and neither is on")
	case !open["http"] && !open["https"]:
		return l.errorf("listen.http", "a node needs listen.http or listen.https, and neither is on")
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
	for i := range c.Nodes {
		for _, ln := range c.allListeners(&c.Nodes[i]) {
			if ln.kind != peers && !l.opens(&c.Nodes[i], ln) {
				*ln.listed = ""
			}
		}
	}
	// This comes last, since opens reads listen for every node.
	for _, ln := range c.allListeners(&self) {
		if ln.kind != peers && !l.opens(&self, ln) {
			*ln.listen, *ln.advertise = "", ""
		}
	}
}
