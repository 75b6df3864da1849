package certs

import (
	"cmp"
	"crypto"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"fmt"
	"net"
	"slices"
	"time"
)

// clockSlack lets a new certificate work on a machine whose clock is behind.
const clockSlack = time.Hour

// Pair is a certificate and its key, in PEM.
type Pair struct{ Cert, Key []byte }

// Authority signs certificates. Their keys are ECDSA P-256, which every Pulsar client can use.
type Authority struct {
	certificate *x509.Certificate
	key         crypto.PrivateKey
}

// NewAuthority makes a self-signed CA.
func NewAuthority(name string, validity time.Duration) (*Authority, Pair, error) {
	a := new(Authority)
	pair, err := a.issue(&x509.Certificate{
		Subject: pkix.Name{CommonName: name}, IsCA: true, KeyUsage: x509.KeyUsageCertSign | x509.KeyUsageCRLSign,
	}, validity)
	if err == nil {
		a, err = parseAuthority(Files{}, contents{cert: string(pair.Cert), key: string(pair.Key)})
	}
	return a, pair, err
}

// LoadAuthority reads a CA. If certFile holds several certificates, the key is that of the first.
func LoadAuthority(certFile, keyFile string) (*Authority, error) {
	files := Files{Cert: certFile, Key: keyFile}
	found, err := files.read()
	if err != nil {
		return nil, err
	}
	return parseAuthority(files, found)
}

func parseAuthority(files Files, c contents) (*Authority, error) {
	chain, pair, err := parsePair(files, c)
	if err != nil {
		return nil, err
	}
	if !chain[0].IsCA {
		return nil, fmt.Errorf("%s is not the certificate of a CA", files.Cert)
	}
	return &Authority{certificate: chain[0], key: pair.PrivateKey}, nil
}

// Node issues a node's certificate. hosts are the names and IP addresses at which clients reach it.
func (a *Authority) Node(region, node string, hosts []string, validity time.Duration) (Pair, error) {
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: node}, DNSNames: []string{RegionName(region)},
		KeyUsage: x509.KeyUsageDigitalSignature, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth},
	}
	return a.issueForHosts(template, hosts, validity)
}

// issueForHosts adds to a node's certificate the hosts that it does not name yet.
func (a *Authority) issueForHosts(template *x509.Certificate, hosts []string, validity time.Duration) (Pair, error) {
	for _, host := range slices.Sorted(slices.Values(hosts)) {
		if ip := net.ParseIP(host); ip != nil && !slices.ContainsFunc(template.IPAddresses, ip.Equal) {
			template.IPAddresses = append(template.IPAddresses, ip)
		} else if ip == nil && !slices.Contains(template.DNSNames, host) {
			template.DNSNames = append(template.DNSNames, host)
		}
	}
	if _, err := RegionOf(template); err != nil {
		return Pair{}, err
	}
	return a.issue(template, validity)
}

// Client issues a certificate with which a client proves a role.
func (a *Authority) Client(role string, validity time.Duration) (Pair, error) {
	return a.issue(&x509.Certificate{
		Subject: pkix.Name{CommonName: role}, KeyUsage: x509.KeyUsageDigitalSignature, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth},
	}, validity)
}

// Renew issues a certificate with the names and uses of one that this authority has signed, even if
// that has expired, and a new key.
// A node's gains the hosts.
func (a *Authority) Renew(certFile string, validity time.Duration, hosts ...string) (Pair, error) {
	text, err := readFile(certFile)
	chain, invalid := parseCertificates(certFile, text)
	if err := cmp.Or(err, invalid); err != nil {
		return Pair{}, err
	}
	old := chain[0]
	if old.IsCA || old.CheckSignatureFrom(a.certificate) != nil {
		return Pair{}, fmt.Errorf("%s is not a certificate that %q has issued to a node or client", certFile, a.certificate.Subject.CommonName)
	}
	template := &x509.Certificate{
		Subject: old.Subject, DNSNames: old.DNSNames, IPAddresses: old.IPAddresses, KeyUsage: old.KeyUsage, ExtKeyUsage: old.ExtKeyUsage,
	}
	if _, err := RegionOf(old); err == nil {
		return a.issueForHosts(template, hosts, validity)
	}
	return a.issue(template, validity)
}

// issue signs template, with its own new key if the authority has none yet.
func (a *Authority) issue(template *x509.Certificate, validity time.Duration) (Pair, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return Pair{}, err
	}
	template.NotBefore, template.NotAfter = time.Now().Add(-clockSlack), time.Now().Add(validity)
	template.BasicConstraintsValid = true
	parent, signer := a.certificate, a.key
	if parent == nil {
		parent, signer = template, key
	} else if template.NotAfter.After(parent.NotAfter) {
		template.NotAfter = parent.NotAfter // so that the reminder to renew comes in time
	}
	certificate, err := x509.CreateCertificate(rand.Reader, template, parent, key.Public(), signer)
	if err != nil {
		return Pair{}, err
	}
	keyBytes, err := x509.MarshalPKCS8PrivateKey(key)
	return Pair{
		Cert: pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certificate}),
		Key:  pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: keyBytes}),
	}, err
}
