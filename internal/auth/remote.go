package auth

import (
	"cmp"
	"context"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"maps"
	"net/http"
	"net/netip"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"github.com/geminga-mq/geminga/internal/bom"
	"github.com/geminga-mq/geminga/internal/stored"
	"github.com/geminga-mq/geminga/internal/tasks"
)

const (
	fetchTimeout = 5 * time.Second
	maxFetched   = 256 << 10
	// However many tokens ask for it, a URL is fetched at most once in fetchPause.
	fetchPause = 10 * time.Second
	// A set older than freshFor is fetched again, and serves meanwhile. It also serves while its issuer is
	// out of reach, so that a region which is cut off goes on.
	freshFor = 5 * time.Minute
	// A set that no token has asked for in forgetAfter is dropped.
	forgetAfter = 24 * time.Hour
)

var errNoAudience = errors.New("an issuer that publishes its keys may sign for other applications too, and only the audience tells their tokens apart")

func isURL(text string) bool { return strings.Contains(text, "://") }

// checkURL does not repeat the URL, which may hold a password.
func checkURL(text string) error {
	u, err := url.Parse(text)
	if err != nil || u.Hostname() == "" {
		return errors.New("the URL should look like https://issuer.example/path")
	}
	address, _ := netip.ParseAddr(u.Hostname())
	switch {
	case u.User != nil:
		return errors.New("the URL may not hold a user or password")
	case u.Scheme == "https", u.Scheme == "http" && (address.IsLoopback() || u.Hostname() == "localhost"):
		return nil
	}
	return errors.New("the URL must use https, unless it is on loopback")
}

// keyLocation is the URL of a key set, or of an OpenID provider that says where its set is.
type keyLocation struct {
	url      string
	provider bool
}

// address is what is fetched first.
func (l keyLocation) address() string {
	if l.provider {
		return strings.TrimSuffix(l.url, "/") + "/.well-known/openid-configuration"
	}
	return l.url
}

// shown is the address without its query, which may hold a secret.
func (l keyLocation) shown() string {
	address, _, _ := strings.Cut(l.address(), "?")
	return address
}

// issuerRoots adds a file's authorities to the system's. Nil stands for the system's alone.
func issuerRoots(path string) (*x509.CertPool, error) {
	if path == "" {
		return nil, nil
	}
	data, fileErr := readFile(path)
	roots, systemErr := x509.SystemCertPool()
	if err := cmp.Or(fileErr, systemErr); err != nil {
		return nil, fmt.Errorf("auth.issuerCAFile: %w", err)
	}
	if !roots.AppendCertsFromPEM(bom.Decode(data)) {
		return nil, fmt.Errorf("auth.issuerCAFile: %s has no certificate in PEM", path)
	}
	return roots, nil
}

// remoteKeys caches key sets by URL. Only settings, the providers that they name and superusers give URLs; a token never does.
// The libraries for this forget a set at a restart, so a region that is cut off from its issuer would shut everyone out.
type remoteKeys struct {
	tasks  *tasks.Group
	logger *slog.Logger
	client *http.Client
	now    func() time.Time
	dir    string // where sets are saved, if not empty

	mu   sync.Mutex
	sets map[keyLocation]*remoteSet
}

type remoteSet struct {
	keys                 []Key // nil until they are known, which an empty set is
	failure              error // of the last fetch
	fetched, tried, used time.Time
	fetching             chan struct{} // closed when the fetch under way ends; nil if there is none
}

func newRemoteKeys(group *tasks.Group, roots *x509.CertPool, logger *slog.Logger) *remoteKeys {
	return &remoteKeys{tasks: group, logger: logger, now: time.Now, sets: map[keyLocation]*remoteSet{}, client: &http.Client{
		Transport: &http.Transport{Proxy: http.ProxyFromEnvironment, DisableKeepAlives: true, MaxResponseHeaderBytes: 64 << 10, TLSClientConfig: &tls.Config{RootCAs: roots}},
		// A redirect would let the issuer choose where a node sends requests.
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}}
}

// verify fetches the set again for a token that none of its keys signed: the issuer may have a new one.
func (r *remoteKeys) verify(ctx context.Context, at keyLocation, t *token, d requiredClaims) (Claims, error) {
	if strings.HasPrefix(t.Method.Alg(), "HS") || t.Method.Alg() == "none" {
		return Claims{}, errUnsigned // no public key can have signed it
	}
	if d.audience == "" {
		return Claims{}, fmt.Errorf("the token's issuer is set up with no audience: %w", errNoAudience)
	}
	keys, _ := r.get(at, false)
	if claims, err := t.verify(keys, d); !errors.Is(err, errUnsigned) {
		return claims, err
	}
	if _, fetching := r.get(at, true); fetching != nil && !tasks.Await(ctx, fetching) {
		return Claims{}, fmt.Errorf("%w: the issuer's keys are being fetched", ErrUnavailable)
	}
	keys, _ = r.get(at, false)
	if keys == nil {
		return Claims{}, fmt.Errorf("%w: the issuer's keys could not be fetched", ErrUnavailable)
	}
	return t.verify(keys, d)
}

// get returns the keys that are known, and starts a fetch if they are old or wanting and one is allowed.
func (r *remoteKeys) get(at keyLocation, wanting bool) ([]Key, <-chan struct{}) {
	r.mu.Lock()
	defer r.mu.Unlock()
	now := r.now()
	set := r.sets[at]
	if set == nil {
		maps.DeleteFunc(r.sets, func(_ keyLocation, s *remoteSet) bool { return now.Sub(s.used) > forgetAfter })
		set = &remoteSet{}
		r.sets[at] = set
	}
	set.used = now
	if (wanting || now.Sub(set.fetched) > freshFor) && set.fetching == nil && now.Sub(set.tried) >= fetchPause {
		set.tried, set.fetching = now, make(chan struct{})
		r.tasks.Go(func(ctx context.Context) { r.update(ctx, at, set) })
	}
	return set.keys, set.fetching
}

