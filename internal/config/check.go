package config

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"net/url"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/geminga-mq/geminga/internal/certs"
	"github.com/geminga-mq/geminga/internal/geoaddr"
	"github.com/geminga-mq/geminga/internal/memory"
	"github.com/geminga-mq/geminga/internal/names"
)

// ErrNoRegion is for settings that name no region.
var ErrNoRegion = errors.New("region must be set")

// check fills in the defaults that depend on other settings, and returns the first fault in them all.
func (l *loader) check() error {
	c := &l.config
	c.Log.Level, c.Log.Format = strings.ToLower(c.Log.Level), strings.ToLower(c.Log.Format)
	if c.Region == "" {
		return l.errorAt("region", ErrNoRegion)
	}
	if err := cmp.Or(
		l.errorAt("region", names.Check("region", c.Region)),
		l.checkSecurity(),
		l.checkExternal(),
		l.resolveNodes(),
	); err != nil {
		return err
	}
	return cmp.Or(
		l.errorAt("node", names.Check("node", c.Node)),
		l.required("dataDir", c.DataDir),
		l.oneOf("log.level", c.Log.Level, "debug", "info", "warn", "error"),
		l.oneOf("log.format", c.Log.Format, "text", "json"),
		l.checkListeners(),
		l.checkNamedListeners(),
		l.checkRegions(),
		l.checkBootstrap(),
		checkRange(l, "metadata.quota", c.Metadata.Quota, 8*MiB, 64*GiB),
		checkRange(l, "storage.unsubscribedRetention", c.Storage.UnsubscribedRetention, Duration(time.Second), Duration(3650*24*time.Hour)),
		checkRange(l, "storage.repairDelay", c.Storage.RepairDelay, Duration(time.Second), Duration(30*24*time.Hour)),
		checkRange(l, "storage.ledgerSize", c.Storage.LedgerSize, 64*KiB, 16*GiB),
		checkRange(l, "storage.volumeSize", c.Storage.VolumeSize, MiB, TiB),
		checkRange(l, "storage.diskReserve", c.Storage.DiskReserve, MiB, 1024*TiB),
		checkRange(l, "storage.diskLimit", cmp.Or(c.Storage.DiskLimit, TiB), 64*MiB, 1024*TiB),
		checkRange(l, "broker.maxMessageSize", c.Broker.MaxMessageSize, KiB, 32*MiB),
		checkRange(l, "broker.maxLinkBandwidth", cmp.Or(c.Broker.MaxLinkBandwidth, TiB), 64*KiB, TiB),
		checkRange(l, "broker.maxConnections", c.Broker.MaxConnections, 1, maxCount),
		checkRange(l, "broker.maxConnectionsPerAddress", c.Broker.MaxConnectionsPerAddress, 0, maxCount),
		checkRange(l, "broker.maxProducersAndConsumers", c.Broker.MaxProducersAndConsumers, 1, maxCount),
		checkRange(l, "broker.maxTopics", c.Broker.MaxTopics, 1, maxCount),
		checkRange(l, "broker.maxSubscriptionsPerTopic", c.Broker.MaxSubscriptionsPerTopic, 1, maxCount),
		checkRange(l, "broker.keepAlive", c.Broker.KeepAlive, Duration(100*time.Millisecond), Duration(time.Hour)),
		l.resolveMemory(),
	)
}

// errorAt puts before err the place where key, or else the section that lacks it, was written.
func (l *loader) errorAt(key string, err error) error {
	if err == nil {
		return nil
	}
	for ; key != ""; key = key[:max(0, strings.LastIndexAny(key, ".["))] {
		if where, ok := l.setAt[key]; ok {
			return fmt.Errorf("%s: %w", where, err)
		}
	}
	if l.file != "" {
		return fmt.Errorf("%s: %w", l.file, err)
	}
	return err
}

func (l *loader) errorf(key, format string, args ...any) error {
	return l.errorAt(key, fmt.Errorf(format, args...))
}

// invalidValue says that key cannot have this value, unless why is nil.
func (l *loader) invalidValue(key, value string, why error) error {
	if why == nil {
		return nil
	}
	return l.errorf(key, "%s cannot be %q: %w", key, value, why)
}

func (l *loader) required(key, value string) error {
	if value != "" {
		return nil
	}
	return l.errorf(key, "%s must be set", key)
}

func (l *loader) oneOf(key, value string, choices ...string) error {
	if slices.Contains(choices, value) {
		return nil
	}
	return l.invalidValue(key, value, fmt.Errorf("write one of %s", strings.Join(choices, ", ")))
}

