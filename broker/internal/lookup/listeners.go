package lookup

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/geminga-mq/geminga/broker/internal/events"
	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/names"
)

// A listener is a set of addresses, one for each broker and one for each region, that suits one network. A lookup is
// answered with those of one listener, in this region and in any that it is sent on to. The default listener has no
// name. One with a single address sends its clients to no broker's own, since any broker relays.

// IsSingleAddress reports whether a listener's clients reach every broker through one address.
func (r *Resolver) IsSingleAddress(listener string) bool {
	return slices.Contains(r.singleAddress, listener)
}

// SharedAddresses describes the named listeners for which two live brokers give one address, although it is no single address.
// Their clients cannot reach both. No node's settings show this if each has a file of its own.
func (r *Resolver) SharedAddresses() (problems []string) {
	owners := map[[2]string][]string{}
	for _, broker := range r.Node.LiveBrokerNames() {
		for listener, url := range r.Node.ListenersOf(broker) {
			if address := [2]string{listener, url}; !r.IsSingleAddress(listener) {
				owners[address] = append(owners[address], broker)
			}
		}
	}
	for address, brokers := range owners {
		if len(brokers) > 1 {
			slices.Sort(brokers)
			problems = append(problems, fmt.Sprintf("clients of listener %s cannot reach every topic, since nodes %s advertise the same %s: give each its own, or set singleAddress",
				address[0], strings.Join(brokers, ", "), address[1]))
		}
	}
	slices.Sort(problems)
	return problems
}

// Via returns a region's addresses for the clients of a listener.
func (e Endpoint) Via(listener string) (Endpoint, error) {
	if listener == "" {
		return e, nil
	}
	url, found := e.listeners[listener]
	if !found {
		return Endpoint{}, errcode.Malformed.Errorf("region %s serves this topic, and has no listener %.200q: %s", e.Name, listener, choices(e.listeners))
	}
	return e.at(anyHost(url)), nil
}

// at gives an endpoint the address of a named listener, whose port serves both protocols.
func (e Endpoint) at(url string) Endpoint {
	e.Pulsar, e.PulsarTLS, e.HTTP, e.HTTPS = "", "", "", ""
	if host, secure := strings.CutPrefix(url, "pulsar+ssl://"); secure {
		e.PulsarTLS, e.HTTPS = url, "https://"+host
	} else {
		e.Pulsar, e.HTTP = url, "http://"+strings.TrimPrefix(url, "pulsar://")
	}
	return e
}

func choices(listeners map[string]string) string {
	if len(listeners) == 0 {
		return "it has no named listener"
	}
	return "its listeners are " + strings.Join(slices.Sorted(maps.Keys(listeners)), ", ")
}

// checkListener refuses a name that none of the region's brokers has.
func (r *Resolver) checkListener(listener string) error {
	if _, own := r.Node.ListenersOf(r.Node.Self().Name)[listener]; own || listener == "" {
		return nil
	}
	all := map[string]string{}
	for _, node := range r.Node.RegisteredNodes() {
		maps.Copy(all, r.Node.ListenersOf(node.Name))
	}
	if _, found := all[listener]; !found {
		return errcode.Malformed.Errorf("region %s has no listener %.200q: %s", r.region, listener, choices(all))
	}
	return nil
}

// addressesOfBroker returns those of a listener, or the default ones and false if the broker lacks it.
func (r *Resolver) addressesOfBroker(broker cluster.Member, listener string) (_ Endpoint, found bool) {
	e := Endpoint{Name: broker.Name, Pulsar: broker.Pulsar, PulsarTLS: broker.PulsarTLS, HTTP: broker.HTTP, HTTPS: broker.HTTPS}
	if url, found := r.Node.ListenersOf(broker.Name)[listener]; found {
		return e.at(url), true
	}
	return e, listener == ""
}

// wayTo says how the client of a lookup reaches a topic's owner.
func (r *Resolver) wayTo(owner cluster.Member, q Request) (Endpoint, error) {
	direct, found := r.addressesOfBroker(owner, q.Listener)
	if r.IsSingleAddress(q.Listener) {
		// Clients under autoFailover list all regions, so one that takes its hosts in turn would dial another region next.
		strays := q.RotatesHosts && r.Catalog.Failovers.Get(q.Topic.Namespace).Term.Home != ""
		if q.CanRedial && !strays {
			direct.Dialled = true
			return direct, nil
		}
		// A service URL that only lists the brokers is no better than the owner's own address.
		region, err := r.AddressesOf(r.region).Via(q.Listener)
		if host := cmp.Or(region.PulsarTLS, region.Pulsar); err == nil && host != "" && (!found || !r.IsBrokerAddress(host)) {
			region.Redirect, region.Name = false, owner.Name
			return region, nil
		}
	}
	if !found {
		// Other brokers have it, so this one may be waiting for its turn to be restarted.
		return Endpoint{}, errcode.Unavailable.Errorf("node %s has the topic, and lacks the listener %q", owner.Name, q.Listener)
	}
	return direct, nil
}

// IsBrokerAddress reports whether a host:port, or a URL, is that of one of this region's brokers in any listener.
func (r *Resolver) IsBrokerAddress(address string) bool {
	same := func(url string) bool { return url != "" && strings.EqualFold(hostOf(url), hostOf(address)) }
	return slices.ContainsFunc(r.Node.RegisteredNodes(), func(node cluster.NodeStatus) bool {
		return same(node.Pulsar) || same(node.PulsarTLS) || slices.ContainsFunc(slices.Collect(maps.Values(r.Node.ListenersOf(node.Name))), same)
	})
}

func hostOf(url string) string {
	if _, host, found := strings.Cut(url, "://"); found {
		return host
	}
	return url
}

// AtHost returns the endpoint with one host:port for both kinds of Pulsar URL. Behind a balancer that ends TLS, the kind
// that a client reads is not the one that the broker sees.
func (e Endpoint) AtHost(address string) Endpoint {
	e.Pulsar, e.PulsarTLS = "pulsar://"+hostOf(address), "pulsar+ssl://"+hostOf(address)
	return e
}

// BelongsElsewhere reports, without waiting, whether a client that opens a topic here without a lookup should dial again:
// the namespace is served in another region, or stale says that its connection is from before its clients went back.
func (r *Resolver) BelongsElsewhere(name names.Topic, stale func() bool) bool {
	f := r.Catalog.Failovers.Get(name.Namespace)
	if events.IsTopic(name) {
		return false
	}
	return f.Home(r.region) != r.region || f.Term.Home == "" && len(f.RegionsRedirectedTo(r.region)) == 0 && stale()
}
