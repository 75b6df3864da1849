package auth

import (
	"bytes"
	"crypto/ed25519"
	"encoding/base64"
	"strings"
	"testing"

	"github.com/geminga-mq/geminga/internal/bom"
	"github.com/geminga-mq/geminga/internal/fuzztest"
)

func FuzzPasswords(f *testing.F) {
	f.Add([]byte("# users\r\nann:$apr1$abc12345$lyYKhyZfqZ57nvCvtKTm4.:a comment\nbob:$2y$04$" + strings.Repeat("a", 53)))
	f.Add([]byte("bob:$apr1$x$OwkEXzHRPZTLI21kLcWfu1"))
	f.Fuzz(func(t *testing.T, data []byte) {
		table, ok := fuzztest.Decode(t, data, parsePasswords)
		for name, u := range table.users {
			// A bcrypt hash names its own cost, which may be hours.
			if quick := !bytes.Contains(bom.Decode(data), []byte("$2")); ok && (CheckRole(name) != nil || quick && u.hash.MatchesPassword("another")) {
				t.Fatalf("user %q has the hash %v", name, u.hash)
			}
		}
	})
}

// No key that a file or an issuer gives may panic on a token, or take one that it has not signed.
func FuzzKeysAndTokens(f *testing.F) {
	encode := func(text string) string { return base64.RawURLEncoding.EncodeToString([]byte(text)) }
	token := func(algorithm string, size int) string {
		return encode(`{"alg":"`+algorithm+`","kid":"a"}`) + "." + encode(`{"sub":"ann","exp":1e99}`) + "." + encode(strings.Repeat("s", size))
	}
	x := encode(string(ed25519.NewKeyFromSeed(make([]byte, ed25519.SeedSize))[ed25519.SeedSize:]))
	f.Add([]byte(`{"keys":[{"kty":"OKP","crv":"Ed25519","kid":"a","x":"`+x+`"},{"kty":"EC","crv":"P-256","x":"","y":""}]}`), token("EdDSA", 64))
	f.Add([]byte(`{"keys":[{"kty":"RSA","use":"sig","alg":"RS256","e":"AQAB","n":"`+encode(strings.Repeat("\xff", 256))+`"}]}`), token("RS256", 256))
	f.Add([]byte("data:;base64,"+strings.Repeat("c2Vj", 16)), token("HS256", 32))
	f.Add([]byte("-----BEGIN PUBLIC KEY-----\nMCowBQYDK2VwAyEAO2onvM62pC1io6jQKm8Nc2UyFXcd4kOmOsBIoYtZ2ik=\n-----END PUBLIC KEY-----\n"), token("none", 0))
	f.Fuzz(func(t *testing.T, data []byte, text string) {
		token, isToken := fuzztest.Decode(t, text, parseToken)
		for _, parse := range []func([]byte) ([]Key, error){parseJWKS, parsePublicKeys, secretKeys} {
			if keys, ok := fuzztest.Decode(t, data, parse); ok && isToken {
				if claims, err := token.verify(keys, requiredClaims{}); err == nil {
					t.Fatalf("a made-up token counts as %+v", claims)
				}
			}
		}
	})
}
