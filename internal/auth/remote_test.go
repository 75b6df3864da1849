package auth

import (
	"bytes"
	"crypto/ecdsa"
	"crypto/ed25519"
	"crypto/rsa"
	"encoding/base64"
	"encoding/json"
	"errors"
	"net/http"
	"net/http/httptest"
	"sync"
	"sync/atomic"
	"testing"
	"time"
)

// keySet starts with a key that is of no use, as issuers' sets do.
func keySet(keys ...Key) []byte {
	text, all := base64.RawURLEncoding.EncodeToString, []map[string]string{{"kty": "OKP", "crv": "X25519", "use": "enc"}}
	for _, key := range keys {
		switch public := key.verifies.(type) {
		case *rsa.PublicKey:
			all = append(all, map[string]string{"kty": "RSA", "n": text(public.N.Bytes()), "e": "AQAB", "alg": "RS256"})
		case *ecdsa.PublicKey:
			point := must(public.Bytes())[1:]
			all = append(all, map[string]string{"kty": "EC", "crv": public.Params().Name, "x": text(point[:len(point)/2]), "y": text(point[len(point)/2:])})
		case ed25519.PublicKey:
			all = append(all, map[string]string{"kty": "OKP", "crv": "Ed25519", "x": text(public), "kid": "1"})
		}
	}
	return must(json.Marshal(map[string]any{"keys": all}))
}

type fakeIssuer struct {
	*httptest.Server
	keys          atomic.Pointer[[]byte] // nil answers 503
	fetches, ages atomic.Int64
}

func startIssuer(t *testing.T) *fakeIssuer {
	i := &fakeIssuer{}
	i.Server = httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		i.fetches.Add(1)
		switch keys := i.keys.Load(); {
		case r.URL.Path == "/moved":
			http.Redirect(w, r, "/", http.StatusFound)
		case keys == nil:
			w.WriteHeader(http.StatusServiceUnavailable)
		default:
			_, _ = w.Write(*keys)
		}
	}))
	t.Cleanup(i.Close)
	return i
}

func TestKeySetsAreFetchedRarelyAndOutliveTheirIssuer(t *testing.T) {
	issuer := startIssuer(t)
	first, _ := pair(t, "ES256")
	second, _ := pair(t, "EdDSA")
	old, next := must(first.Sign(Claims{Role: "ann", Audience: "geminga"})), must(second.Sign(Claims{Role: "bob", Audience: "geminga"}))
	a, started := open(t, Settings{Tokens: Tokens{JWKS: issuer.URL, Audience: "geminga"}}), time.Now()
	a.remote.now = func() time.Time { return started.Add(time.Duration(issuer.ages.Load())) }
	after := func(pause time.Duration, token, want string, fetches int64) {
		t.Helper()
		issuer.ages.Add(int64(pause))
		var clients sync.WaitGroup
		for range 20 {
			clients.Go(func() { expect(t, a, Token, token, want) })
		}
		clients.Wait()
		if _, fetching := a.remote.get(keyLocation{url: issuer.URL}, false); fetching != nil {
			<-fetching
		}
		if got := issuer.fetches.Load(); got != fetches {
			t.Fatalf("there were %d fetches, want %d", got, fetches)
		}
	}
	unreachable := func(want int) {
		t.Helper()
		if got := a.UnreachableIssuers(); len(got) != want {
			t.Errorf("the unreachable issuers are %q, want %d", got, want)
		}
	}
	after(0, old, "could not be fetched", 1)
	unreachable(1)
	issuer.ages.Add(int64(freshFor)) // no token has asked since
	unreachable(0)
	issuer.keys.Store(new(keySet(first)))
	after(fetchPause, old, "ann", 2)
	issuer.keys.Store(new(keySet(first, second)))
	after(0, next, "not signed", 2)
	after(fetchPause, next, "bob", 3)
	issuer.keys.Store(nil)
	after(2*freshFor, old, "ann", 4)
	unreachable(0) // the last set still serves
	issuer.keys.Store(new(keySet(second)))
	after(fetchPause, next, "bob", 5)
	after(0, old, "not signed", 5)
}

type oneIssuer Issuer

func (i oneIssuer) IssuersNamed(string) map[string]Issuer {
	return map[string]Issuer{"acme": Issuer(i)}
}

func TestATenantsKeySetIsBoundedAndConfersNoMore(t *testing.T) {
	issuer := startIssuer(t)
	key, _ := pair(t, "ES256")
	a := open(t, Settings{ClientCertificates: true, Superusers: []string{"root"}})
	try := func(path string) (Identity, error) {
		token := Secret(must(key.Sign(Claims{Role: "root", Issuer: "login", Audience: "geminga"})))
		return a.Authenticate(t.Context(), Credentials{Method: Token, Secret: token}, oneIssuer{Name: "login", JWKSURL: issuer.URL + path, Audience: "geminga"})
	}
	issuer.keys.Store(new(keySet(key)))
	if id := must(try("/")); id.Superuser || id.ReadsMetrics || id.RoleIn("acme") != "root" || id.RoleIn("rival") != "" {
		t.Errorf("got %+v", id)
	}
	if _, err := try("/moved"); !errors.Is(err, ErrUnavailable) {
		t.Errorf("after a redirect, got %v", err)
	}
	issuer.keys.Store(new(append(keySet(key), bytes.Repeat([]byte(" "), maxFetched)...)))
	if _, err := try("/large"); !errors.Is(err, ErrUnavailable) {
		t.Errorf("from a huge set, got %v", err)
	}
}
