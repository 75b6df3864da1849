// Package auth tells who a caller is, from a token, a client certificate or a password, and makes keys and tokens. An
// [Authenticator] turns [Credentials] into an [Identity]. What a role may do is in the catalog.
//
// No error or log line of this package repeats any part of a credential or a key.
package auth

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"time"

	"github.com/geminga-mq/geminga/internal/tasks"
)

// reloadEvery is how often files are looked at for changes.
const reloadEvery = time.Second

// The methods of authentication, as Pulsar's clients name them.
const (
	Token       = "token"
	Password    = "basic"
	Certificate = "tls"
)

var (
	// ErrExpired is for a token that was good. Its holder may have a newer one.
	ErrExpired = errors.New("the token has expired")
	// ErrUnavailable says that credentials cannot be checked just now. Any other error refuses them.
	ErrUnavailable = errors.New("credentials cannot be checked just now")
)

// Credentials are what a caller presents.
type Credentials struct {
	Method string // empty, or one that is not known, for none
	Secret Secret // the token, or "user:password"
	// CertificateName is the common name of the caller's certificate: see [CommonName].
	CertificateName string
}

// Secret is text that stays out of whatever prints it.
type Secret string

// Format implements [fmt.Formatter].
func (Secret) Format(f fmt.State, _ rune) { fmt.Fprint(f, "(hidden)") }

// MarshalText covers JSON, and with it log/slog.
func (Secret) MarshalText() ([]byte, error) { return []byte("(hidden)"), nil }

// CommonName returns that of the client's certificate, if TLS has verified one. State may be nil.
func CommonName(state *tls.ConnectionState) string {
	if state == nil || len(state.VerifiedChains) == 0 {
		return ""
	}
	return state.VerifiedChains[0][0].Subject.CommonName
}

// Identity is who a caller is. The zero value is nobody, and may do nothing.
type Identity struct {
	// Role counts in every tenant. It is empty for the holder of a tenant's own token.
	Role string `json:"role,omitempty"`
	// Within has the role in each tenant whose own issuer vouches for the caller.
	Within map[string]string `json:"within,omitempty"`

	Superuser    bool `json:"superuser,omitempty"`
	ReadsMetrics bool `json:"readsMetrics,omitempty"`
	Anonymous    bool `json:"anonymous,omitempty"`

	Expires time.Time `json:"-"` // zero for never
}

// RoleIn returns the role that counts in a tenant, or "" if there is none.
func (id Identity) RoleIn(tenant string) string { return cmp.Or(id.Role, id.Within[tenant]) }

// Same reports whether two identities are one caller's. One tenant that agrees is enough: any other may
// start or stop trusting the same issuer, which must not disturb this one's clients.
func (id Identity) Same(other Identity) bool {
	for tenant, role := range id.Within {
		if other.Within[tenant] == role {
			return true
		}
	}
	return id.Within == nil && other.Within == nil && id.Role == other.Role
}

// Name is the role, to show or to log.
func (id Identity) Name() string {
	if len(id.Within) == 0 {
		return id.Role
	}
	return id.Within[slices.Min(slices.Collect(maps.Keys(id.Within)))]
}

// Authenticator checks credentials. A nil one takes everybody for a superuser.
type Authenticator struct {
	settings  Settings
	logger    *slog.Logger
	tasks     *tasks.Group
	keyFiles  []*watchedFile[[]Key]
	remote    *remoteKeys
	passwords *passwords
}

// New reads the files that the settings name, and follows them until Close. It returns nil if nothing
// is configured. A URL is not fetched until a token needs it, so a node starts without its issuer.
func New(s Settings, logger *slog.Logger) (*Authenticator, error) {
	if err := s.Check(); err != nil || !s.Enabled() {
		return nil, err
	}
	a := &Authenticator{settings: s, logger: cmp.Or(logger, slog.New(slog.DiscardHandler))}
	files, err := a.readFiles()
	if err != nil {
		return nil, err
	}
	a.tasks = tasks.NewGroup()
	a.remote = newRemoteKeys(a.tasks, a.logger)
	a.tasks.Every(reloadEvery, func(context.Context) {
		for _, f := range files {
			f.reload(a.logger)
		}
	})
	return a, nil
}

func (a *Authenticator) readFiles() (files []reloader, err error) {
	t := a.settings.Tokens
	for _, source := range []struct {
		setting, path string
		// Keys of no use are a mistake at start, and later a withdrawal of those before.
		parse, reparse func([]byte) ([]Key, error)
	}{
		{"auth.tokens.secretFile", t.SecretFile, secretKeys, secretKeys},
		{"auth.tokens.publicKeyFile", t.PublicKeyFile, parsePublicKeys, parsePublicKeys},
		{"auth.tokens.jwks", t.JWKS, parseJWKS, parseReplacementJWKS},
	} {
		if source.path == "" || isURL(source.path) {
			continue
		}
		f, err := watch(source.setting, source.path, source.parse)
		if err != nil {
			return nil, err
		}
		f.parse = source.reparse
		a.keyFiles, files = append(a.keyFiles, f), append(files, f)
	}
	if path := a.settings.PasswordFile; path != "" {
		f, err := watch("auth.passwordFile", path, parsePasswords)
		if err != nil {
			return nil, err
		}
		a.passwords, files = newPasswords(f), append(files, f)
	}
	return files, nil
}

// Close stops following files and fetching keys.
func (a *Authenticator) Close() {
	if a != nil {
		a.tasks.Stop()
	}
}

// RevealsMissingTenants reports the setting of that name.
func (a *Authenticator) RevealsMissingTenants() bool {
	return a != nil && a.settings.RevealMissingTenants
}

// Authenticate says whose the credentials are. Bad ones are refused, never taken for none. It is cheap
// enough to repeat for a caller who stays connected. Issuers may be nil.
func (a *Authenticator) Authenticate(ctx context.Context, c Credentials, issuers Issuers) (Identity, error) {
	if a == nil {
		return Identity{Superuser: true, ReadsMetrics: true}, nil
	}
	id, err := a.identify(ctx, c, issuers)
	if err != nil {
		return Identity{}, err
	}
	id.Superuser = slices.Contains(a.settings.Superusers, id.Role)
	id.ReadsMetrics = id.Superuser || slices.Contains(a.settings.MetricsRoles, id.Role)
	return id, nil
}

func (a *Authenticator) identify(ctx context.Context, c Credentials, issuers Issuers) (Identity, error) {
	switch {
	case c.Method == Token:
		return a.checkToken(ctx, string(c.Secret), issuers)
	case c.Method == Password && a.passwords == nil:
		return Identity{}, errors.New("this server takes no passwords")
	case c.Method == Password:
		role, err := a.passwords.check(ctx, string(c.Secret))
		return Identity{Role: role}, err
	case c.CertificateName != "" && a.settings.ClientCertificates:
		return Identity{Role: c.CertificateName}, CheckRole(c.CertificateName)
	case c.Method == Certificate && !a.settings.ClientCertificates:
		return Identity{}, errors.New("this server does not take client certificates as credentials")
	case c.Method == Certificate:
		return Identity{}, errors.New("no client certificate with a common name was presented: connect over TLS, with one that the server's authority signed")
	case a.settings.AnonymousRole == "":
		return Identity{}, errors.New("this server needs credentials: a token, a password or a client certificate")
	}
	return Identity{Role: a.settings.AnonymousRole, Anonymous: true}, nil
}
