// Package auth tells who a caller is, from a token, a client certificate or a password, and makes keys and tokens. An
// [Authenticator] turns [Credentials] into an [Identity]. What a role may do is in the catalog.
//
// No error or log line of this package repeats any part of a credential or a key.
package auth

import (
	"cmp"
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"maps"
	"os"
	"runtime"
	"slices"
	"sync/atomic"
	"time"

	"github.com/geminga-mq/geminga/internal/tasks"
)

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

type Credentials struct {
	Method string // empty, or one that is not known, for none
	Secret Secret // the token, or "user:password"
	// CertificateName is the common name of the caller's certificate: see [CommonName].
	CertificateName string
}

// Secret is text that stays out of whatever prints it.
type Secret string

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
	// A token may list more roles. The caller may do what any one of them may, and is known by the first.
	OtherRoles       []string            `json:"otherRoles,omitempty"`
	OtherRolesWithin map[string][]string `json:"otherRolesWithin,omitempty"`

	Superuser    bool `json:"superuser,omitempty"`
	ReadsMetrics bool `json:"readsMetrics,omitempty"`
	Anonymous    bool `json:"anonymous,omitempty"`

	Expires time.Time `json:"-"` // zero for never
}

// RoleIn returns the first role that counts in a tenant, or "" if there is none.
func (id Identity) RoleIn(tenant string) string { return cmp.Or(id.Role, id.Within[tenant]) }

// HasRole reports whether any of the roles that count in a tenant passes a test. The tenant "" stands for the server.
func (id Identity) HasRole(tenant string, test func(role string) bool) bool {
	first := id.RoleIn(tenant)
	return first != "" && (test(first) || slices.ContainsFunc(id.OtherRoles, test) || slices.ContainsFunc(id.OtherRolesWithin[tenant], test))
}

// IsAmong reports whether a list has any of the roles that count in a tenant.
func (id Identity) IsAmong(tenant string, roles []string) bool {
	return id.HasRole(tenant, func(role string) bool { return slices.Contains(roles, role) })
}

func (id Identity) sharesRole(tenant string, other Identity) bool {
	return id.HasRole(tenant, func(role string) bool { return other.IsAmong(tenant, []string{role}) })
}

// Same reports whether two identities are one caller's. One tenant that agrees is enough: any other may
// start or stop trusting the same issuer, which must not disturb this one's clients. So is one role, since a provider may
// list a caller's groups in any order, and add or drop some.
func (id Identity) Same(other Identity) bool {
	for tenant := range id.Within {
		if other.Within != nil && id.sharesRole(tenant, other) {
			return true
		}
	}
	return id.Within == nil && other.Within == nil && (id.Role == other.Role || id.sharesRole("", other))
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
	sources   []tokenSource
	remote    *remoteKeys
	passwords *passwords
}

// New reads the files that the settings name, and follows them until Close. It returns nil if nothing
// is configured. A URL is not fetched until a token needs it, so a node starts without its issuer.
func New(s Settings, logger *slog.Logger) (*Authenticator, error) {
	if err := s.Check(); err != nil || !s.Enabled() {
		return nil, err
	}
	a := &Authenticator{settings: s, logger: cmp.Or(logger, slog.New(slog.DiscardHandler)), tasks: tasks.NewGroup()}
	roots, err := issuerRoots(s.IssuerCAFile)
	a.remote = newRemoteKeys(a.tasks, roots, a.logger)
	if err := cmp.Or(err, a.watchFiles()); err != nil {
		a.Close()
		return nil, err
	}
	return a, nil
}

func (a *Authenticator) watchKeyFiles(setting string, t Tokens) error {
	source := tokenSource{Tokens: t}
	for _, file := range []struct {
		setting, path string
		// Keys of no use are a mistake at start, and later a withdrawal of those before.
		parse, reparse func([]byte) ([]Key, error)
	}{
		{setting + ".secretFile", t.SecretFile, secretKeys, secretKeys},
		{setting + ".publicKeyFile", t.PublicKeyFile, parsePublicKeys, parsePublicKeys},
		{setting + ".jwks", t.JWKS, parseJWKS, parseReplacementJWKS},
	} {
		if file.path == "" || isURL(file.path) {
			continue
		}
		f, err := watch(a, file.setting, file.path, file.parse, file.reparse)
		if err != nil {
			return err
		}
		source.keyFiles = append(source.keyFiles, f)
	}
	a.sources = append(a.sources, source)
	return nil
}

