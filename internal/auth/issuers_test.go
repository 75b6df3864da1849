package auth

import (
	"encoding/json"
	"encoding/pem"
	"maps"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/golang-jwt/jwt/v5"
)

func signClaims(key Key, claims jwt.MapClaims) string {
	return must(jwt.NewWithClaims(jwt.GetSigningMethod(key.algorithms[0]), claims).SignedString(key.signs))
}

// startProvider serves OpenID discovery over TLS, with the configuration changed by edits. It returns its CA's file too.
func startProvider(t *testing.T, key Key, edits map[string]string) (provider *httptest.Server, caFile string) {
	routes := http.NewServeMux()
	routes.HandleFunc("/realm/.well-known/openid-configuration", func(w http.ResponseWriter, r *http.Request) {
		configuration := map[string]string{"issuer": "https://" + r.Host + "/realm", "jwks_uri": "https://" + r.Host + "/keys"}
		maps.Copy(configuration, edits)
		_ = json.NewEncoder(w).Encode(configuration)
	})
	routes.HandleFunc("/keys", func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write(keySet(key)) })
	provider = httptest.NewTLSServer(routes)
	t.Cleanup(provider.Close)
	return provider, write(t, "", pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: provider.Certificate().Raw}))
}

func TestOldTokensAndAProviderWorkSideBySide(t *testing.T) {
	own, public := pair(t, "ES256")
	theirs, _ := pair(t, "RS256")
	provider, caFile := startProvider(t, theirs, nil)
	settings := Settings{
		Tokens:       Tokens{PublicKeyFile: write(t, "", public)},
		Issuers:      []Tokens{{Issuer: provider.URL + "/realm", Audience: "geminga", RoleClaim: "realm_access.roles"}},
		IssuerCAFile: caFile,
	}
	a, saved := open(t, settings), t.TempDir()
	a.SaveKeySetsIn(saved)
	token := func(key Key, edits jwt.MapClaims) string {
		claims := jwt.MapClaims{
			"iss": provider.URL + "/realm", "aud": "geminga", "exp": time.Now().Add(time.Hour).Unix(),
			"realm_access": map[string]any{"roles": []string{"billing"}},
		}
		maps.Copy(claims, edits)
		maps.DeleteFunc(claims, func(_ string, value any) bool { return value == nil })
		return signClaims(key, claims)
	}
	old := must(own.Sign(Claims{Role: "ann"}))
	expect(t, a, Token, old, "ann")
	expect(t, a, Token, token(theirs, nil), "billing")
	expect(t, a, Token, token(theirs, jwt.MapClaims{"aud": "other"}), "not meant for the audience")
	expect(t, a, Token, token(theirs, jwt.MapClaims{"exp": nil}), `has no "exp"`)
	expect(t, a, Token, token(theirs, jwt.MapClaims{"exp": 1}), "has expired")
	expect(t, a, Token, token(theirs, jwt.MapClaims{"iss": nil, "sub": "ann"}), "not signed by a key")
	expect(t, a, Token, token(theirs, jwt.MapClaims{"realm_access": nil, "sub": "ann"}), "has no role")

	provider.Close()
	restarted := open(t, settings)
	restarted.SaveKeySetsIn(saved)
	expect(t, restarted, Token, token(theirs, nil), "billing")
	expect(t, open(t, settings), Token, token(theirs, nil), "could not be fetched")
	expect(t, open(t, settings), Token, old, "ann")
}

func TestDiscoveryTrustsOnlyTheProviderThatWasNamed(t *testing.T) {
	key, _ := pair(t, "ES256")
	plain := startIssuer(t)
	plain.keys.Store(new(keySet(key)))
	for name, edits := range map[string]map[string]string{
		"another issuer": {"issuer": "https://127.0.0.1/other"}, "no key set": {"jwks_uri": ""}, "a plain port": {"jwks_uri": plain.URL}, "an unknown CA": nil,
	} {
		t.Run(name, func(t *testing.T) {
			provider, caFile := startProvider(t, key, edits)
			if edits == nil {
				caFile = ""
			}
			a := open(t, Settings{Tokens: Tokens{Issuer: provider.URL + "/realm", Audience: "geminga"}, IssuerCAFile: caFile})
			token := must(key.Sign(Claims{Role: "ann", Issuer: provider.URL + "/realm", Audience: "geminga", Expires: time.Now().Add(time.Hour)}))
			expect(t, a, Token, token, "could not be fetched")
		})
	}
	if n := plain.fetches.Load(); n != 0 {
		t.Errorf("the plain port got %d requests", n)
	}
}

func TestEveryRoleOfAListCounts(t *testing.T) {
	key, public := pair(t, "EdDSA")
	const claim = "https://acme.example/roles"
	a := open(t, Settings{Tokens: Tokens{PublicKeyFile: write(t, "", public), RoleClaim: claim}, Superusers: []string{"ops"}, MetricsRoles: []string{"watch"}})
	who := func(roles ...any) Identity {
		return must(a.Authenticate(t.Context(), Credentials{Method: Token, Secret: Secret(signClaims(key, jwt.MapClaims{claim: roles}))}, nil))
	}
	if id := who("staff", 7, "", strings.Repeat("x", 300), "watch"); id.Name() != "staff" || !slices.Equal(id.OtherRoles, []string{"watch"}) || id.Superuser || !id.ReadsMetrics {
		t.Errorf("got %+v", id)
	}
	if !who("staff", "ops").Superuser {
		t.Error("a superuser's role in second place does not count")
	}
	if !who("a", "b").Same(who("b", "c")) || who("a", "b").Same(who("c")) {
		t.Error("two tokens are one caller's if, and only if, they share a role")
	}
	within := Identity{Within: map[string]string{"acme": "a"}, OtherRolesWithin: map[string][]string{"acme": {"ops"}}}
	if !within.IsAmong("acme", []string{"ops"}) || within.IsAmong("", []string{"ops"}) || within.IsAmong("other", []string{"ops"}) || within.Same(who("a")) {
		t.Error("the roles of a tenant's own token count in that tenant, and nowhere else")
	}
}
