package auth

import (
	"context"
	"crypto/sha256"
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
		return errors.New("the key set's URL should look like https://issuer.example/keys")
	}
	address, _ := netip.ParseAddr(u.Hostname())
	switch {
	case u.User != nil:
		return errors.New("the key set's URL may not hold a user or password")
	case u.Scheme == "https", u.Scheme == "http" && (address.IsLoopback() || u.Hostname() == "localhost"):
		return nil
	}
	return errors.New("the key set's URL must use https, unless it is on loopback")
}

// remoteKeys caches key sets by URL. Only settings and superusers give URLs; a token never does.
// The libraries for this forget a set at a restart, so a region that is cut off from its issuer would shut everyone out.
type remoteKeys struct {
	tasks  *tasks.Group
	logger *slog.Logger
	client *http.Client
	now    func() time.Time
	dir    string // where sets are saved, if not empty

	mu   sync.Mutex
	sets map[string]*remoteSet
}

type remoteSet struct {
	keys                 []Key // nil until they are known, which an empty set is
	fetched, tried, used time.Time
	fetching             chan struct{} // closed when the fetch under way ends; nil if there is none
}

func newRemoteKeys(group *tasks.Group, logger *slog.Logger) *remoteKeys {
	return &remoteKeys{tasks: group, logger: logger, now: time.Now, sets: map[string]*remoteSet{}, client: &http.Client{
		Transport: &http.Transport{Proxy: http.ProxyFromEnvironment, DisableKeepAlives: true, MaxResponseHeaderBytes: 64 << 10},
		// A redirect would let the issuer choose where a node sends requests.
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}}
}

// verify fetches the set again for a token that none of its keys signed: the issuer may have a new one.
func (r *remoteKeys) verify(ctx context.Context, address string, t *token, d requiredClaims) (Claims, error) {
	if strings.HasPrefix(t.Method.Alg(), "HS") || t.Method.Alg() == "none" {
		return Claims{}, errUnsigned // no public key can have signed it
	}
	if d.audience == "" {
		return Claims{}, fmt.Errorf("the token's issuer is set up with no audience: %w", errNoAudience)
	}
	keys, _ := r.get(address, false)
	if claims, err := t.verify(keys, d); !errors.Is(err, errUnsigned) {
		return claims, err
	}
	if _, fetching := r.get(address, true); fetching != nil && !tasks.Await(ctx, fetching) {
		return Claims{}, fmt.Errorf("%w: the issuer's keys are being fetched", ErrUnavailable)
	}
	keys, _ = r.get(address, false)
	if keys == nil {
		return Claims{}, fmt.Errorf("%w: the issuer's keys could not be fetched", ErrUnavailable)
	}
	return t.verify(keys, d)
}

// get returns the keys that are known, and starts a fetch if they are old or wanting and one is allowed.
func (r *remoteKeys) get(address string, wanting bool) ([]Key, <-chan struct{}) {
	r.mu.Lock()
	defer r.mu.Unlock()
	now := r.now()
	set := r.sets[address]
	if set == nil {
		maps.DeleteFunc(r.sets, func(_ string, s *remoteSet) bool { return now.Sub(s.used) > forgetAfter })
		set = &remoteSet{}
		r.sets[address] = set
	}
	set.used = now
	if (wanting || now.Sub(set.fetched) > freshFor) && set.fetching == nil && now.Sub(set.tried) >= fetchPause {
		set.tried, set.fetching = now, make(chan struct{})
		r.tasks.Go(func(ctx context.Context) { r.update(ctx, address, set) })
	}
	return set.keys, set.fetching
}

func (r *remoteKeys) update(ctx context.Context, address string, set *remoteSet) {
	keys, err := r.fetch(ctx, address)
	if err != nil && ctx.Err() == nil {
		shown, _, _ := strings.Cut(address, "?") // a query may hold a secret
		r.logger.Warn("cannot fetch an issuer's keys", "url", shown, "error", err)
	}
	// Only now, since the issuer may have withdrawn a key while this node was down.
	if err != nil {
		keys = r.saved(address)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if err == nil {
		set.keys, set.fetched = keys, r.now()
	} else if set.keys == nil {
		set.keys = keys
	}
	close(set.fetching)
	set.fetching = nil
}

func (r *remoteKeys) fetch(ctx context.Context, address string) ([]Key, error) {
	if err := checkURL(address); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, fetchTimeout)
	defer cancel()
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
	keys, err := parseReplacementJWKS(data)
	if err == nil {
		r.save(address, data)
	}
	return keys, err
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
