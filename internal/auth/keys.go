package auth

import (
	"bytes"
	"cmp"
	"crypto"
	"crypto/ecdsa"
	"crypto/ed25519"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"encoding/base64"
	"encoding/json"
	"encoding/pem"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/go-jose/go-jose/v4"

	"github.com/geminga-mq/geminga/internal/bom"
)

const (
	minSecret              = 32 // bytes
	minRSABits, maxRSABits = 2048, 8192
	maxKeys                = 64 // in one file or set
)

// Key is a secret, a public key or a private key. Its kind alone decides which algorithms it is used
// with, so a token cannot have a public key taken for a secret.
type Key struct {
	id         string
	algorithms []string // it signs with the first
	verifies   any
	signs      any // nil for a public key
}

// Format keeps a key out of whatever prints it.
func (Key) Format(f fmt.State, _ rune) { fmt.Fprint(f, "(key)") }

// NewSecret returns the contents of a new secret's file: raw bytes, as Pulsar keeps them.
func NewSecret() []byte {
	secret := make([]byte, minSecret)
	rand.Read(secret)
	return secret
}

// NewKeyPair returns a new pair for an algorithm, in PEM.
func NewKeyPair(algorithm string) (private, public []byte, err error) {
	var key crypto.Signer
	switch strings.ToUpper(algorithm) {
	case "RS256":
		key, err = rsa.GenerateKey(rand.Reader, minRSABits)
	case "ES256":
		key, err = ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	case "ES384":
		key, err = ecdsa.GenerateKey(elliptic.P384(), rand.Reader)
	case "ES512":
		key, err = ecdsa.GenerateKey(elliptic.P521(), rand.Reader)
	case "EDDSA":
		_, key, err = ed25519.GenerateKey(rand.Reader)
	default:
		err = fmt.Errorf("there are no key pairs for %.20q: choose RS256, ES256, ES384, ES512 or EdDSA", algorithm)
	}
	if err != nil {
		return nil, nil, err
	}
	private, privateErr := x509.MarshalPKCS8PrivateKey(key)
	public, publicErr := x509.MarshalPKIXPublicKey(key.Public())
	return pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: private}),
		pem.EncodeToMemory(&pem.Block{Type: "PUBLIC KEY", Bytes: public}), cmp.Or(privateErr, publicErr)
}

// ReadKey reads a file with one of this package's Parse functions.
func ReadKey(path string, parse func([]byte) (Key, error)) (Key, error) {
	data, err := readFile(path)
	if err != nil {
		return Key{}, err
	}
	key, err := parse(data)
	if err != nil {
		return Key{}, fmt.Errorf("%s: %w", path, err)
	}
	return key, nil
}

// ParseSecret takes the bytes as they are, as Pulsar does.
func ParseSecret(data []byte) (Key, error) {
	if _, err := x509.ParsePKIXPublicKey(data); err == nil || bytes.Contains(data, []byte("-----BEGIN ")) {
		return Key{}, errors.New("this is half of a key pair, not a secret: anyone who knows it could sign tokens")
	}
	if len(data) < minSecret {
		return Key{}, fmt.Errorf("the secret has %d bytes and needs at least %d", len(data), minSecret)
	}
	return Key{algorithms: []string{"HS256", "HS384", "HS512"}, verifies: data, signs: data}, nil
}

// secretKeys also has the secret that a file holds in base64, which is how `pulsar tokens` prints one.
func secretKeys(data []byte) ([]Key, error) {
	key, err := ParseSecret(data)
	if err != nil {
		return nil, err
	}
	decoded, err := base64.StdEncoding.DecodeString(string(bytes.TrimSpace(bom.Decode(data))))
	if err != nil || len(decoded) < minSecret {
		return []Key{key}, nil
	}
	other, err := ParseSecret(decoded)
	return []Key{key, other}, err
}

// ParsePrivateKey reads PKCS #8, PKCS #1 or SEC 1, in PEM or DER.
func ParsePrivateKey(data []byte) (Key, error) {
	for _, der := range blocks(data) {
		parsed, err := x509.ParsePKCS8PrivateKey(der)
		if err != nil {
			parsed, err = x509.ParsePKCS1PrivateKey(der)
		}
		if err != nil {
			parsed, err = x509.ParseECPrivateKey(der)
		}
		if signer, ok := parsed.(crypto.Signer); ok && err == nil {
			key, err := publicKey(signer.Public())
			key.signs = signer
			return key, err
		}
	}
	return Key{}, errors.New("this is no unencrypted private key, in PEM or DER")
}

// ParsePublicKey returns the first of a file's public keys.
func ParsePublicKey(data []byte) (Key, error) {
	keys, err := parsePublicKeys(data)
	if err != nil {
		return Key{}, err
	}
	return keys[0], nil
}