func (r *remoteKeys) update(ctx context.Context, at keyLocation, set *remoteSet) {
	keys, err := r.fetch(ctx, at)
	if err != nil && ctx.Err() == nil {
		r.logger.Warn("cannot fetch an issuer's keys", "url", at.shown(), "error", err)
	}
	// Only now, since the issuer may have withdrawn a key while this node was down.
	if err != nil {
		keys = r.saved(at.address())
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	set.failure = err
	if err == nil {
		set.keys, set.fetched = keys, r.now()
	} else if set.keys == nil {
		set.keys = keys
	}
	close(set.fetching)
	set.fetching = nil
}

// UnreachableIssuers gives the URL of each key set for lack of which tokens were lately refused, and why it could not be fetched.
func (a *Authenticator) UnreachableIssuers() (failures []string) {
	if a == nil {
		return nil
	}
	r := a.remote
	r.mu.Lock()
	defer r.mu.Unlock()
	for at, set := range r.sets {
		if set.keys == nil && set.failure != nil && r.now().Sub(set.used) < freshFor {
			failures = append(failures, fmt.Sprintf("%s: %v", at.shown(), set.failure))
		}
	}
	return failures
}

func (r *remoteKeys) fetch(ctx context.Context, at keyLocation) ([]Key, error) {
	ctx, cancel := context.WithTimeout(ctx, fetchTimeout)
	defer cancel()
	data, err := r.download(ctx, at.address())
	if err == nil && at.provider {
		data, err = r.downloadDiscovered(ctx, at.url, data)
	}
	if err != nil {
		return nil, err
	}
	keys, err := parseReplacementJWKS(data)
	if err == nil {
		r.save(at.address(), data)
	}
	return keys, err
}

// downloadDiscovered returns the key set that an OpenID provider's configuration names.
func (r *remoteKeys) downloadDiscovered(ctx context.Context, issuer string, configuration []byte) ([]byte, error) {
	var provider struct {
		Issuer string `json:"issuer"`
		KeySet string `json:"jwks_uri"`
	}
	switch err := json.Unmarshal(configuration, &provider); {
	case err != nil || provider.KeySet == "":
		return nil, errors.New("its answer is no OpenID configuration with a jwks_uri")
	case provider.Issuer != issuer:
		return nil, fmt.Errorf("the provider calls itself %.200q, and the setting issuer must be exactly that", provider.Issuer)
	case !strings.HasPrefix(provider.KeySet, "https://") && !strings.HasPrefix(issuer, "http://"):
		// Otherwise a provider elsewhere could aim a request at a plain port of this machine.
		return nil, errors.New("its jwks_uri does not use https")
	}
	data, err := r.download(ctx, provider.KeySet)
	if err != nil {
		return nil, fmt.Errorf("its jwks_uri: %w", err)
	}
	return data, nil
}

func (r *remoteKeys) download(ctx context.Context, address string) ([]byte, error) {
	if err := checkURL(address); err != nil {
		return nil, err
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, address, nil)
	if err != nil {
		return nil, errors.Unwrap(err)
	}
	request.Header.Set("Accept", "application/jwk-set+json, application/json")
	answer, err := r.client.Do(request)
	if err != nil {
		return nil, errors.Unwrap(err) // without the URL
	}
	defer answer.Body.Close()
	if answer.StatusCode != http.StatusOK {
		return nil, fmt.Errorf("it answered with status %d, and only 200 counts", answer.StatusCode)
	}
	data, err := io.ReadAll(io.LimitReader(answer.Body, maxFetched+1))
	if err != nil {
		return nil, err
	}
	if len(data) > maxFetched {
		return nil, fmt.Errorf("its answer is larger than %d bytes", maxFetched)
	}
	return data, nil
}

var savedFormat = stored.Format{Name: "saved key set", Version: 1}

type savedSet struct {
	JWKS json.RawMessage `json:"jwks"`
}

// SaveKeySetsIn keeps each key set that is fetched in a folder, for a node that restarts while the issuer
// is out of reach. It must be called before the first token is checked.
func (a *Authenticator) SaveKeySetsIn(dir string) {
	if a != nil {
		a.remote.dir = dir
	}
}

// pathOf hashes the URL, whose query may hold a secret.
func (r *remoteKeys) pathOf(address string) string {
	return filepath.Join(r.dir, fmt.Sprintf("%x.json", sha256.Sum256([]byte(address))))
}

func (r *remoteKeys) save(address string, jwks []byte) {
	if r.dir == "" {
		return
	}
	err := os.MkdirAll(r.dir, 0o700)
	if err == nil {
		err = savedFormat.WriteFile(r.pathOf(address), savedSet{jwks})
	}
	if err != nil {
		r.logger.Warn("cannot save an issuer's keys, so a restart will need the issuer", "error", err)
	}
}

// saved returns the set that was last fetched from a URL, or nil.
func (r *remoteKeys) saved(address string) (keys []Key) {
	if r.dir == "" {
		return nil
	}
	var set savedSet
	err := savedFormat.ReadFile(r.pathOf(address), &set)
	if err == nil {
		keys, err = parseReplacementJWKS(set.JWKS)
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		r.logger.Warn("cannot read an issuer's saved keys", "error", err)
	}
	return keys
}