func (a *Authenticator) watchFiles() error {
	for setting, t := range a.settings.tokenSources {
		if err := a.watchKeyFiles(setting, *t); err != nil {
			return err
		}
	}
	if path := a.settings.PasswordFile; path != "" {
		f, err := watch(a, "auth.passwordFile", path, parsePasswords, parsePasswords)
		if err != nil {
			return err
		}
		a.passwords = &passwords{table: f, key: NewSecret(), hashing: make(chan struct{}, max(1, runtime.GOMAXPROCS(0)/2))}
	}
	return nil
}

// Close stops following files and fetching keys.
func (a *Authenticator) Close() {
	if a != nil {
		a.tasks.Stop()
	}
}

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
	id.Superuser = id.IsAmong("", a.settings.Superusers)
	id.ReadsMetrics = id.Superuser || id.IsAmong("", a.settings.MetricsRoles)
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
	id := Identity{Role: p.Who.Role, Within: p.Who.Within, OtherRoles: p.Who.OtherRoles, OtherRolesWithin: p.Who.OtherRolesWithin}
	switch {
	case p.Method == "" && a.settings.AnonymousRole == "":
		return Identity{}, errors.New("it takes no clients without credentials")
	case p.Method == "":
		id = Identity{Role: a.settings.AnonymousRole, Anonymous: true}
	case id.Name() == "":
		return Identity{}, errors.New("it checks credentials, which their present region does not")
	case p.Method == Token && id.Within == nil && len(a.KeyFingerprints()) == 0:
		return Identity{}, errors.New("it takes no tokens")
	case p.Method == Password && (a.passwords == nil || a.passwords.table.Load().users[id.Role] == nil):
		return Identity{}, fmt.Errorf("it has no password for %q", id.Role)
	case p.Method == Certificate && !a.settings.ClientCertificates:
		return Identity{}, errors.New("it takes no client certificates")
	}
	id.Superuser = id.IsAmong("", a.settings.Superusers)
	return id, nil
}

// KeyFingerprints identifies the keys that tokens are checked with. A fingerprint tells no more of its key than a token
// does.
func (a *Authenticator) KeyFingerprints() (fingerprints []string) {
	if a == nil {
		return nil
	}
	for _, s := range a.sources {
		if at, fetched := s.remote(); fetched {
			fingerprints = append(fingerprints, fingerprint([]byte(at.address())))
		}
		for _, key := range s.fileKeys() {
			source, secret := key.verifies.([]byte)
			if !secret {
				source, _ = x509.MarshalPKIXPublicKey(key.verifies) // it was parsed from such a form
			}
			fingerprints = append(fingerprints, fingerprint(source))
		}
	}
	return fingerprints
}

func fingerprint(key []byte) string {
	return fmt.Sprintf("%x", keyedDigest(key, "the print of a key")[:8])
}

func keyedDigest(key []byte, text string) []byte {
	mac := hmac.New(sha256.New, key)
	mac.Write([]byte(text))
	return mac.Sum(nil)
}

const maxFile = 16 << 20

// watch returns what a file held when it was last valid. It is read with parse, and from then on with reparse. Contents
// are compared, since a time stamp misses two writes in one tick, and a mounted secret is replaced behind a link.
func watch[T any](a *Authenticator, setting, path string, parse, reparse func([]byte) (T, error)) (*atomic.Pointer[T], error) {
	var current atomic.Pointer[T]
	var sum [sha256.Size]byte
	load := func(parse func([]byte) (T, error)) error {
		data, err := readFile(path)
		if err != nil || sha256.Sum256(data) == sum {
			return err
		}
		value, err := parse(data)
		if err != nil {
			return fmt.Errorf("%s: %w", path, err)
		}
		sum = sha256.Sum256(data)
		if current.Swap(&value) != nil {
			a.logger.Info("reloaded a file", "setting", setting, "file", path)
		}
		return nil
	}
	if err := load(parse); err != nil {
		return nil, fmt.Errorf("%s: %w", setting, err)
	}
	var lastLogged string
	a.tasks.Every(reloadEvery, func(context.Context) {
		if err := load(reparse); err == nil {
			lastLogged = ""
		} else if err.Error() != lastLogged {
			lastLogged = err.Error()
			a.logger.Warn("a file cannot be reloaded, so what it held before still counts", "setting", setting, "error", err)
		}
	})
	return &current, nil
}

func readFile(path string) ([]byte, error) {
	f, err := os.Open(path)
	if err != nil {
		// What names no file may be the secret itself, put where its path belongs.
		return nil, fmt.Errorf("the file cannot be opened: %w", errors.Unwrap(err))
	}
	defer f.Close()
	data, err := io.ReadAll(io.LimitReader(f, maxFile+1))
	if len(data) > maxFile {
		return nil, fmt.Errorf("%s is larger than %d bytes", path, maxFile)
	}
	return data, err
}
