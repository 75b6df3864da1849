package auth

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"
)

const maxRole = 255 // bytes

// Settings say how a node tells who its callers are. Secrets are named by file, so settings may be shown.
// The fields' comments are rows of the manual: see package config.
type Settings struct {
	Tokens Tokens `yaml:"tokens"`
	// More sources of tokens, each with the settings of `tokens`. A token counts if any source accepts it.
	Issuers []Tokens `yaml:"issuers"`
	// Authorities that are trusted, beside the system's, when an issuer's keys are fetched.
	IssuerCAFile string `yaml:"issuerCAFile"`
	// Users and passwords, in htpasswd's format. A user's name is its role.
	PasswordFile string `yaml:"passwordFile"`
	// Takes the common name of a client's certificate as its role.
	ClientCertificates bool `yaml:"clientCertificates"`

	// The roles that may do everything.
	Superusers []string `yaml:"superusers"`
	// The roles that may read every metric, and gain nothing else by it.
	MetricsRoles []string `yaml:"metricsRoles"`
	// The role of a caller with no credentials, who is otherwise refused.
	AnonymousRole string `yaml:"anonymousRole"`
	// Answers 404 in place of a refusal if the tenant does not exist, as Pulsar does.
	RevealMissingTenants bool `yaml:"revealMissingTenants"`
}

// Tokens is a source of JSON Web Tokens that count in every tenant. Any of its keys may have signed one.
type Tokens struct {
	// A secret that checks tokens.
	SecretFile string `yaml:"secretFile"`
	// Public keys that check tokens.
	PublicKeyFile string `yaml:"publicKeyFile"`
	// A key set that checks tokens: an https URL, or a file.
	JWKS string `yaml:"jwks"`

	// What a token's `iss` must be. With no keys given, it is the URL of an OpenID provider, which is asked for them.
	// Default: any
	Issuer string `yaml:"issuer"`
	// What a token's `aud` must include. Required if the keys are fetched.
	// Default: any
	Audience string `yaml:"audience"`
	// The claim that holds the role, or a list of roles. Dots lead into nested claims.
	// Default: `sub`
	RoleClaim string `yaml:"roleClaim"`
}

// remote says where the keys are fetched from, if they are.
func (t Tokens) remote() (at keyLocation, ok bool) {
	if t.SecretFile+t.PublicKeyFile+t.JWKS == "" {
		return keyLocation{url: t.Issuer, provider: true}, isURL(t.Issuer)
	}
	return keyLocation{url: t.JWKS}, isURL(t.JWKS)
}

func (t Tokens) check(setting string) error {
	for _, file := range []string{t.SecretFile, t.PublicKeyFile} {
		// Pulsar takes the key itself here, so the value must not be repeated.
		if strings.HasPrefix(file, "data:") || strings.HasPrefix(file, "-----") || isURL(file) {
			return fmt.Errorf("%s.secretFile and publicKeyFile take the path of a file, not a key or a URL", setting)
		}
	}
	at, fetched := t.remote()
	if !fetched && at.provider {
		return fmt.Errorf("%s has no key: set secretFile, publicKeyFile or jwks, or give an OpenID provider's URL as issuer", setting)
	}
	if !fetched {
		return nil
	}
	key := setting + ".jwks"
	if at.provider {
		key = setting + ".issuer"
	}
	if err := checkURL(at.url); err != nil {
		return fmt.Errorf("%s: %w", key, err)
	}
	if t.Audience == "" {
		return fmt.Errorf("%s is a URL, so set %s.audience: %w", key, setting, errNoAudience)
	}
	return nil
}

// tokenSources yields each source of tokens, with the name of its setting.
func (s *Settings) tokenSources(yield func(string, *Tokens) bool) {
	if s.Tokens != (Tokens{}) && !yield("auth.tokens", &s.Tokens) {
		return
	}
	for i := range s.Issuers {
		if !yield(fmt.Sprintf("auth.issuers[%d]", i), &s.Issuers[i]) {
			return
		}
	}
}

func (s Settings) Enabled() bool {
	return s.Tokens != Tokens{} || len(s.Issuers) > 0 || s.PasswordFile != "" || s.ClientCertificates
}

// Files returns the settings that name a file, so that relative paths can be resolved.
func (s *Settings) Files() []*string {
	files := []*string{&s.PasswordFile, &s.IssuerCAFile}
	for _, t := range s.tokenSources {
		files = append(files, &t.SecretFile, &t.PublicKeyFile, &t.JWKS)
	}
	return slices.DeleteFunc(files, func(name *string) bool { return *name == "" || isURL(*name) })
}

// Check finds the mistakes that need no file to be read.
func (s Settings) Check() error {
	for setting, t := range s.tokenSources {
		if err := t.check(setting); err != nil {
			return err
		}
	}
	switch {
	case !s.Enabled() && (len(s.Superusers) > 0 || len(s.MetricsRoles) > 0 || s.AnonymousRole != ""):
		return errors.New("auth names roles, but nothing tells who has them: set auth.tokens, auth.passwordFile or auth.clientCertificates")
	case !s.Enabled() && s.IssuerCAFile != "":
		return errors.New("auth.issuerCAFile is set, but no source of tokens is: set auth.tokens or auth.issuers")
	case s.AnonymousRole != "" && slices.Contains(s.Superusers, s.AnonymousRole):
		return fmt.Errorf("auth.anonymousRole %q is among auth.superusers, which would let anyone do anything", s.AnonymousRole)
	}
	for _, role := range slices.Concat(s.Superusers, s.MetricsRoles, []string{cmp.Or(s.AnonymousRole, "none")}) {
		if err := CheckRole(role); err != nil {
			return fmt.Errorf("auth: %w", err)
		}
	}
	return nil
}

// CheckRole says why a text cannot be a role.
func CheckRole(role string) error {
	switch {
	case strings.TrimSpace(role) == "":
		return errors.New("the role is empty")
	case len(role) > maxRole:
		return fmt.Errorf("the role is %d bytes long; the limit is %d", len(role), maxRole)
	case !utf8.ValidString(role) || strings.ContainsFunc(role, unicode.IsControl):
		return fmt.Errorf("the role %q is not printable UTF-8", role)
	}
	return nil
}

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
	sources := slices.DeleteFunc([]string{i.PublicKey, string(i.JWKS), i.JWKSURL}, func(source string) bool { return source == "" })
	switch {
	case i.Name == "":
		return errors.New(`issuer is empty: give the "iss" claim of its tokens`)
	case max(len(i.Name), len(i.Audience), len(i.RoleClaim), len(i.JWKSURL)) > maxIssuerText:
		return fmt.Errorf("issuer, audience, roleClaim and jwksUrl may each have at most %d bytes", maxIssuerText)
	case len(sources) != 1:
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
