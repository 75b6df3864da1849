package auth

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"encoding/pem"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/golang-jwt/jwt/v5"
	"golang.org/x/crypto/bcrypt"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func write(t *testing.T, path string, data []byte) string {
	t.Helper()
	if path == "" {
		path = filepath.Join(t.TempDir(), "file")
	}
	if err := os.WriteFile(path, data, 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func open(t *testing.T, s Settings) *Authenticator {
	a := must(New(s, nil))
	t.Cleanup(a.Close)
	return a
}

func pair(t *testing.T, algorithm string) (key Key, public []byte) {
	private, public, err := NewKeyPair(algorithm)
	if err != nil {
		t.Fatal(err)
	}
	return must(ParsePrivateKey(private)), public
}

// expect checks the role that credentials give, or part of the reason why they give none.
func expect(t *testing.T, a *Authenticator, method, secret, want string) {
	t.Helper()
	id, err := a.Authenticate(t.Context(), Credentials{Method: method, Secret: Secret(secret)}, nil)
	if err == nil && id.Role != want || err != nil && (!strings.Contains(err.Error(), want) || !strings.Contains(want, " ")) {
		t.Errorf("got role %q and error %v, want %q", id.Role, err, want)
	}
}

func TestEveryKindOfKey(t *testing.T) {
	for _, algorithm := range []string{"RS256", "ES256", "ES384", "ES512", "EdDSA"} {
		key, public := pair(t, algorithm)
		other, _ := pair(t, algorithm)
		block, _ := pem.Decode(public)
		for _, tokens := range []Tokens{
			{PublicKeyFile: write(t, "", append([]byte("\uFEFF"), bytes.ReplaceAll(public, []byte("\n"), []byte("\r\n"))...))},
			{PublicKeyFile: write(t, "", block.Bytes)},
			{JWKS: write(t, "", keySet(key))},
		} {
			a := open(t, Settings{Tokens: tokens})
			expect(t, a, Token, must(key.Sign(Claims{Role: "ann"}))+"\n", "ann")
			expect(t, a, Token, must(other.Sign(Claims{Role: "ann"})), "not signed")
			// The public key is no secret, in any of its forms.
			for _, known := range [][]byte{public, block.Bytes} {
				expect(t, a, Token, must(jwt.NewWithClaims(jwt.SigningMethodHS256, jwt.MapClaims{"sub": "ann"}).SignedString(known)), "not signed")
			}
			expect(t, a, Token, must(jwt.NewWithClaims(jwt.SigningMethodNone, jwt.MapClaims{"sub": "ann"}).SignedString(jwt.UnsafeAllowNoneSignatureType)), "not signed")
		}
	}
	secret := NewSecret()
	for _, file := range [][]byte{secret, []byte(base64.StdEncoding.EncodeToString(secret) + "\r\n")} {
		a := open(t, Settings{Tokens: Tokens{SecretFile: write(t, "", file)}})
		expect(t, a, Token, must(must(ParseSecret(secret)).Sign(Claims{Role: "ann"})), "ann")
	}
}

func TestClaims(t *testing.T) {
	secret, now := NewSecret(), time.Now().Unix()
	a := open(t, Settings{AnonymousRole: "guest", Tokens: Tokens{SecretFile: write(t, "", secret), Issuer: "us", Audience: "broker", RoleClaim: "role"}})
	for _, c := range []struct {
		claim string
		value any
		want  string
	}{
		{"exp", now + 600, "ann"}, {"exp", 1e30, "ann"}, {"exp", now - 1, "has expired"}, {"exp", 0, "has expired"}, {"exp", "never", "wrong type"},
		{"nbf", now + 5, "ann"}, {"nbf", now + 600, "not valid yet"},
		{"iss", "them", "another issuer"}, {"aud", []string{"web", "broker"}, "ann"}, {"aud", nil, "not meant"},
		{"role", []string{"bob", "cy"}, "bob"}, {"role", "", "no role"}, {"role", 7, "no role"}, {"role", "a\nb", "no role"},
	} {
		claims := jwt.MapClaims{"iss": "us", "aud": "broker", "role": "ann"}
		claims[c.claim] = c.value
		expect(t, a, Token, must(jwt.NewWithClaims(jwt.SigningMethodHS256, claims).SignedString(secret)), c.want)
	}
	expect(t, a, Token, "", "not a signed")
	expect(t, a, Token, strings.Repeat("x", maxToken+1), "longer than")
	expect(t, a, Password, "ann:x", "no passwords")
	expect(t, a, Certificate, "", "does not take")
	expect(t, a, "", "", "guest")
}

func TestOnlyAVerifiedCertificateNamesARole(t *testing.T) {
	certificate := &x509.Certificate{}
	certificate.Subject.CommonName = "root"
	if name := CommonName(&tls.ConnectionState{PeerCertificates: []*x509.Certificate{certificate}}); name != "" {
		t.Errorf("got %q", name)
	}
	off := open(t, Settings{Tokens: Tokens{SecretFile: write(t, "", NewSecret())}})
	if id, err := off.Authenticate(t.Context(), Credentials{CertificateName: "root"}, nil); err == nil {
		t.Errorf("with certificates off, got %+v", id)
	}
}

func TestPasswordFile(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		// The apr1 hashes are from `openssl passwd -apr1`. htpasswd marks bcrypt with 2y.
		bob := strings.Replace(string(must(bcrypt.GenerateFromPassword([]byte("a:b"), bcrypt.MinCost))), "$2a$", "$2y$", 1)
		path := write(t, "", []byte("\uFEFFann:$apr1$abc12345$lyYKhyZfqZ57nvCvtKTm4.\r\n\r\n# users\r\nbob:"+bob+":a comment\r\n"))
		a := open(t, Settings{PasswordFile: path})
		for range 2 {
			expect(t, a, Password, "ann:pässword longer than sixteen bytes", "ann")
			expect(t, a, Password, "bob:a:b", "bob")
			for _, wrong := range []string{"ann:", "ann", "bob:a", "cy:a:b", ":", ""} {
				expect(t, a, Password, wrong, "is wrong")
			}
		}
		rewrite := func(text string) {
			write(t, path, []byte(text))
			time.Sleep(2 * reloadEvery)
		}
		for _, broken := range []string{"", "bob:plain"} {
			rewrite(broken)
			expect(t, a, Password, "bob:a:b", "bob")
		}
		rewrite("bob:$apr1$x$OwkEXzHRPZTLI21kLcWfu1")
		expect(t, a, Password, "bob:a:b", "is wrong")
		expect(t, a, Password, "bob:123456", "bob")
	})
}

