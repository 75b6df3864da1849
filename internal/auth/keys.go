package auth

import (
	"bytes"
	"crypto"
	"crypto/ecdsa"
	"crypto/ed25519"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"encoding/base64"
	"encoding/pem"
	"errors"
	"fmt"
	"strings"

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
	if private, err = x509.MarshalPKCS8PrivateKey(key); err != nil {
		return nil, nil, err
	}
	if public, err = x509.MarshalPKIXPublicKey(key.Public()); err != nil {
		return nil, nil, err
	}
	return pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: private}),
		pem.EncodeToMemory(&pem.Block{Type: "PUBLIC KEY", Bytes: public}), nil
}

// ReadSecret reads a secret's file.
func ReadSecret(path string) (Key, error) { return readKey(path, ParseSecret) }

// ReadPrivateKey reads a private key's file.
func ReadPrivateKey(path string) (Key, error) { return readKey(path, ParsePrivateKey) }

// ReadPublicKey reads the first public key of a file.
func ReadPublicKey(path string) (Key, error) {
	return readKey(path, func(data []byte) (Key, error) {
		keys, err := parsePublicKeys(data)
		if err != nil {
			return Key{}, err
		}
		return keys[0], nil
	})
}

func readKey(path string, parse func([]byte) (Key, error)) (Key, error) {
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
