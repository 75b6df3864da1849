package auth

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/crypto/bcrypt"
)

func TestAnotherRegionsPassIsHeldToThisOnesSettings(t *testing.T) {
	dir := t.TempDir()
	secret, other := write(t, filepath.Join(dir, "secret"), NewSecret()), write(t, filepath.Join(dir, "other"), NewSecret())
	var settings Settings
	settings.Tokens.SecretFile, settings.Superusers = secret, []string{"root"}
	settings.PasswordFile = write(t, filepath.Join(dir, "passwords"), fmt.Appendf(nil, "clerk:%s\n", must(bcrypt.GenerateFromPassword([]byte("sesame"), bcrypt.DefaultCost))))
	a := open(t, settings)

	for _, c := range []struct {
		credentials Credentials
		who         Identity
		want        string
	}{
		{Credentials{Method: Token}, Identity{Role: "root"}, "root true"},
		{Credentials{Method: Token}, Identity{Role: "clerk", Superuser: true}, "clerk false"},
		{Credentials{Method: Password}, Identity{Role: "clerk"}, "clerk false"},
		{Credentials{Method: Password}, Identity{Role: "guest"}, "no password"},
		{Credentials{CertificateName: "clerk"}, Identity{Role: "clerk"}, "no client certificates"},
		{Credentials{}, Identity{Role: "anonymous", Anonymous: true}, "without credentials"},
		{Credentials{Method: Token}, Identity{Superuser: true}, "which their present region does not"},
	} {
		who, err := a.CheckLogin(c.credentials.Login(c.who))
		if got := fmt.Sprint(who.Role, " ", who.Superuser, err); !strings.Contains(got, c.want) {
			t.Errorf("%+v as %+v: got %s, want %s", c.credentials, c.who, got, c.want)
		}
	}

	same := open(t, settings).KeyFingerprints()
	settings.Tokens.SecretFile = other
	if different := open(t, settings).KeyFingerprints(); len(same) != 1 || !slices.Equal(a.KeyFingerprints(), same) || slices.Equal(same, different) {
		t.Errorf("one key has the prints %v and %v, and another %v", a.KeyFingerprints(), same, different)
	}
}
