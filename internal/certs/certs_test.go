package certs

import (
	"bytes"
	"crypto/tls"
	"errors"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func newAuthority(t *testing.T) (*Authority, []byte) {
	a, pair, err := NewAuthority("CA of "+t.Name(), time.Hour)
	return must(a, err), pair.Cert
}

func write(t *testing.T, files Files, pair Pair, ca []byte) Files {
	t.Helper()
	if files.Cert == "" {
		dir := t.TempDir()
		files = Files{Cert: filepath.Join(dir, "cert"), Key: filepath.Join(dir, "key"), CA: filepath.Join(dir, "ca")}
	}
	if err := errors.Join(os.WriteFile(files.Cert, pair.Cert, 0o600), os.WriteFile(files.Key, pair.Key, 0o600), os.WriteFile(files.CA, ca, 0o600)); err != nil {
		t.Fatal(err)
	}
	return files
}

// byHand opens an identity that the test polls itself.
func byHand(files Files) (*Identity, *bytes.Buffer) {
	log := new(bytes.Buffer)
	id := must(OpenIdentity(files, "west", slog.New(slog.NewTextHandler(log, nil))))
	id.Close()
	return id, log
}

// handshake returns the common name that the client saw, and the errors of both ends.
func handshake(server, client *tls.Config) (string, error) {
	listener := must(tls.Listen("tcp", "127.0.0.1:0", server))
	defer listener.Close()
	served := make(chan error)
	go func() {
		conn := must(listener.Accept())
		defer conn.Close()
		served <- conn.(*tls.Conn).Handshake()
	}()
	conn := tls.Client(must(net.Dial("tcp", listener.Addr().String())), client)
	defer conn.Close()
	if err := errors.Join(conn.Handshake(), <-served); err != nil {
		return "", err
	}
	return conn.ConnectionState().PeerCertificates[0].Subject.CommonName, nil
}

func TestABadFileKeepsTheOldCertificateAndIsLoggedOnce(t *testing.T) {
	a, ca := newAuthority(t)
	other, otherCA := newAuthority(t)
	old, renewed := must(a.Node("west", "old", nil, time.Hour)), must(a.Node("west", "renewed", nil, time.Hour))
	files := write(t, Files{}, old, ca)
	id, log := byHand(files)
	config := id.ServerConfig("west")

	for _, c := range []struct {
		pair Pair
		ca   []byte
		want string
	}{
		{Pair{renewed.Cert[:200], renewed.Key}, ca, "cut short"},
		{Pair{nil, renewed.Key}, ca, "holds no certificate"},
		{Pair{renewed.Cert, old.Key}, ca, "is not the unencrypted key of"},
		{Pair{renewed.Key, renewed.Cert}, ca, "holds no certificate"},
		{renewed, slices.Concat(ca, otherCA[:5]), "cut short"},
		{renewed, otherCA, "is not trusted"},
		{must(a.Node("west", "expired", nil, -time.Minute)), ca, "is valid only from"},
		{must(a.Node("east", "east", nil, time.Hour)), ca, "is for region"},
		{must(a.Client("client", time.Hour)), ca, "incompatible key usage"},
		{must(other.Node("west", "foreign", nil, time.Hour)), ca, "unknown authority"},
	} {
		log.Reset()
		write(t, files, c.pair, c.ca)
		for range 4 {
			id.poll()
		}
		if name, err := handshake(config, id.ClientConfig("west")); name != "old" {
			t.Errorf("%s: it serves %q, %v", c.want, name, err)
		}
		if text := log.String(); strings.Count(text, "\n") != 1 || !strings.Contains(text, c.want) || strings.Contains(text, "PRIVATE") {
			t.Errorf("want one line with %q, got %q", c.want, text)
		}
		if _, err := OpenIdentity(files, "west", nil); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("at start-up, want %q, got %v", c.want, err)
		}
	}

	var followed []byte
	defer id.Watch(func(keyPair, _ []byte) { followed = keyPair })()
	write(t, files, renewed, ca)
	id.poll()
	id.poll()
	if name, err := handshake(config, id.ClientConfig("west")); name != "renewed" || !bytes.HasPrefix(followed, renewed.Cert) {
		t.Errorf("after a good renewal it serves %q, %v", name, err)
	}
}

func TestAuthoritiesAreAddedAndRemoved(t *testing.T) {
	a, ca := newAuthority(t)
	next, nextCA := newAuthority(t)
	pair, both := must(a.Node("west", "one", []string{"127.0.0.1"}, time.Hour)), slices.Concat(ca, nextCA)
	files := write(t, Files{}, pair, ca)
	id, _ := byHand(files)
	peer, _ := byHand(write(t, Files{}, must(next.Node("west", "two", []string{"127.0.0.1"}, time.Hour)), both))
	meetings := [][2]*tls.Config{
		{id.ServerConfig("west"), peer.ClientConfig("west")}, {peer.ServerConfig("west"), id.ClientConfig("west")},
		{id.Server(id.Store), peer.Client("127.0.0.1")}, {peer.Server(nil), id.Client("127.0.0.1")},
	}
	for _, trusted := range [][]byte{ca, both, ca} {
		write(t, files, pair, trusted)
		id.poll()
		id.poll()
		for i, m := range meetings {
			if _, err := handshake(m[0], m[1]); (err == nil) != bytes.Equal(trusted, both) {
				t.Errorf("meeting %d, with %d bytes of authorities: %v", i, len(trusted), err)
			}
		}
	}
	if _, err := handshake(id.Server(nil), id.Client("elsewhere.example")); Refusal(err) == nil {
		t.Errorf("a certificate for another host gave %v", err)
	}
}

func TestRenewalKeepsTheNamesOfItsOwnCertificatesOnly(t *testing.T) {
	a, ca := newAuthority(t)
	other, _ := newAuthority(t)
	files := write(t, Files{}, must(a.Node("west", "one", []string{"one.example", "::1"}, -time.Minute)), ca)
	if _, err := other.Renew(files.Cert, time.Hour); err == nil {
		t.Error("an authority vouched for a certificate that is not its own")
	}
	id, log := byHand(write(t, files, must(a.Renew(files.Cert, time.Minute)), ca))
	for _, host := range []string{"one.example", "::1"} {
		if _, err := handshake(id.Server(nil), id.Client(host)); err != nil {
			t.Error(err)
		}
	}
	id.poll()
	if !strings.Contains(log.String(), "near its end") {
		t.Errorf("no reminder came: %q", log)
	}
}
