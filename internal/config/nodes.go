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

// The roles of a node.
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
}

// Is reports whether the node has a role.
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

// NodesWith returns the listed nodes that have a role.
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
	for _, step := range []func() error{l.resolveRoles, l.resolveAddresses, l.checkRoleCounts, l.resolveCopies, l.findSelf} {
		if err := step(); err != nil {
			return err
		}
	}
	return nil
}

func (l *loader) resolveRoles() error {
	c, seen := &l.config, map[string]bool{}
	for i := range c.Nodes {
		n, key := &c.Nodes[i], index("nodes", i)
		if err := l.checkItemName(key, n.Name, names.Check("node", n.Name), seen); err != nil {
			return err
		}
		if n.Rack != "" {
			if err := l.errorAt(key+".rack", names.Check("rack", n.Rack)); err != nil {
				return err
			}
		}
		if n.Roles == nil {
			n.Roles = []string{RoleBroker, RoleBookie}
		} else if len(n.Roles) == 0 {
			return l.errorAt(key+".roles", fmt.Errorf("node %s has no role; leave roles out for a broker and bookie", n.Name))
		}
		for j := range n.Roles {
			n.Roles[j] = strings.ToLower(n.Roles[j])
			if err := l.oneOf(index(key+".roles", j), n.Roles[j], RoleBroker, RoleBookie, RoleMetadata); err != nil {
				return err
			}
		}
		if n.Is(RoleMetadata) && len(c.External.Etcd) > 0 {
			return l.errorAt(key+".roles", fmt.Errorf("node %s has the role metadata, but external.etcd keeps the metadata", n.Name))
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
		for _, ln := range l.openListeners(n) {
			key := item + "." + ln.name
			switch {
			case l.unlisted(ln):
				continue
			case *ln.listed == "" && host == "":
				return l.errorAt(item, fmt.Errorf("node %s needs a host, or else a host:port in %s", n.Name, ln.name))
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
				return l.errorAt(key, fmt.Errorf("the %s address of node %s is %s, and so is %s", ln.name, n.Name, *ln.listed, taken[address]))
			}
			taken[address] = fmt.Sprintf("the %s address of node %s", ln.name, n.Name)
		}
	}
	return nil
}

func (l *loader) checkRoleCounts() error {
	c := l.config
	var problem string
	switch bookies, members := len(c.NodesWith(RoleBookie)), len(c.NodesWith(RoleMetadata)); {
	case len(c.NodesWith(RoleBroker)) == 0:
		problem = "no node has the role broker, so nothing would serve clients"
	case bookies == 0:
		problem = "no node has the role bookie, so nothing would store messages"
	case bookies == 2:
		problem = "a region of two bookies could not recover from losing either; give it one, or three or more"
	case len(c.External.Etcd) == 0 && !slices.Contains([]int{1, 3, 5}, members):
		problem = fmt.Sprintf("%d nodes have the role metadata; give it to 1, 3 or 5", members)
	default:
		return nil
	}
	return l.errorAt("nodes", errors.New(problem))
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
		return l.errorAt(key, fmt.Errorf("%s is %d, but must be 1, 3, 5 or another odd number: a majority confirms each entry", key, copies))
	case counted && copies > bookies:
		return l.errorAt(key, fmt.Errorf("%s is %d, but each copy needs a bookie, and the region has %d", key, copies, bookies))
	}
	return nil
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
		return l.errorAt("node", fmt.Errorf("say which node this is, with --node, GEMINGA_NODE or \"node:\"; the nodes are %s", strings.Join(listed, ", ")))
	} else if i < 0 {
		return l.invalidValue("node", c.Node, fmt.Errorf("it is not in nodes, which lists %s", strings.Join(listed, ", ")))
	}
	for _, ln := range l.openListeners(&c.Nodes[i]) {
		if l.unlisted(ln) {
			continue
		}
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