const maxCount = 100_000_000

func checkRange[T Size | Duration | int](l *loader, key string, value, least, most T) error {
	if least <= value && value <= most {
		return nil
	}
	return l.errorf(key, "%s is %v, but must be from %v to %v", key, value, least, most)
}

func (l *loader) checkGeo(list string, addresses []string) error {
	for i, text := range addresses {
		address, err := geoaddr.Parse(text)
		if key := index(list, i); err != nil {
			return l.errorf(key, "%s: %w", key, err)
		} else if err := checkDialable(address.HostPort()); err != nil {
			return l.invalidValue(key, address.String(), err)
		}
	}
	return nil
}

func (l *loader) checkRegions() error {
	seen := map[string]bool{}
	for i, region := range l.config.Regions {
		key := index("regions", i)
		if err := cmp.Or(
			l.checkItemName(key, region.Name, names.Check("region", region.Name), seen),
			l.invalidValue(key+".pulsar", region.Pulsar, checkURL(region.Pulsar, "pulsar", "pulsar+ssl")),
			l.invalidValue(key+".http", region.HTTP, checkURL(region.HTTP, "http", "https")),
			l.checkGeo(key+".geo", region.Geo),
		); err != nil {
			return err
		}
		if len(region.Geo) == 0 && region.Name != l.config.Region {
			return l.errorf(key, "region %s needs geo, the host:port at which this node dials it", region.Name)
		}
	}
	return nil
}

func (l *loader) checkBootstrap() error {
	known := []string{l.config.Region}
	for _, region := range l.config.Regions {
		if region.Name != l.config.Region {
			known = append(known, region.Name)
		}
	}
	checkList := func(key string, regions []string) (err error) {
		for i, region := range regions {
			err = cmp.Or(err, l.oneOf(index(key, i), region, known...))
		}
		return err
	}

	seen := map[string]bool{}
	for i, tenant := range l.config.Bootstrap.Tenants {
		key := index("bootstrap.tenants", i)
		if err := cmp.Or(
			l.checkItemName(key, tenant.Name, names.Check("tenant", tenant.Name), seen),
			checkList(key+".regions", tenant.Regions),
		); err != nil {
			return err
		}
	}
	for i, namespace := range l.config.Bootstrap.Namespaces {
		key := index("bootstrap.namespaces", i)
		parsed, invalid := names.ParseNamespace(namespace.Name)
		if err := cmp.Or(
			l.checkItemName(key, namespace.Name, invalid, seen),
			checkList(key+".regions", namespace.Regions),
			checkList(key+".replication", namespace.Replication),
		); err != nil {
			return err
		}
		if !seen[parsed.Tenant] {
			return l.invalidValue(key+".name", namespace.Name, fmt.Errorf("bootstrap.tenants does not list %q", parsed.Tenant))
		}
	}
	return nil
}

// checkItemName checks that a list's item has a name that is valid and its own.
func (l *loader) checkItemName(item, name string, invalid error, seen map[string]bool) error {
	key := item + ".name"
	if seen[name] {
		return l.invalidValue(key, name, errors.New("an earlier item has that name"))
	}
	seen[name] = true
	return cmp.Or(l.required(key, name), l.errorAt(key, invalid))
}

func splitAddress(address string) (host string, port uint64, err error) {
	host, digits, err := net.SplitHostPort(address)
	if err != nil || strings.ContainsAny(address, "/ ") {
		return "", 0, errors.New("write host:port, such as 127.0.0.1:6650")
	}
	if port, err = strconv.ParseUint(digits, 10, 16); err != nil {
		return "", 0, errors.New("a port is a number up to 65535")
	}
	return host, port, nil
}

func checkDialable(address string) error {
	host, port, err := splitAddress(address)
	if err == nil && (port == 0 || isWildcard(host)) {
		return errors.New("nobody can dial that, so name one host and port")
	}
	return err
}

// checkURL takes several hosts with commas between them, as Pulsar's clients do.
func checkURL(text string, schemes ...string) error {
	first, _, _ := strings.Cut(text, ",")
	if u, err := url.Parse(first); text == "" || (err == nil && slices.Contains(schemes, u.Scheme) && u.Host != "") {
		return nil
	}
	return fmt.Errorf("write %s://host:port", schemes[0])
}

func isLoopback(host string) bool {
	ip, err := netip.ParseAddr(host)
	return strings.EqualFold(host, "localhost") || (err == nil && ip.IsLoopback())
}

func isWildcard(host string) bool {
	ip, err := netip.ParseAddr(host)
	return host == "" || (err == nil && ip.IsUnspecified())
}

