package certs

import (
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"strings"
)

// No public authority may sign a name under .internal.
const regionSuffix = ".region.geminga.internal"

// RegionName returns the DNS name that makes a certificate that of a region's node. It is never
// looked up. It is a DNS name because those are what etcd can check, and what a CA can be constrained to.
func RegionName(region string) string { return region + regionSuffix }

// RegionOf returns the region whose node a certificate belongs to. It does not verify the certificate.
func RegionOf(certificate *x509.Certificate) (string, error) {
	var regions []string
	for _, name := range certificate.DNSNames {
		if region, ok := strings.CutSuffix(name, regionSuffix); ok && region != "" {
			regions = append(regions, region)
		}
	}
	switch len(regions) {
	case 0:
		return "", fmt.Errorf("the certificate of %.100q is not a node's: it lacks the DNS name %s", certificate.Subject.CommonName, RegionName("REGION"))
	case 1:
		return regions[0], nil
	}
	return "", fmt.Errorf("the certificate of %.100q names %d regions, but a node has one", certificate.Subject.CommonName, len(regions))
}

// AnyRegion stands for whichever region a trusted certificate names.
const AnyRegion = ""

type Identity struct{ *Store }

// OpenIdentity is Open for a node of a region. It needs all three files, and takes only a certificate
// that the other nodes would accept.
func OpenIdentity(files Files, region string, logger *slog.Logger) (*Identity, error) {
	if files.Cert == "" || files.Key == "" || files.CA == "" {
		return nil, errors.New("a node needs a certificate, its key and a CA")
	}
	store, err := open(files, region, logger)
	if err != nil {
		return nil, err
	}
	return &Identity{store}, nil
}

// ServerConfig returns the settings of a listener that lets in only the nodes of a region.
func (id *Identity) ServerConfig(region string) *tls.Config {
	return &tls.Config{GetConfigForClient: func(*tls.ClientHelloInfo) (*tls.Config, error) {
		config := id.serverConfig(tls.VersionTLS13)
		config.ClientAuth = tls.RequireAnyClientCert
		config.VerifyConnection = func(state tls.ConnectionState) error {
			return untrusted(id.current.Load().verifyNode(state.PeerCertificates, x509.ExtKeyUsageClientAuth, region))
		}
		return config, nil
	}}
}

// ClientConfig returns the settings for reaching a node of a region, at whatever address.
func (id *Identity) ClientConfig(region string) *tls.Config {
	return id.clientConfig(tls.VersionTLS13, func(m *material, chain []*x509.Certificate) error {
		return m.verifyNode(chain, x509.ExtKeyUsageServerAuth, region)
	})
}

func (m *material) verifyNode(chain []*x509.Certificate, usage x509.ExtKeyUsage, want string) error {
	if err := m.verify(chain, usage); err != nil {
		return err
	}
	region, err := RegionOf(chain[0])
	if err == nil && want != AnyRegion && region != want {
		return fmt.Errorf("the certificate of %.100q is for region %q, not %q", chain[0].Subject.CommonName, region, want)
	}
	return err
}

// Refusal puts a dialler's error in an operator's words if either end would not trust the other, and
// otherwise returns nil.
func Refusal(err error) error {
	if ours, ok := errors.AsType[untrustedError](err); ok {
		return ours
	}
	if theirs, ok := errors.AsType[*net.OpError](err); ok && theirs.Op == "remote error" {
		return fmt.Errorf("it refused this node's certificate (%w); its log says why", theirs.Err)
	}
	if errors.As(err, new(tls.RecordHeaderError)) {
		return errors.New("it does not use TLS, and this node does")
	}
	return nil
}

// Server returns the settings of a listener for clients. If clientCAs is not nil, a client may present
// a certificate, which one of those authorities must then have signed.
func (s *Store) Server(clientCAs *Store) *tls.Config {
	return &tls.Config{GetConfigForClient: func(*tls.ClientHelloInfo) (*tls.Config, error) {
		config := s.serverConfig(tls.VersionTLS12)
		if clientCAs != nil {
			config.ClientAuth, config.ClientCAs = tls.VerifyClientCertIfGiven, clientCAs.current.Load().pool
		}
		return config, nil
	}}
}

func (s *Store) serverConfig(minVersion uint16) *tls.Config {
	return &tls.Config{
		MinVersion: minVersion, Certificates: []tls.Certificate{*s.current.Load().pair},
		SessionTicketsDisabled: true, // a resumed session would outlive a reload
	}
}

// Client returns the settings for dialling a server that somebody else runs. Its certificate must name one of hosts.
func (s *Store) Client(hosts ...string) *tls.Config {
	return s.clientConfig(tls.VersionTLS12, func(m *material, chain []*x509.Certificate) error {
		err := m.verify(chain, x509.ExtKeyUsageServerAuth)
		if err != nil {
			return err
		}
		err = errors.New("no host was named")
		for _, host := range hosts {
			if err = chain[0].VerifyHostname(host); err == nil {
				break
			}
		}
		return err
	})
}

// clientConfig verifies by hand, since a tls.Config has no way to change its authorities.
func (s *Store) clientConfig(minVersion uint16, verify func(*material, []*x509.Certificate) error) *tls.Config {
	return &tls.Config{
		MinVersion: minVersion, InsecureSkipVerify: true,
		VerifyConnection: func(state tls.ConnectionState) error {
			return untrusted(verify(s.current.Load(), state.PeerCertificates))
		},
		GetClientCertificate: func(*tls.CertificateRequestInfo) (*tls.Certificate, error) {
			return cmp.Or(s.current.Load().pair, new(tls.Certificate)), nil
		},
	}
}

func (m *material) verify(chain []*x509.Certificate, usage x509.ExtKeyUsage) error {
	if len(chain) == 0 {
		return errors.New("it has no certificate")
	}
	_, err := chain[0].Verify(x509.VerifyOptions{Roots: m.pool, Intermediates: poolOf(chain[1:]), KeyUsages: []x509.ExtKeyUsage{usage}})
	if err != nil {
		return fmt.Errorf("the certificate of %.100q, issued by %.100q, is not trusted: %w", chain[0].Subject.CommonName, chain[0].Issuer.CommonName, err)
	}
	return nil
}

// untrustedError says why this end refused the other's certificate.
type untrustedError struct{ error }

func untrusted(err error) error {
	if err == nil {
		return nil
	}
	return untrustedError{err}
}
