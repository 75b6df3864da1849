package auth

import (
	"strings"
	"testing"
	"time"
)

func TestAKeySetFromAURLNeedsAnAudience(t *testing.T) {
	issuer := startIssuer(t)
	key, _ := pair(t, "ES256")
	issuer.keys.Store(new(keySet(key)))
	wantRefusal := func(what string, err error) {
		t.Helper()
		if err == nil || !strings.Contains(err.Error(), "audience") {
			t.Errorf("%s: got %v, want a refusal that names the audience", what, err)
		}
	}
	wantRefusal("the node's settings", Settings{Tokens: Tokens{JWKS: issuer.URL}}.Check())
	tenants := Issuer{Name: "login", JWKSURL: issuer.URL}
	wantRefusal("a tenant's issuer", tenants.Check())

	token := Secret(must(key.Sign(Claims{Role: "ann", Issuer: "login", Audience: "some-other-app"})))
	_, err := open(t, Settings{ClientCertificates: true}).Authenticate(t.Context(), Credentials{Method: Token, Secret: token}, oneIssuer(tenants))
	wantRefusal("an issuer that is stored without one", err)
}

func TestAnIssuerThatWithdrawsAllItsKeysIsObeyed(t *testing.T) {
	key, _ := pair(t, "ES256")
	token := must(key.Sign(Claims{Role: "ann", Audience: "geminga"}))
	for set, want := range map[string]string{
		`{"keys":[]}`: "not signed", string(keySet()): "not signed",
		// These are no key sets, but an issuer in trouble.
		`{}`: "ann", `{"keys":null}`: "ann", `{"error":"try again"}`: "ann",
	} {
		issuer, dir := startIssuer(t), t.TempDir()
		start := func() *Authenticator {
			a, started := open(t, Settings{Tokens: Tokens{JWKS: issuer.URL, Audience: "geminga"}}), time.Now()
			a.remote.now = func() time.Time { return started.Add(time.Duration(issuer.ages.Load())) }
			a.SaveKeySetsIn(dir)
			return a
		}
		issuer.keys.Store(new(keySet(key)))
		a := start()
		expect(t, a, Token, token, "ann")

		issuer.keys.Store(new([]byte(set)))
		issuer.ages.Add(int64(2 * freshFor))
		if _, fetching := a.remote.get(keyLocation{url: issuer.URL}, false); fetching != nil {
			<-fetching
		}
		expect(t, a, Token, token, want)
		issuer.keys.Store(nil)
		expect(t, start(), Token, token, want)
	}
}
