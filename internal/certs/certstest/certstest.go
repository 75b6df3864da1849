// Package certstest makes certificates for tests.
package certstest

import (
	"errors"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/geminga-mq/geminga/internal/certs"
)

// CA is an authority that lasts for one test.
type CA struct {
	t         testing.TB
	authority *certs.Authority
	pem       []byte
}

func NewCA(t testing.TB) *CA {
	t.Helper()
	authority, pair, err := certs.NewAuthority("test CA", 24*time.Hour)
	if err != nil {
		t.Fatal(err)
	}
	return &CA{t: t, authority: authority, pem: pair.Cert}
}

// Node writes the files of a region's node on 127.0.0.1.
func (ca *CA) Node(region string) certs.Files {
	return ca.write(ca.authority.Node(region, region+"-node", []string{"127.0.0.1"}, 24*time.Hour))
}

// Client writes the files of a client.
func (ca *CA) Client(role string) certs.Files {
	return ca.write(ca.authority.Client(role, 24*time.Hour))
}

func (ca *CA) write(pair certs.Pair, err error) certs.Files {
	dir := ca.t.TempDir()
	files := certs.Files{Cert: filepath.Join(dir, "cert.pem"), Key: filepath.Join(dir, "key.pem"), CA: filepath.Join(dir, "ca.pem")}
	if err := errors.Join(err,
		os.WriteFile(files.Cert, pair.Cert, 0o600), os.WriteFile(files.Key, pair.Key, 0o600), os.WriteFile(files.CA, ca.pem, 0o600),
	); err != nil {
		ca.t.Fatal(err)
	}
	return files
}

// Identity returns that of a new node of a region, which trusts ca and any others.
func (ca *CA) Identity(region string, others ...*CA) *certs.Identity {
	files, trusted := ca.Node(region), ca.pem
	for _, other := range others {
		trusted = slices.Concat(trusted, other.pem)
	}
	if err := os.WriteFile(files.CA, trusted, 0o600); err != nil {
		ca.t.Fatal(err)
	}
	id, err := certs.OpenIdentity(files, region, slog.New(slog.DiscardHandler))
	if err != nil {
		ca.t.Fatal(err)
	}
	ca.t.Cleanup(id.Close)
	return id
}

// Open opens files until the test ends.
func Open(t testing.TB, files certs.Files) *certs.Store {
	t.Helper()
	store, err := certs.Open(files, slog.New(slog.DiscardHandler))
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(store.Close)
	return store
}
