package auth

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/golang-jwt/jwt/v5"
)

const (
	maxToken = 32 << 10
	// clockSkew is how far ahead of ours an issuer's clock may be. Expiry gets no such grace.
	clockSkew = 30 * time.Second
)

var (
	errMalformed = errors.New("the token is not a signed JSON Web Token")
	errUnsigned  = errors.New("the token was not signed by a key that this server trusts")
)

type Claims struct {
	Role string
	// OtherRoles follow Role in a verified token whose claim is a list.
	OtherRoles []string
	Issuer     string    // may be empty
	Audience   string    // may be empty
	Expires    time.Time // zero for never
}

// Sign makes a token with a secret or a private key.
func (k Key) Sign(c Claims) (string, error) {
	if k.signs == nil {
		return "", errors.New("a public key cannot sign")
	}
	if err := CheckRole(c.Role); err != nil {
		return "", err
	}
	claims := jwt.RegisteredClaims{Subject: c.Role, Issuer: c.Issuer}
	if c.Audience != "" {
		claims.Audience = jwt.ClaimStrings{c.Audience}
	}
	if !c.Expires.IsZero() {
		claims.ExpiresAt = jwt.NewNumericDate(c.Expires)
	}
	return jwt.NewWithClaims(jwt.GetSigningMethod(k.algorithms[0]), claims).SignedString(k.signs)
}

// Verify returns the claims of a token that this key signed and that is valid now.
func (k Key) Verify(text string) (Claims, error) {
	t, err := parseToken(text)
	if err != nil {
		return Claims{}, err
	}
	return t.verify([]Key{k}, requiredClaims{})
}

// Decode returns what a token says, as JSON, without checking any of it.
func Decode(text string) (header, claims []byte, err error) {
	t, err := parseToken(text)
	if err != nil {
		return nil, nil, err
	}
	header, _ = json.Marshal(t.Header) // both have just been JSON
	claims, _ = json.Marshal(t.claims)
	return header, claims, nil
}

// token is not verified yet. A key, or the address of one, in its header is never used.
type token struct {
	*jwt.Token
	claims        jwt.MapClaims
	signed, keyID string
}

func parseToken(text string) (*token, error) {
	if len(text) > maxToken {
		return nil, fmt.Errorf("the token is longer than %d bytes", maxToken)
	}
	t := &token{claims: jwt.MapClaims{}}
	parsed, parts, err := jwt.NewParser().ParseUnverified(strings.TrimSpace(text), t.claims)
	if err != nil {
		return nil, errMalformed // the library's error may quote the text
	}
	if _, critical := parsed.Header["crit"]; critical {
		return nil, errors.New("the token's header has critical extensions, which are not supported")
	}
	t.Token, t.signed = parsed, parts[0]+"."+parts[1]
	t.keyID, _ = parsed.Header["kid"].(string)
	return t, nil
}

func (t *token) signedBy(keys []Key) bool {
	return slices.ContainsFunc(keys, func(k Key) bool {
		return (k.id == "" || t.keyID == "" || k.id == t.keyID) && slices.Contains(k.algorithms, t.Method.Alg()) &&
			t.Method.Verify(t.signed, t.Signature, k.verifies) == nil
	})
}

func (t *token) issuer() string {
	issuer, _ := t.claims["iss"].(string)
	return issuer
}

// requiredClaims are what a token's claims must be. An empty one is not checked.
type requiredClaims struct {
	issuer, audience, roleClaim string
	expiry                      bool
}

// verify checks the claims itself: the library's leeway for clocks would also lengthen a token's life, and see token.time.
func (t *token) verify(keys []Key, d requiredClaims) (Claims, error) {
	if !t.signedBy(keys) {
		return Claims{}, errUnsigned
	}
	audiences, err1 := t.claims.GetAudience()
	from, err2 := t.time("nbf")
	until, err3 := t.time("exp")
	now := time.Now()
	switch {
	case cmp.Or(err1, err2, err3) != nil:
		return Claims{}, errors.New(`the token's "aud", "nbf" or "exp" is of the wrong type`)
	case d.issuer != "" && t.issuer() != d.issuer:
		return Claims{}, errors.New("the token is from another issuer than the one that its key is trusted for: each issuer needs an item of its own in auth.issuers")
	case d.audience != "" && !slices.Contains(audiences, d.audience):
		return Claims{}, fmt.Errorf("the token is not meant for the audience %q", d.audience)
	case from.After(now.Add(clockSkew)):
		return Claims{}, errors.New("the token is not valid yet")
	case until.IsZero() && d.expiry:
		return Claims{}, errors.New(`the token has no "exp", which an OpenID provider's must have`)
	case !until.IsZero() && !now.Before(until):
		return Claims{}, ErrExpired
	}
	claim := cmp.Or(d.roleClaim, "sub")
	roles := t.roles(claim)
	if len(roles) == 0 {
		return Claims{}, fmt.Errorf("the token has no role in its claim %q: that must be printable text of at most %d bytes", claim, maxRole)
	}
	return Claims{Role: roles[0], OtherRoles: roles[1:], Issuer: t.issuer(), Audience: strings.Join(audiences, ", "), Expires: until}, nil
}

