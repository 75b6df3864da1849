// Package certs keeps certificates current as their files change, says which region one belongs to, and makes new ones.
//
// A [Store] follows some PEM files, and keeps the last state of them that was valid. An [Identity] is a Store whose
// certificate names a region, with which nodes prove themselves to each other. An [Authority] signs certificates.
package certs

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/geminga-mq/geminga/internal/bom"
	"github.com/geminga-mq/geminga/internal/tasks"
)

const (
	pollInterval     = 500 * time.Millisecond
	reminderInterval = 24 * time.Hour
	maxFileSize      = 4 << 20
)

// Files names PEM files. Cert and Key come together; either they or CA may be left out.
type Files struct {
	Cert string `yaml:"cert"` // the certificate, then any intermediate ones
	Key  string `yaml:"key"`
	CA   string `yaml:"ca"` // the authorities to trust
}

// contents is what the files held at one moment.
type contents struct{ cert, key, ca string }

// material is contents that have passed every check.
type material struct {
	contents
	pair *tls.Certificate // nil without a certificate
	pool *x509.CertPool   // nil for the system's authorities
}

// Store holds the last good state of some files. They are taken together or not at all, and only once
// they have stopped changing. A new state applies to new connections.
type Store struct {
	files   Files
	region  string // that the certificate must belong to, if any
	logger  *slog.Logger
	tasks   *tasks.Group
	current atomic.Pointer[material]

	mu        sync.Mutex
	seen      contents // at the last poll
	lastError string   // the last one logged
	reminded  time.Time
	watchers  map[*func(keyPair, authorities []byte)]struct{}
}

// Open reads the files, and follows them until Close.
func Open(files Files, logger *slog.Logger) (*Store, error) { return open(files, "", logger) }

func open(files Files, region string, logger *slog.Logger) (*Store, error) {
	s := &Store{files: files, region: region, logger: logger, tasks: tasks.NewGroup(), watchers: map[*func(_, _ []byte)]struct{}{}}
	found, err := files.read()
	m, invalid := s.parse(found)
	if err := cmp.Or(err, invalid); err != nil {
		return nil, err
	}
	s.current.Store(m)
	s.tasks.Every(pollInterval, func(context.Context) { s.poll() })
	return s, nil
}

func (s *Store) Close() { s.tasks.Stop() }

// Expiry returns when the certificate ends. The store must have one.
func (s *Store) Expiry() time.Time { return s.current.Load().pair.Leaf.NotAfter }

// Watch is for a library that can only read files. It calls changed now and after every reload, with
// the certificate and its key in one PEM text, and the authorities in another.
func (s *Store) Watch(changed func(keyPair, authorities []byte)) (stop func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.watchers[&changed] = struct{}{}
	s.current.Load().notify(changed)
	return func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.watchers, &changed)
	}
}

func (m *material) notify(follower func(keyPair, authorities []byte)) {
	follower([]byte(m.cert+"\n"+m.key), []byte(m.ca))
}

func (s *Store) poll() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.reload(); err == nil {
		s.lastError = ""
	} else if err.Error() != s.lastError {
		s.lastError = err.Error()
		s.logger.Error("the certificate files have changed but cannot be used; keeping what was loaded before", "error", err)
	}
	if pair := s.current.Load().pair; pair != nil && time.Since(s.reminded) > reminderInterval {
		if leaf := pair.Leaf; time.Until(leaf.NotAfter) < leaf.NotAfter.Sub(leaf.NotBefore)/10 {
			s.reminded = time.Now()
			s.logger.Warn("a certificate is near its end; renew it", "file", s.files.Cert, "expires", leaf.NotAfter)
		}
	}
}

func (s *Store) reload() error {
	found, err := s.files.read()
	if err != nil {
		return err
	}
	settled := found == s.seen
	s.seen = found
	if !settled || found == s.current.Load().contents {
		return nil
	}
	m, err := s.parse(found)
	if err != nil {
		return err
	}
	s.current.Store(m)
	for follower := range s.watchers {
		m.notify(*follower)
	}
	s.logger.Info("reloaded certificates", "cert", s.files.Cert, "ca", s.files.CA)
	return nil
}

func (f Files) read() (contents, error) {
	cert, certErr := readFile(f.Cert)
	key, keyErr := readFile(f.Key)
	ca, caErr := readFile(f.CA)
	return contents{cert, key, ca}, cmp.Or(certErr, keyErr, caErr)
}

func readFile(path string) (string, error) {
	if path == "" {
		return "", nil
	}
	file, err := os.Open(path)
	if err != nil {
		if strings.Contains(path, "-----BEGIN") {
			return "", errors.New("a certificate or key is given where the name of its file belongs")
		}
		return "", err
	}
	defer file.Close()
	text, err := io.ReadAll(io.LimitReader(file, maxFileSize+1))
	if len(text) > maxFileSize {
		return "", fmt.Errorf("%s is too large to be a certificate or a key", path)
	}
	return string(bom.Decode(text)), err
}

func (s *Store) parse(c contents) (*material, error) {
	m := &material{contents: c}
	if s.files.CA != "" {
		authorities, err := parseCertificates(s.files.CA, c.ca)
		if err != nil {
			return nil, err
		}
		m.pool = poolOf(authorities)
	}
	if s.files.Cert == "" {
		return m, nil
	}
	chain, pair, err := parsePair(s.files, c)
	if err != nil {
		return nil, err
	}
	m.pair = pair
	if s.region != "" {
		for _, usage := range []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth} {
			if err := m.verifyNode(chain, usage, s.region); err != nil {
				return nil, fmt.Errorf("%s cannot be this node's certificate: %w", s.files.Cert, err)
			}
		}
	}
	return m, nil
}

func parsePair(files Files, c contents) ([]*x509.Certificate, *tls.Certificate, error) {
	chain, err := parseCertificates(files.Cert, c.cert)
	if err != nil {
		return nil, nil, err
	}
	pair, err := tls.X509KeyPair([]byte(c.cert), []byte(c.key))
	if err != nil {
		return nil, nil, fmt.Errorf("%s is not the unencrypted key of %s: %w", files.Key, files.Cert, err)
	}
	if now, leaf := time.Now(), chain[0]; now.Before(leaf.NotBefore) || now.After(leaf.NotAfter) {
		return nil, nil, fmt.Errorf("%s is valid only from %s to %s",
			files.Cert, leaf.NotBefore.Format(time.RFC3339), leaf.NotAfter.Format(time.RFC3339))
	}
	return chain, &pair, nil
}

// parseCertificates is stricter than the standard library, which passes over a block that is cut short.
func parseCertificates(path, text string) (certificates []*x509.Certificate, err error) {
	blocks := 0
	block, rest := pem.Decode([]byte(text))
	for ; block != nil; block, rest = pem.Decode(rest) {
		blocks++
		if block.Type == "CERTIFICATE" {
			certificate, err := x509.ParseCertificate(block.Bytes)
			if err != nil {
				return nil, fmt.Errorf("%s holds a damaged certificate: %w", path, err)
			}
			certificates = append(certificates, certificate)
		}
	}
	switch {
	case strings.Count(text, "-----BEGIN") > blocks, bytes.HasPrefix(bytes.TrimSpace(rest), []byte("-")):
		return nil, fmt.Errorf("%s is cut short or damaged", path)
	case len(certificates) == 0:
		return nil, fmt.Errorf("%s holds no certificate in PEM form", path)
	}
	return certificates, nil
}

func poolOf(certificates []*x509.Certificate) *x509.CertPool {
	pool := x509.NewCertPool()
	for _, certificate := range certificates {
		pool.AddCert(certificate)
	}
	return pool
}
