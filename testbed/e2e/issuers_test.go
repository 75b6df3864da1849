package e2e

import (
	"crypto/ed25519"
	"encoding/base64"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"
	"github.com/golang-jwt/jwt/v5"

	"github.com/geminga-mq/geminga/testbed/internal/ports"
)

func (d *securedDeployment) write(text string, parts ...string) {
	check(d.t, os.WriteFile(d.path(parts...), []byte(text), 0o600))
}

func (d *securedDeployment) awaitStatus(n *securedNode, token string, want int) {
	n.await(func() error {
		status, _ := d.ask(n, token)
		return equal("the status", status, want)
	})
}

func TestAnOpenIDProviderBesideOldTokens(t *testing.T) {
	t.Parallel()
	public, private, err := ed25519.GenerateKey(nil)
	check(t, err)
	provider := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/keys" {
			fmt.Fprintf(w, `{"keys": [{"kty": "OKP", "crv": "Ed25519", "x": %q}]}`, base64.RawURLEncoding.EncodeToString(public))
		} else {
			fmt.Fprintf(w, `{"issuer": "http://%s", "jwks_uri": "http://%[1]s/keys"}`, r.Host)
		}
	}))
	defer provider.Close()
	d := initSecured(t, 1, "west")
	n := d.nodes[0]
	issuers := fmt.Sprintf("\nauth:\n  issuers:\n    - {issuer: %q, audience: geminga, roleClaim: groups}\n", provider.URL)
	d.write(strings.Replace(d.read(n.name, "geminga.yaml"), "\nauth:\n", issuers, 1), n.name, "geminga.yaml")
	d.start(n)
	for role, action := range map[string]string{"writers": "produce", "readers": "consume"} {
		d.command("", "admin", "namespaces", "grant-permission", "public/global", "--role", role, "--actions", action, "--url", "https://"+n.https, "--token", d.token).succeeds()
	}
	tokenOf := func(groups ...string) string {
		token, err := jwt.NewWithClaims(jwt.SigningMethodEdDSA, jwt.MapClaims{
			"iss": provider.URL, "aud": "geminga", "sub": "u1", "groups": groups, "exp": time.Now().Add(time.Hour).Unix(),
		}).SignedString(private)
		check(t, err)
		return token
	}

	d.cross(n, n, "old")
	d.token = tokenOf("staff", "readers", "writers")
	d.cross(n, n, "new")
	_, err = d.client("pulsar+ssl://"+n.pulsar, pulsar.NewAuthenticationToken(tokenOf("staff", "readers"))).
		CreateProducer(pulsar.ProducerOptions{Topic: "persistent://public/global/new"})
	check(t, equal("a reader is refused as a producer", err != nil && strings.Contains(err.Error(), "AuthorizationError"), true))
}

func TestStatusNamesWhatShutsClientsOut(t *testing.T) {
	t.Parallel()
	provider := httptest.NewServer(http.NotFoundHandler())
	defer provider.Close()
	d := initSecured(t, 3, "west")
	added := fmt.Sprintf("\nlisteners: [{name: outside, advertise: 'pulsar+ssl://localhost:1'}]\nauth:\n  issuers: [{issuer: %q, audience: geminga}]\n", provider.URL)
	for _, n := range d.nodes {
		d.write(strings.Replace(d.read(n.name, "geminga.yaml"), "\nauth:\n", added, 1), n.name, "geminga.yaml")
	}
	d.start(d.nodes...)
	_, private, err := ed25519.GenerateKey(nil)
	check(t, err)
	token, err := jwt.NewWithClaims(jwt.SigningMethodEdDSA, jwt.MapClaims{
		"iss": provider.URL, "aud": "geminga", "sub": "u1", "exp": time.Now().Add(time.Hour).Unix(),
	}).SignedString(private)
	check(t, err)
	d.awaitStatus(d.nodes[1], token, http.StatusServiceUnavailable)

	for _, want := range []string{
		"node west-2 refuses an issuer's tokens, since it cannot fetch " + provider.URL,
		"nodes west-1, west-2, west-3 advertise the same pulsar+ssl://localhost:1",
	} {
		d.nodes[0].await(func() error {
			if said := d.command("", "status", "--url", "https://"+d.nodes[0].https, "--token", d.token).stdout; !strings.Contains(said, want) {
				return fmt.Errorf("status does not say %q:\n%s", want, said)
			}
			return nil
		})
	}
}

// These are the steps of "Adding a node" and "Replacing the key for tokens" in the manual.
func TestASecuredRegionGainsANodeAndANewKeyForTokens(t *testing.T) {
	t.Parallel()
	d := initSecured(t, 3, "west")
	d.start(d.nodes...)
	block, err := ports.ClaimAny()
	check(t, err)
	t.Cleanup(block.Release)
	at := func(j int) string { return ports.Address(block.First + j) }
	added := &securedNode{nil, "west-4", at(0), at(1), at(2), at(3)}

	d.certs("node", added.name, "--region", "west", "--hosts", "127.0.0.1", "--output", d.path(added.name))
	d.write(d.read("west-1", "token-public.pem"), added.name, "token-public.pem")
	entry := fmt.Sprintf("  - {name: west-4, pulsarTLS: %q, https: %q, node: %q, geo: %q}\n", at(0), at(1), at(2), at(3))
	settings := strings.NewReplacer(`node: "west-1"`, "node: west-4", `data/west-1"`, `data/west-4"`, "\n# The rest", entry+"\n# The rest").Replace(d.read("west-1", "geminga.yaml"))
	d.write(settings, added.name, "geminga.yaml")
	run(t, geminga(t, "check", d.path(added.name, "geminga.yaml")), "").succeeds()
	d.start(added)
	d.cross(added, d.nodes[0], "added")

	run(t, geminga(t, "tokens", "create-key-pair", "--output-private-key", d.path("new-private.pem"), "--output-public-key", d.path("new-public.pem")), "").succeeds()
	created := run(t, geminga(t, "tokens", "create", "--private-key", d.path("new-private.pem"), "--subject", "admin"), "")
	next := strings.TrimSpace(created.stdout)
	d.awaitStatus(added, next, http.StatusUnauthorized)
	d.write(d.read(added.name, "token-public.pem")+d.read("new-public.pem"), added.name, "token-public.pem")
	d.awaitStatus(added, next, http.StatusOK)
	d.awaitStatus(added, d.token, http.StatusOK)
	d.write(d.read("new-public.pem"), added.name, "token-public.pem")
	d.awaitStatus(added, d.token, http.StatusUnauthorized)
	d.awaitStatus(added, next, http.StatusOK)
}
