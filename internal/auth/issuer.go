package auth

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
)

const (
	maxIssuerText = 1024
	maxIssuerKeys = 8
	maxIssuerSize = 32 << 10
)

// Issuer is a tenant's own source of tokens, whose roles count only inside that tenant. It is copied to
// every region and shown to the tenant's admins, so it holds public keys and never a secret.
type Issuer struct {
	Name      string `json:"issuer"`              // what "iss" must be
	Audience  string `json:"audience,omitempty"`  // what "aud" must include
	RoleClaim string `json:"roleClaim,omitempty"` // "sub" if empty

	// Exactly one of these has the keys.
	PublicKey string          `json:"publicKey,omitempty"` // PEM
	JWKS      json.RawMessage `json:"jwks,omitempty"`
	JWKSURL   string          `json:"jwksUrl,omitempty"`
}

// Issuers finds the tenants' own issuers.
type Issuers interface {
	// IssuersNamed returns those with a name, by tenant.
	IssuersNamed(name string) map[string]Issuer
}

// Check says why an issuer cannot be used. It fetches nothing.
func (i Issuer) Check() error {
	sources := 0
	for _, size := range []int{len(i.PublicKey), len(i.JWKS), len(i.JWKSURL)} {
		sources += min(size, 1)
	}
	switch {
	case i.Name == "":
		return errors.New(`issuer is empty: give the "iss" claim of its tokens`)
	case max(len(i.Name), len(i.Audience), len(i.RoleClaim), len(i.JWKSURL)) > maxIssuerText:
		return fmt.Errorf("issuer, audience, roleClaim and jwksUrl may each have at most %d bytes", maxIssuerText)
	case sources != 1:
		return errors.New("give exactly one of publicKey, jwks and jwksUrl")
	case i.LacksAudience():
		return cmp.Or(checkURL(i.JWKSURL), fmt.Errorf("give an audience with jwksUrl: %w", errNoAudience))
	case i.JWKSURL != "":
		return checkURL(i.JWKSURL)
	case len(i.PublicKey)+len(i.JWKS) > maxIssuerSize:
		return fmt.Errorf("the keys may take at most %d bytes", maxIssuerSize)
	}
	keys, err := i.keys()
	if len(keys) > maxIssuerKeys {
		return fmt.Errorf("there are %d keys; the limit is %d", len(keys), maxIssuerKeys)
	}
	return err
}

// LacksAudience reports an issuer whose tokens are all refused, since they might be meant for anybody.
func (i Issuer) LacksAudience() bool { return i.JWKSURL != "" && i.Audience == "" }

func (i Issuer) keys() ([]Key, error) {
	if i.PublicKey != "" {
		return parsePublicKeys([]byte(i.PublicKey))
	}
	return parseJWKS(i.JWKS)
}