func TestBadSettingsAreRefusedWithoutRepeatingSecrets(t *testing.T) {
	private, public, _ := NewKeyPair("ES256")
	for want, s := range map[string]Settings{
		"has no key":         {Tokens: Tokens{Audience: "x"}},
		"nothing tells":      {Superusers: []string{"root"}},
		"anyone do anything": {ClientCertificates: true, Superusers: []string{"x"}, AnonymousRole: "x"},
		"path of a file":     {Tokens: Tokens{SecretFile: "data:;base64,hush"}},
		"cannot be opened":   {Tokens: Tokens{SecretFile: "hush"}},
		"at least 32":        {Tokens: Tokens{SecretFile: write(t, "", []byte("hush"))}},
		"half of a key pair": {Tokens: Tokens{SecretFile: write(t, "", public)}},
		"is a private key":   {Tokens: Tokens{PublicKeyFile: write(t, "", private)}},
		"or a secret":        {Tokens: Tokens{JWKS: write(t, "", []byte(`{"keys":[{"kty":"oct","k":"hush"}]}`))}},
		"must use https":     {Tokens: Tokens{JWKS: "http://issuer.invalid/?hush"}},
		"line 2 has neither": {PasswordFile: write(t, "", []byte("\nann:hush"))},
		"line 1 is not":      {PasswordFile: write(t, "", []byte("hush"))},
	} {
		if _, err := New(s, nil); err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "hush") {
			t.Errorf("got %v, want %q", err, want)
		}
	}
	a, err := New(Settings{}, nil)
	if id, other := a.Authenticate(t.Context(), Credentials{}, nil); a != nil || errors.Join(err, other) != nil || !id.Superuser {
		t.Errorf("with no settings, got %+v, %v, %v", id, err, other)
	}
}

func TestCredentialsDoNotPrint(t *testing.T) {
	var out bytes.Buffer
	c, key := Credentials{Secret: "hush"}, must(ParseSecret(bytes.Repeat([]byte("hush"), 8)))
	fmt.Fprintf(&out, "%v %+v %#v %s", c, c, c, key)
	slog.New(slog.NewJSONHandler(&out, nil)).Info("", "c", c, "key", key)
	if strings.Contains(out.String(), "hush") {
		t.Error(out.String())
	}
}
