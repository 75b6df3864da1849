package node

import (
	"cmp"
	"slices"
	"strings"

	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/config"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/policy"
)

const maxServiceHosts = 5

func seed(cfg config.Config, self cluster.Member) policy.Seed {
	var s policy.Seed
	for _, r := range cfg.Regions {
		s.Regions = append(s.Regions, listedRegion(r))
	}
	if !slices.ContainsFunc(s.Regions, func(r policy.Region) bool { return r.Name == cfg.Region }) {
		s.Regions = append(s.Regions, ownRegion(cfg, self))
	}
	addOwnListeners(&s.Regions[slices.IndexFunc(s.Regions, func(r policy.Region) bool { return r.Name == cfg.Region })], cfg)
	for _, t := range cfg.Bootstrap.Tenants {
		s.Tenants = append(s.Tenants, policy.Tenant{Name: t.Name, Regions: t.Regions})
	}
	for _, n := range cfg.Bootstrap.Namespaces {
		name, _ := names.ParseNamespace(n.Name) // loading the configuration has checked it
		s.Namespaces = append(s.Namespaces, policy.Namespace{Name: name, Regions: n.Regions, Replication: n.Replication})
	}
	return s
}

// listedRegion files each of a region's URLs by its scheme.
func listedRegion(listed config.Region) policy.Region {
	r := policy.Region{Name: listed.Name, Geo: listed.Geo, Pulsar: listed.Pulsar, HTTP: listed.HTTP}
	if strings.HasPrefix(r.Pulsar, "pulsar+ssl://") {
		r.Pulsar, r.PulsarTLS = "", r.Pulsar
	}
	if strings.HasPrefix(r.HTTP, "https://") {
		r.HTTP, r.HTTPS = "", r.HTTP
	}
	for _, listener := range listed.Listeners {
		setListener(&r, listener.Name, listener.Pulsar)
	}
	return r
}

func setListener(r *policy.Region, name, url string) {
	if r.Listeners == nil {
		r.Listeners = map[string]string{}
	}
	r.Listeners[name] = url
}

// addOwnListeners gives each named listener the URL that lists its brokers, unless the region's entry has one.
func addOwnListeners(own *policy.Region, cfg config.Config) {
	for i, listener := range cfg.ListenersOf(cfg.Self()) {
		scheme, self, _ := strings.Cut(listener.Advertise, "://")
		var hosts []string
		for _, broker := range cfg.NodesWith(config.RoleBroker) {
			host, sameScheme := strings.CutPrefix(cfg.ListenersOf(broker)[i].Advertise, scheme+"://")
			if sameScheme && len(hosts) < maxServiceHosts && !slices.Contains(hosts, host) {
				hosts = append(hosts, host)
			}
		}
		if own.Listeners[listener.Name] == "" {
			setListener(own, listener.Name, scheme+"://"+cmp.Or(strings.Join(hosts, ","), self))
		}
	}
}

// ownRegion names every broker where they are listed, so that each of them seeds the same record.
func ownRegion(cfg config.Config, self cluster.Member) policy.Region {
	own := policy.Region{Name: cfg.Region, Pulsar: self.Pulsar, PulsarTLS: self.PulsarTLS, HTTP: self.HTTP, HTTPS: self.HTTPS}
	if brokers := cfg.NodesWith(config.RoleBroker); len(brokers) > 0 {
		// A record's texts are bounded, and a client needs only one address that answers.
		brokers = brokers[:min(len(brokers), maxServiceHosts)]
		var pulsar, pulsarTLS, http, https []string
		for _, b := range brokers {
			pulsar, pulsarTLS = append(pulsar, b.Pulsar), append(pulsarTLS, b.PulsarTLS)
			http, https, own.Geo = append(http, b.HTTP), append(https, b.HTTPS), append(own.Geo, b.Geo)
		}
		own.Pulsar, own.PulsarTLS = serviceURL("pulsar://", pulsar), serviceURL("pulsar+ssl://", pulsarTLS)
		own.HTTP, own.HTTPS = serviceURL("http://", http), serviceURL("https://", https)
	} else if address := cmp.Or(cfg.Advertise.Geo, cfg.Listen.Geo); !strings.HasSuffix(address, ":0") {
		own.Geo = []string{address}
	}
	if len(cfg.External.NATS) > 0 {
		own.Geo = cfg.External.NATS
	}
	return own
}

func serviceURL(scheme string, addresses []string) string {
	addresses = nonEmpty(addresses...)
	if len(addresses) == 0 {
		return ""
	}
	return scheme + strings.Join(addresses, ",")
}

// dialAddresses returns the addresses at which this node reaches other regions, where its configuration says.
func dialAddresses(cfg config.Config) map[string][]string {
	addresses := map[string][]string{}
	for _, r := range cfg.Regions {
		if r.Name != cfg.Region && len(r.Geo) > 0 {
			addresses[r.Name] = r.Geo
		}
	}
	return addresses
}
