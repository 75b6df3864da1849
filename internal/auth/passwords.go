package auth

import (
	"context"
	"crypto/hmac"
	"errors"
	"fmt"
	"regexp"
	"strings"
	"sync/atomic"

	"github.com/tg123/go-htpasswd"
	"golang.org/x/crypto/bcrypt"

	"github.com/geminga-mq/geminga/internal/bom"
	"github.com/geminga-mq/geminga/internal/tasks"
)

const maxPassword = 1024

var errPassword = errors.New("the user or the password is wrong")

type passwordTable struct {
	users map[string]*user
	decoy htpasswd.EncodedPasswd // some user's hash, which makes an unknown name as slow to refuse as a known one
}

type user struct {
	hash htpasswd.EncodedPasswd
	// accepted is a keyed digest of the password once that was right. HTTP sends it with every request,
	// and bcrypt is slow on purpose.
	accepted atomic.Pointer[[]byte]
}

// parsePasswords names a bad line by its number only: it may be a password that was never hashed.
func parsePasswords(data []byte) (passwordTable, error) {
	table := passwordTable{users: map[string]*user{}}
	for i, line := range strings.Split(string(bom.Decode(data)), "\n") {
		line = strings.TrimSpace(line)
		if line == "" || line[0] == '#' {
			continue
		}
		name, rest, ok := strings.Cut(line, ":")
		text, _, _ := strings.Cut(rest, ":") // a comment may follow
		hash := parseHash(text)
		switch {
		case !ok || CheckRole(name) != nil:
			return table, fmt.Errorf("line %d is not of the form user:hash, in UTF-8", i+1)
		case hash == nil:
			return table, fmt.Errorf("line %d has neither a bcrypt nor an apr1 hash: make it with htpasswd -B", i+1)
		case table.users[name] != nil:
			return table, fmt.Errorf("line %d repeats the user of an earlier line", i+1)
		}
		table.users[name], table.decoy = &user{hash: hash}, hash
	}
	if len(data) == 0 {
		// A file is like this for a moment while it is rewritten, which must not shut everyone out.
		return table, errors.New("the file is empty: to have no users, leave a comment in it")
	}
	return table, nil
}

// Apache's variant of MD5-crypt is weak, but it is htpasswd's default and what Pulsar's files hold.
var apr1Hash = regexp.MustCompile(`^\$apr1\$[^$]{0,8}\$.{22}$`)

// parseHash returns nil for a hash of another kind, or one that is cut short.
func parseHash(text string) (hash htpasswd.EncodedPasswd) {
	if apr1Hash.MatchString(text) {
		hash, _ = htpasswd.AcceptMd5(text)
	} else if _, err := bcrypt.Cost([]byte(text)); err == nil {
		hash, _ = htpasswd.AcceptBcrypt(text)
	}
	return hash
}

type passwords struct {
	table   *atomic.Pointer[passwordTable]
	key     []byte
	hashing chan struct{} // leaves cores for messages, however many wrong passwords arrive
}

func (p *passwords) check(ctx context.Context, credentials string) (role string, err error) {
	name, password, ok := strings.Cut(credentials, ":")
	if !ok || len(password) > maxPassword {
		return "", errPassword
	}
	table := p.table.Load()
	u, known := table.users[name]
	if !known {
		u = &user{hash: table.decoy}
	}
	digest := keyedDigest(p.key, password)
	if u.accepts(digest) {
		return name, nil
	}
	if !tasks.Send(ctx, p.hashing, struct{}{}) {
		return "", fmt.Errorf("%w: too many passwords are waiting", ErrUnavailable)
	}
	defer func() { <-p.hashing }()
	// Clients that connect together have queued behind the first of them.
	if u.hash == nil || (!u.accepts(digest) && !u.hash.MatchesPassword(password)) || !known {
		return "", errPassword
	}
	u.accepted.Store(&digest)
	return name, nil
}

func (u *user) accepts(digest []byte) bool {
	accepted := u.accepted.Load()
	return accepted != nil && hmac.Equal(*accepted, digest)
}
