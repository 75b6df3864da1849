package auth

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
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
	Role     string
	Issuer   string    // may be empty
	Audience string    // may be empty
	Expires  time.Time // zero for never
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
type requiredClaims struct{ issuer, audience, roleClaim string }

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
		return Claims{}, errors.New("the token is from another issuer than the one that its key is trusted for")
	case d.audience != "" && !slices.Contains(audiences, d.audience):
		return Claims{}, fmt.Errorf("the token is not meant for the audience %q", d.audience)
	case from.After(now.Add(clockSkew)):
		return Claims{}, errors.New("the token is not valid yet")
	case !until.IsZero() && !now.Before(until):
		return Claims{}, ErrExpired
	}
	claim := cmp.Or(d.roleClaim, "sub")
	value := t.claims[claim]
	if list, ok := value.([]any); ok && len(list) > 0 {
		value = list[0] // as Pulsar does
	}
	role, _ := value.(string)
	if CheckRole(role) != nil {
		return Claims{}, fmt.Errorf("the token has no role in its claim %q: that must be printable text of at most %d bytes", claim, maxRole)
	}
	return Claims{Role: role, Issuer: t.issuer(), Audience: strings.Join(audiences, ", "), Expires: until}, nil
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
		return Identity{Role: claims.Role, Expires: claims.Expires}, nil
	}
	if issuers == nil || t.issuer() == "" {
		return Identity{}, refusal
	}
	id := Identity{Within: map[string]string{}}
	for tenant, issuer := range issuers.IssuersNamed(t.issuer()) {
		claims, err := a.checkTenantToken(ctx, t, issuer)
		if err == nil {
			id.Within[tenant], id.Expires = claims.Role, claims.Expires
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

func (a *Authenticator) fileKeys() (keys []Key) {
	for _, f := range a.keyFiles {
		keys = append(keys, *f.Load()...)
	}
	return keys
}

func (a *Authenticator) checkServerToken(ctx context.Context, t *token) (Claims, error) {
	s := a.settings.Tokens
	d := requiredClaims{s.Issuer, s.Audience, s.RoleClaim}
	claims, err := t.verify(a.fileKeys(), d)
	if errors.Is(err, errUnsigned) && isURL(s.JWKS) && (s.Issuer == "" || s.Issuer == t.issuer()) {
		return a.remote.verify(ctx, s.JWKS, t, d)
	}
	return claims, err
}

func (a *Authenticator) checkTenantToken(ctx context.Context, t *token, issuer Issuer) (Claims, error) {
	d := requiredClaims{issuer.Name, issuer.Audience, issuer.RoleClaim}
	if issuer.JWKSURL != "" {
		return a.remote.verify(ctx, issuer.JWKSURL, t, d)
	}
	keys, _ := issuer.keys() // keys that cannot be read have signed nothing
	return t.verify(keys, d)
}