// roles returns what can be a role of a claim's text or list. A name with dots is a path, as to Keycloak's
// realm_access.roles, unless the token has a claim of just that name, as Auth0's URLs are.
func (t *token) roles(claim string) (roles []string) {
	value, found := t.claims[claim]
	if !found {
		value = map[string]any(t.claims)
		for name := range strings.SplitSeq(claim, ".") {
			object, _ := value.(map[string]any)
			value = object[name]
		}
	}
	items, isList := value.([]any)
	if !isList {
		items = []any{value}
	}
	for _, item := range items {
		if role, _ := item.(string); CheckRole(role) == nil {
			roles = append(roles, role)
		}
	}
	return roles
}

// time reads a date. The library would take 0 for no date at all, and overflow on a huge one.
func (t *token) time(claim string) (time.Time, error) {
	value, given := t.claims[claim]
	seconds, ok := value.(float64)
	switch {
	case !given:
		return time.Time{}, nil
	case !ok:
		return time.Time{}, errMalformed
	}
	const year9999 = 253402214400
	return time.UnixMilli(int64(min(max(seconds, 0), year9999) * 1000)), nil
}

// checkToken tries the server's keys, and then those of each tenant that names the token's issuer. Every
// such tenant decides for itself alone, so one that takes another's issuer name cannot shut that one out.
func (a *Authenticator) checkToken(ctx context.Context, text string, issuers Issuers) (Identity, error) {
	t, err := parseToken(text)
	if err != nil {
		return Identity{}, err
	}
	claims, refusal := a.checkServerToken(ctx, t)
	if refusal == nil {
		return Identity{Role: claims.Role, OtherRoles: claims.OtherRoles, Expires: claims.Expires}, nil
	}
	if issuers == nil || t.issuer() == "" {
		return Identity{}, refusal
	}
	id := Identity{Within: map[string]string{}, OtherRolesWithin: map[string][]string{}}
	for tenant, issuer := range issuers.IssuersNamed(t.issuer()) {
		claims, err := a.checkTenantToken(ctx, t, issuer)
		if err == nil {
			id.Within[tenant], id.OtherRolesWithin[tenant], id.Expires = claims.Role, claims.OtherRoles, claims.Expires
		} else if refusalRank(err) > refusalRank(refusal) {
			refusal = err
		}
	}
	if len(id.Within) == 0 {
		return Identity{}, refusal
	}
	return id, nil
}

// refusalRank ranks refusals by how much they help the token's holder.
func refusalRank(err error) int {
	switch {
	case errors.Is(err, errUnsigned):
		return 0
	case errors.Is(err, ErrExpired):
		return 3
	case errors.Is(err, ErrUnavailable):
		return 2
	}
	return 1
}

// tokenSource is one of the server's sources of tokens.
type tokenSource struct {
	Tokens
	keyFiles []*atomic.Pointer[[]Key]
}

func (s tokenSource) fileKeys() (keys []Key) {
	for _, f := range s.keyFiles {
		keys = append(keys, *f.Load()...)
	}
	return keys
}

// checkServerToken tries the keys in files first, so that their tokens never wait for an issuer.
func (a *Authenticator) checkServerToken(ctx context.Context, t *token) (Claims, error) {
	refusal := errUnsigned
	for _, fetching := range []bool{false, true} {
		for _, s := range a.sources {
			at, fetched := s.remote()
			d := requiredClaims{s.Issuer, s.Audience, s.RoleClaim, at.provider}
			claims, err := Claims{}, errUnsigned
			if !fetching {
				claims, err = t.verify(s.fileKeys(), d)
			} else if fetched && (s.Issuer == "" || s.Issuer == t.issuer()) {
				claims, err = a.remote.verify(ctx, at, t, d)
			}
			if err == nil || errors.Is(err, ErrExpired) {
				return claims, err
			}
			if errors.Is(refusal, errUnsigned) {
				refusal = err
			}
		}
	}
	return Claims{}, refusal
}

func (a *Authenticator) checkTenantToken(ctx context.Context, t *token, issuer Issuer) (Claims, error) {
	d := requiredClaims{issuer: issuer.Name, audience: issuer.Audience, roleClaim: issuer.RoleClaim}
	if issuer.JWKSURL != "" {
		return a.remote.verify(ctx, keyLocation{url: issuer.JWKSURL}, t, d)
	}
	keys, _ := issuer.keys() // keys that cannot be read have signed nothing
	return t.verify(keys, d)
}
