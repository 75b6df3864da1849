package auth

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/go-jose/go-jose/v4"

	"github.com/geminga-mq/geminga/internal/bom"
)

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
	if w.Alg == "" {
		return key, nil
	}
	if !slices.Contains(key.algorithms, w.Alg) {
		return Key{}, errors.New(`a key's "alg" does not suit its type`)
	}
	key.algorithms = []string{w.Alg}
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
