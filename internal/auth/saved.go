package auth

import (
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/geminga-mq/geminga/internal/stored"
)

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
