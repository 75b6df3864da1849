package config

import (
	"cmp"
	"fmt"
	"net/url"
	"path/filepath"
	"slices"
	"strings"

	"github.com/geminga-mq/geminga/internal/certs"
	"github.com/geminga-mq/geminga/internal/geoaddr"
)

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

// ForNodes returns the files of the node's identity.
func (t TLS) ForNodes() certs.Files { return certs.Files{Cert: t.Cert, Key: t.Key, CA: t.CA} }

// forClients returns the files of the listeners for clients.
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
	paths := l.config.Auth.Files()
	for _, path := range l.config.files() {
		paths = append(paths, path)
	}
	for _, path := range paths {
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