// resolveMemory sizes the budget and the two buffers that have settings, each from those that were given.
func (l *loader) resolveMemory() error {
	c := &l.config
	given := func(key string) bool { return l.setAt[key] != "" }
	budget := memory.Budget(c.MemoryBudget)
	if !given("storage.cacheSize") {
		c.Storage.CacheSize = Size(budget.Cache())
	}
	if !given("broker.publishBuffer") {
		c.Broker.PublishBuffer = max(Size(budget.Publishing()), c.Broker.MaxMessageSize)
	}
	if err := cmp.Or(
		checkRange(l, "memoryBudget", c.MemoryBudget, 256*MiB, 16*TiB),
		checkRange(l, "storage.cacheSize", c.Storage.CacheSize, MiB, TiB),
		checkRange(l, "broker.publishBuffer", c.Broker.PublishBuffer, c.Broker.MaxMessageSize, TiB),
	); err != nil {
		return err
	}
	needed := 3 * (c.Storage.CacheSize + c.Broker.PublishBuffer)
	if !given("memoryBudget") {
		c.MemoryBudget = max(c.MemoryBudget, needed)
	} else if c.MemoryBudget < needed {
		return l.errorf("memoryBudget", "memoryBudget is %v, but must be at least %v: three times storage.cacheSize and broker.publishBuffer together", c.MemoryBudget, needed)
	}
	return nil
}

// TLS names a node's certificates.
type TLS struct {
	// The node's certificate, which names its region. It turns on TLS for every port: see [below](#securing-a-node).
	Cert string `yaml:"cert"`
	// That certificate's key.
	Key string `yaml:"key"`
	// The authorities for other nodes and regions.
	CA string `yaml:"ca"`
	// Another certificate for clients to see, such as one from a public CA, and the authorities for clients' certificates.
	// Default: `tls.cert`, `tls.key`, `tls.ca`
	Clients certs.Files `yaml:"clients"`
}

func (t TLS) ForNodes() certs.Files { return certs.Files{Cert: t.Cert, Key: t.Key, CA: t.CA} }

func (t TLS) forClients() certs.Files {
	return certs.Files{Cert: cmp.Or(t.Clients.Cert, t.Cert), Key: cmp.Or(t.Clients.Key, t.Key), CA: cmp.Or(t.Clients.CA, t.CA)}
}

// files returns the settings, but for auth's, that name a certificate or a secret.
func (c *Config) files() map[string]*string {
	files := map[string]*string{
		"tls.cert": &c.TLS.Cert, "tls.key": &c.TLS.Key, "tls.ca": &c.TLS.CA,
		"external.etcdPasswordFile": &c.External.EtcdPasswordFile, "external.natsCredentialsFile": &c.External.NATSCredentialsFile,
	}
	for key, f := range map[string]*certs.Files{"tls.clients": &c.TLS.Clients, "external.etcdTLS": &c.External.EtcdTLS, "external.natsTLS": &c.External.NATSTLS} {
		files[key+".cert"], files[key+".key"], files[key+".ca"] = &f.Cert, &f.Key, &f.CA
	}
	return files
}

// isContent tells a key that was pasted in from the name of its file.
func isContent(value string) bool {
	return strings.HasPrefix(value, "data:") || strings.Contains(value, "-----BEGIN") || strings.Contains(value, "\n")
}

// resolvePaths makes the paths in a configuration file relative to its folder, so that the two move together.
func (l *loader) resolvePaths() {
	for _, path := range slices.AppendSeq(l.config.Auth.Files(), maps.Values(l.config.files())) {
		if *path != "" && !filepath.IsAbs(*path) && !isContent(*path) {
			*path = filepath.Join(filepath.Dir(l.file), *path)
		}
	}
}

