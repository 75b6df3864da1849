package auth

import (
	"os"
	"testing"
)

func TestASavedKeySetStandsInForItsIssuerAfterARestart(t *testing.T) {
	issuer, dir := startIssuer(t), t.TempDir()
	first, _ := pair(t, "ES256")
	second, _ := pair(t, "EdDSA")
	old, next := must(first.Sign(Claims{Role: "ann", Audience: "geminga"})), must(second.Sign(Claims{Role: "bob", Audience: "geminga"}))
	restarted := func(path string) *Authenticator {
		a := open(t, Settings{Tokens: Tokens{JWKS: issuer.URL + path, Audience: "geminga"}})
		a.SaveKeySetsIn(dir)
		return a
	}
	issuer.keys.Store(new(keySet(first)))
	expect(t, restarted("/"), Token, old, "ann")
	issuer.keys.Store(nil)
	expect(t, restarted("/"), Token, old, "ann")
	expect(t, restarted("/other"), Token, old, "could not be fetched")

	// A key that was withdrawn while the node was down does not count even for a moment.
	issuer.keys.Store(new(keySet(second)))
	expect(t, restarted("/"), Token, old, "not signed")
	issuer.keys.Store(nil)
	a := restarted("/")
	expect(t, a, Token, old, "not signed")
	expect(t, a, Token, next, "bob")

	if err := os.WriteFile(a.remote.pathOf(issuer.URL+"/"), []byte("{"), 0o600); err != nil {
		t.Fatal(err)
	}
	expect(t, restarted("/"), Token, next, "could not be fetched")
}
