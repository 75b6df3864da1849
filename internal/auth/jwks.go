package auth

import (
	"crypto/ecdsa"
	"crypto/ed25519"
	"crypto/elliptic"
	"crypto/rsa"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"math/big"
	"slices"
	"strings"
)

// webKey is one key of a JSON Web Key Set (RFC 7517).
type webKey struct {
	Kty, Kid, Use, Alg, Crv string
	N, E, X, Y              string // public
	D, K                    string // private
}

var errNoUsableKey = errors.New("the key set has no key that can verify tokens")

// keysInForce reads a set that replaces another. An issuer that leaves no key for tokens has withdrawn them all.
func keysInForce(data []byte) ([]Key, error) {
	keys, err := parseJWKS(data)
	if errors.Is(err, errNoUsableKey) {
		return []Key{}, nil
	}
	return keys, err
}

// parseJWKS passes over keys that cannot verify tokens here, since issuers publish keys for other uses too.
func parseJWKS(data []byte) (keys []Key, err error) {
	var set struct{ Keys []webKey }
	if json.Unmarshal(withoutBOM(data), &set) != nil || set.Keys == nil {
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
	if key.id = w.Kid; w.Alg == "" {
		return key, nil
	}
	if !slices.Contains(key.algorithms, w.Alg) {
		return Key{}, errors.New(`a key's "alg" does not suit its type`)
	}
	key.algorithms = []string{w.Alg}
	return key, nil
}

// public returns nil for what is no valid key.
func (w webKey) public() any {
	switch x := unbase64(w.X); w.Kty {
	case "RSA":
		if e := new(big.Int).SetBytes(unbase64(w.E)); e.IsInt64() && e.Int64() > 1 && e.Int64() <= math.MaxInt32 {
			return &rsa.PublicKey{N: new(big.Int).SetBytes(unbase64(w.N)), E: int(e.Int64())}
		}
	case "EC":
		if curve, ok := map[string]elliptic.Curve{"P-256": elliptic.P256(), "P-384": elliptic.P384(), "P-521": elliptic.P521()}[w.Crv]; ok {
			if key, err := ecdsa.ParseUncompressedPublicKey(curve, slices.Concat([]byte{4}, x, unbase64(w.Y))); err == nil {
				return key
			}
		}
	case "OKP":
		if w.Crv == "Ed25519" && len(x) == ed25519.PublicKeySize {
			return ed25519.PublicKey(x)
		}
	}
	return nil
}

func unbase64(text string) []byte {
	data, err := base64.RawURLEncoding.DecodeString(strings.TrimRight(text, "="))
	if err != nil {
		return nil
	}
	return data
}
