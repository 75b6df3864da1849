package binary

import (
	"testing"

	"github.com/geminga-mq/geminga/internal/auth"
	"github.com/geminga-mq/geminga/policy"
)

func TestARefusalSaysWhoMayNotDoWhat(t *testing.T) {
	s, l := &session{server: newTestServer()}, &login{}
	l.identity.Store(&auth.Identity{Role: "ann"})
	s.login.Store(l)
	permission := mayProduce("persistent://acme/shop/orders")
	permission.granted = func(*policy.Catalog, auth.Identity) bool { return false }
	const want = `role "ann" may not produce to persistent://acme/shop/orders`
	if err := s.checkPermission(permission); err == nil || err.Error() != want {
		t.Errorf("got %v, want %s", err, want)
	}
}
