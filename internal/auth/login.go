package auth

import (
	"crypto/hmac"
	"crypto/sha256"
	"crypto/x509"
	"errors"
	"fmt"
	"slices"
)

// Login says how a caller got in. It holds no secret, so another region can be asked whether it would let them in.
type Login struct {
	Method string   `json:"method,omitempty"`
	Who    Identity `json:"who"`
}

// Login returns how the holder of these credentials got in.
func (c Credentials) Login(who Identity) Login {
	switch {
	case c.Method == Token, c.Method == Password:
		return Login{c.Method, who}
	case c.CertificateName != "" && !who.Anonymous:
		return Login{Certificate, who}
	}
	return Login{Who: who}
}

// CheckLogin returns who a caller that has logged in to another region would be here, if the same secret is good here.
func (a *Authenticator) CheckLogin(p Login) (Identity, error) {
	if a == nil {
		return Identity{Superuser: true}, nil
	}
	id := Identity{Role: p.Who.Role, Within: p.Who.Within}
	switch {
	case p.Method == "" && a.settings.AnonymousRole == "":
		return Identity{}, errors.New("it takes no clients without credentials")
	case p.Method == "":
		id = Identity{Role: a.settings.AnonymousRole, Anonymous: true}
	case id.Name() == "":
		return Identity{}, errors.New("it checks credentials, which their present region does not")
	case p.Method == Token && id.Within == nil && len(a.KeyFingerprints()) == 0:
		return Identity{}, errors.New("it takes no tokens")
	case p.Method == Password && (a.passwords == nil || a.passwords.file.get().users[id.Role] == nil):
		return Identity{}, fmt.Errorf("it has no password for %q", id.Role)
	case p.Method == Certificate && !a.settings.ClientCertificates:
		return Identity{}, errors.New("it takes no client certificates")
	}
	id.Superuser = slices.Contains(a.settings.Superusers, id.Role)
	return id, nil
}

// KeyFingerprints identifies the keys that tokens are checked with. A fingerprint tells no more of its key than a token
// does.
func (a *Authenticator) KeyFingerprints() (fingerprints []string) {
	if a == nil {
		return nil
	}
	sources := [][]byte{}
	if jwks := a.settings.Tokens.JWKS; isURL(jwks) {
		sources = append(sources, []byte(jwks))
	}
	for _, file := range a.keyFiles {
		for _, key := range file.get() {
			source, secret := key.verifies.([]byte)
			if !secret {
				source, _ = x509.MarshalPKIXPublicKey(key.verifies) // it was parsed from such a form
			}
			sources = append(sources, source)
		}
	}
	for _, source := range sources {
		mac := hmac.New(sha256.New, source)
		mac.Write([]byte("the print of a key"))
		fingerprints = append(fingerprints, fmt.Sprintf("%x", mac.Sum(nil)[:8]))
	}
	return fingerprints
}
