package node

import (
	"cmp"
	"crypto/tls"
	"fmt"
	"log/slog"
	"net/url"
	"path/filepath"

	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/cmd/geminga/internal/cli"
	"github.com/geminga-mq/geminga/internal/auth"
	"github.com/geminga-mq/geminga/internal/certs"
	"github.com/geminga-mq/geminga/internal/config"
)

// credentials is what a node proves itself with, and checks others against. What is not configured is nil.
type credentials struct {
	identity     *certs.Identity
	clients      *tls.Config
	auth         *auth.Authenticator
	etcd, nats   *certs.Store
	etcdPassword string
	certificates map[string]*certs.Store // that the node shows, by setting
}

// CheckCredentials reads the certificates and secrets that a node would start with.
func CheckCredentials(cfg config.Config) error {
	n := &Node{}
	_, err := n.loadCredentials(cfg, slog.New(slog.DiscardHandler))
	return cmp.Or(err, n.Close())
}

// loadCredentials reads every certificate and secret, so that a bad one stops the node before it starts anything.
func (n *Node) loadCredentials(cfg config.Config, logger *slog.Logger) (t credentials, err error) {
	t.certificates = map[string]*certs.Store{}
	open := func(setting string, files certs.Files) *certs.Store {
		if err != nil || files == (certs.Files{}) {
			return nil
		}
		store, problem := certs.Open(files, logger)
		if problem != nil {
			err = fmt.Errorf("%s: %w", setting, problem)
			return nil
		}
		n.onClose(store.Close)
		if files.Cert != "" {
			t.certificates[setting+".cert"] = store
		}
		return store
	}

	var own *certs.Store
	if cfg.TLS.Cert != "" {
		t.identity, err = certs.OpenIdentity(cfg.TLS.ForNodes(), cfg.Region, logger)
		if err != nil {
			return t, fmt.Errorf("tls: %w", err)
		}
		n.onClose(t.identity.Close)
		own, t.certificates["tls.cert"] = t.identity.Store, t.identity.Store
	}
	shown := cmp.Or(open("tls.clients", certs.Files{Cert: cfg.TLS.Clients.Cert, Key: cfg.TLS.Clients.Key}), own)
	var clientCAs *certs.Store
	if cfg.Auth.ClientCertificates {
		clientCAs = cmp.Or(open("tls.clients", certs.Files{CA: cfg.TLS.Clients.CA}), own)
	}
	t.etcd, t.nats = open("external.etcdTLS", cfg.External.EtcdTLS), open("external.natsTLS", cfg.External.NATSTLS)
	if err != nil {
		return t, err
	}
	if shown != nil {
		t.clients = shown.Server(clientCAs)
	}

	if path := cfg.External.EtcdPasswordFile; path != "" {
		t.etcdPassword, err = cli.ReadSecretFile("external.etcdPasswordFile", path)
	}
	if path := cfg.External.NATSCredentialsFile; path != "" && err == nil {
		_, err = cli.ReadSecretFile("external.natsCredentialsFile", path)
	}
	if err != nil {
		return t, err
	}
	t.auth, err = auth.New(cfg.Auth, logger)
	if t.auth != nil {
		n.onClose(t.auth.Close)
	}
	return t, err
}

func (t credentials) metadata(cfg config.Config) cluster.Metadata {
	m := cluster.Metadata{Members: map[string]string{}, URLs: cfg.External.Etcd, User: cfg.External.EtcdUser, Password: t.etcdPassword}
	m.Quota, m.AcceptRestore = int64(cfg.Metadata.Quota), cfg.Metadata.AcceptRestore
	m.HeartbeatFile = filepath.Join(cfg.DataDir, "heartbeat.json")
	for _, entry := range cfg.NodesWith(config.RoleMetadata) {
		m.Members[entry.Name] = entry.Node
	}
	if t.etcd != nil {
		var hosts []string
		for _, text := range m.URLs {
			u, _ := url.Parse(text) // loading the configuration has checked it
			hosts = append(hosts, u.Hostname())
		}
		m.TLS = t.etcd.Client(hosts...)
	}
	return m
}