// parsePublicKeys reads keys or certificates: several in PEM, so that one can replace another, or one in DER.
func parsePublicKeys(data []byte) (keys []Key, err error) {
	if _, err := ParsePrivateKey(data); err == nil {
		return nil, errors.New("this is a private key: give only the public one")
	}
	for _, der := range blocks(data) {
		parsed, err := x509.ParsePKIXPublicKey(der)
		if err != nil {
			parsed, err = x509.ParsePKCS1PublicKey(der)
		}
		if certificate, other := x509.ParseCertificate(der); other == nil {
			parsed, err = certificate.PublicKey, nil
		}
		if err != nil {
			return nil, errors.New("this is no public key or certificate, in PEM or DER")
		}
		key, err := publicKey(parsed)
		if err != nil {
			return nil, err
		}
		keys = append(keys, key)
	}
	if len(keys) > maxKeys {
		return nil, fmt.Errorf("there are %d keys; the limit is %d", len(keys), maxKeys)
	}
	return keys, nil
}

// blocks returns the contents of PEM's blocks, or the data itself if it has none.
func blocks(data []byte) (found [][]byte) {
	for block, rest := pem.Decode(bom.Decode(data)); block != nil; block, rest = pem.Decode(rest) {
		found = append(found, block.Bytes)
	}
	if found == nil {
		return [][]byte{data}
	}
	return found
}

func publicKey(public any) (Key, error) {
	key := Key{verifies: public}
	switch public := public.(type) {
	case *rsa.PublicKey:
		if bits := public.N.BitLen(); bits < minRSABits || bits > maxRSABits {
			return Key{}, fmt.Errorf("an RSA key must have from %d to %d bits, not %d", minRSABits, maxRSABits, bits)
		}
		key.algorithms = []string{"RS256", "RS384", "RS512", "PS256", "PS384", "PS512"}
	case *ecdsa.PublicKey:
		key.algorithms = map[string][]string{"P-256": {"ES256"}, "P-384": {"ES384"}, "P-521": {"ES512"}}[public.Params().Name]
	case ed25519.PublicKey:
		key.algorithms = []string{"EdDSA"}
	}
	if key.algorithms == nil {
		return Key{}, errors.New("a key must be RSA, Ed25519, or ECDSA on P-256, P-384 or P-521")
	}
	return key, nil
}

// webKey is one key of a JSON Web Key Set (RFC 7517).
type webKey struct {
	Kty, Kid, Use, Alg, Crv string
	N, E, X, Y              string // public
	D, K                    string // private
}

var errNoUsableKey = errors.New("the key set has no key that can verify tokens")

// parseReplacementJWKS reads a set that replaces another. An issuer that leaves no key for tokens has withdrawn them all.
func parseReplacementJWKS(data []byte) ([]Key, error) {
	keys, err := parseJWKS(data)
	if errors.Is(err, errNoUsableKey) {
		return []Key{}, nil
	}
	return keys, err
}

// parseJWKS passes over keys that cannot verify tokens here, since issuers publish keys for other uses too.
func parseJWKS(data []byte) (keys []Key, err error) {
	var set struct{ Keys []webKey }
	if json.Unmarshal(bom.Decode(data), &set) != nil || set.Keys == nil {
		return nil, errors.New(`this is no JSON Web Key Set, which looks like {"keys":[...]}`)
	}
	if len(set.Keys) > maxKeys {
		return nil, fmt.Errorf("the key set has %d keys; the limit is %d", len(set.Keys), maxKeys)
	}
	keys = []Key{}
	var problem error
	for _, w := range set.Keys {
		if w.D != "" || w.K != "" {
			return nil, errors.New("the key set holds a private key or a secret: give only public keys")
		}
		if key, err := w.key(); err != nil {
			problem = err
		} else {
			keys = append(keys, key)
		}
	}
	if len(keys) == 0 && problem != nil {
		return nil, fmt.Errorf("%w: %w", errNoUsableKey, problem)
	}
	return keys, nil
}

func (w webKey) key() (Key, error) {
	if w.Use != "" && w.Use != "sig" {
		return Key{}, errors.New(`a key's "use" is not "sig"`)
	}
	key, err := publicKey(w.public())
	if err != nil {
		return Key{}, err
	}
	key.id = w.Kid
	if slices.Contains(key.algorithms, w.Alg) {
		key.algorithms = []string{w.Alg}
	} else if w.Alg != "" {
		return Key{}, errors.New(`a key's "alg" does not suit its type`)
	}
	return key, nil
}

// public returns nil for what is no valid key. The library gets only the numbers: it would refuse
// a key for their padding, or for a faulty thumbprint or certificate, which some issuers publish.
func (w webKey) public() any {
	fields := map[string]string{"kty": w.Kty, "crv": w.Crv}
	for name, number := range map[string]string{"n": w.N, "e": w.E, "x": w.X, "y": w.Y} {
		fields[name] = strings.TrimRight(number, "=")
	}
	var key jose.JSONWebKey
	if bare, err := json.Marshal(fields); err != nil || key.UnmarshalJSON(bare) != nil {
		return nil
	}
	return key.Key
}