func (l *loader) checkSecurity() error {
	c := &l.config
	for key, path := range c.files() {
		if isContent(*path) {
			return l.errorf(key, "%s takes the path of a file, not what is in it", key)
		}
	}
	if slices.ContainsFunc(c.Auth.Files(), func(path *string) bool { return isContent(*path) }) {
		return l.errorf("auth", "auth takes the paths of files, not what is in them")
	}
	e, clients := c.External, c.TLS.forClients()
	if err := cmp.Or(
		l.bothOrNeither("tls", "cert", c.TLS.Cert, "key", c.TLS.Key),
		l.bothOrNeither("tls", "cert", c.TLS.Cert, "ca", c.TLS.CA),
		l.bothOrNeither("tls.clients", "cert", c.TLS.Clients.Cert, "key", c.TLS.Clients.Key),
		l.bothOrNeither("external.etcdTLS", "cert", e.EtcdTLS.Cert, "key", e.EtcdTLS.Key),
		l.bothOrNeither("external.natsTLS", "cert", e.NATSTLS.Cert, "key", e.NATSTLS.Key),
		l.bothOrNeither("external", "etcdUser", e.EtcdUser, "etcdPasswordFile", e.EtcdPasswordFile),
		l.errorAt("auth", c.Auth.Check()),
	); err != nil {
		return err
	}
	switch {
	case c.Auth.ClientCertificates && (clients.Cert == "" || clients.CA == ""):
		return l.errorf("auth.clientCertificates", "auth.clientCertificates needs TLS, and tls.ca or tls.clients.ca to check them against")
	case c.TLS.Clients.CA != "" && !c.Auth.ClientCertificates:
		return l.errorf("tls.clients.ca", "tls.clients.ca has no effect without auth.clientCertificates")
	}
	return nil
}

// bothOrNeither checks that two settings of a section are both set, or neither.
func (l *loader) bothOrNeither(section, a, aValue, b, bValue string) error {
	if (aValue == "") == (bValue == "") {
		return nil
	}
	if aValue == "" {
		a, b = b, a
	}
	return l.errorAt(join(section, a), fmt.Errorf("%s needs %s", join(section, a), join(section, b)))
}

// checkExternal quotes no URL, since one may hold a password.
func (l *loader) checkExternal() error {
	e := l.config.External
	for i, text := range e.Etcd {
		key := index("external.etcd", i)
		switch u, err := url.Parse(text); {
		case err != nil || !slices.Contains([]string{"http", "https"}, u.Scheme) || checkDialable(u.Host) != nil:
			return l.errorf(key, "%s must be written http://host:port, or with https", key)
		case u.User != nil:
			return l.errorf(key, "%s has credentials, which go in external.etcdUser and external.etcdPasswordFile", key)
		case !strings.HasPrefix(e.Etcd[0], u.Scheme+":"):
			return l.errorf(key, "external.etcd must be all http or all https")
		case u.Scheme == "http" && l.exposes(u.Hostname()):
			return l.errorAt(key, errUnencrypted(key, "https"))
		}
	}
	switch {
	case e.EtcdTLS != certs.Files{} && (len(e.Etcd) == 0 || !strings.HasPrefix(e.Etcd[0], "https:")):
		return l.errorf("external.etcdTLS", "external.etcdTLS has no effect without https URLs in external.etcd")
	case e.EtcdUser != "" && len(e.Etcd) == 0:
		return l.errorf("external.etcdUser", "external.etcdUser has no effect without external.etcd")
	}
	return cmp.Or(l.checkGeo("external.nats", e.NATS), l.checkExternalNATS())
}

// checkExternalNATS covers the region's own, and those of other regions.
func (l *loader) checkExternalNATS() error {
	e, used, encrypted := l.config.External, false, false
	note := func(list string, texts []string, own bool) error {
		addresses, _ := geoaddr.ParseAll(texts) // checkGeo reports the error
		for i, address := range addresses {
			if !own && !address.IsURL() {
				continue
			}
			if key := index(list, i); !address.IsTLS() && l.exposes(address.Host()) {
				return l.errorAt(key, errUnencrypted(key, "tls"))
			}
			used, encrypted = true, encrypted || address.IsTLS()
		}
		return nil
	}
	err := note("external.nats", e.NATS, true)
	for i, region := range l.config.Regions {
		err = cmp.Or(err, note(index("regions", i)+".geo", region.Geo, false))
	}
	switch {
	case err != nil:
		return err
	case e.NATSTLS != certs.Files{} && !encrypted:
		return l.errorf("external.natsTLS", "external.natsTLS has no effect without a tls:// URL in external.nats or a region's geo")
	case e.NATSCredentialsFile != "" && !used:
		return l.errorf("external.natsCredentialsFile", "external.natsCredentialsFile has no effect without a URL in external.nats or a region's geo")
	}
	return nil
}

// exposes reports whether plain traffic to a host would undo what the node's other settings secure.
func (l *loader) exposes(host string) bool {
	c := &l.config
	return !c.Insecure && !isLoopback(host) && (c.Auth.Enabled() || c.TLS.forClients().Cert != "")
}

func errUnencrypted(key, scheme string) error {
	return fmt.Errorf("%s would send a secured node's data to another machine unencrypted; write %s://, or accept that with --insecure", key, scheme)
}
