package etcd

import (
	"bytes"
	"crypto/tls"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"go.etcd.io/etcd/server/v3/embed"

	"github.com/geminga-mq/geminga/internal/certs"
)

// Raft's connections come in through the node's port, but etcd dials them itself, and takes
// certificates only as files. It reads the key pair at each handshake, so it gets a copy that is
// always whole. It reads the authorities once.

func (m *Member) scheme() string {
	if m.opts.Identity != nil {
		return "https"
	}
	return "http"
}

func (m *Member) url(peer Peer) string { return m.scheme() + "://" + peer.Address }

func addressOf(url string) string {
	_, address, _ := strings.Cut(url, "://")
	return address
}

// secure has etcd dial with this node's certificate, and accept only one of this region in answer.
func (m *Member) secure(config *embed.Config) error {
	if m.opts.Identity == nil {
		return nil
	}
	pairFile, caFile := filepath.Join(m.opts.Dir, "tls", "node.pem"), filepath.Join(m.opts.Dir, "tls", "ca.pem")
	var trusted []byte
	var first error
	stop := m.opts.Identity.Watch(func(keyPair, authorities []byte) {
		err := replaceFile(pairFile, keyPair)
		switch {
		case trusted == nil:
			trusted, first = authorities, errors.Join(err, replaceFile(caFile, authorities))
		case err != nil:
			m.opts.Logger.Error("the metadata member keeps its former certificate", "error", err)
		case len(m.opts.Peers) > 1 && !bytes.Equal(trusted, authorities):
			m.opts.Logger.Warn("the trusted authorities have changed; restart this metadata member before another gets a certificate from a new one")
		}
	})
	m.tasks.OnStop(stop, func() { _ = os.Remove(pairFile) })
	if first != nil {
		return fmt.Errorf("giving the metadata member its certificate: %w", first)
	}
	info := &config.PeerTLSInfo
	info.CertFile, info.KeyFile, info.TrustedCAFile = pairFile, pairFile, caFile
	info.ServerName, info.MinVersion = certs.RegionName(m.opts.Region), tls.VersionTLS13
	return nil
}

func replaceFile(path string, data []byte) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	if err := os.WriteFile(path+".new", data, 0o600); err != nil {
		return err
	}
	return os.Rename(path+".new", path)
}

// checkScheme refuses to turn TLS on or off in a region of several members. Their URLs are in Raft's
// log, and changing one takes a majority, which cannot form while they are wrong.
func (m *Member) checkScheme(server *embed.Etcd) error {
	for _, member := range server.Server.Cluster().Members() {
		if member.ID != server.Server.MemberID() && !strings.HasPrefix(member.PeerURLs[0], m.scheme()+"://") {
			founded := "with"
			if m.opts.Identity != nil {
				founded = "without"
			}
			return fmt.Errorf("region %s was founded %s TLS between its nodes, and a region of several metadata members cannot change that; "+
				"restore the tls settings, or make a new region and replicate to it", m.opts.Region, founded)
		}
	}
	return nil
}
