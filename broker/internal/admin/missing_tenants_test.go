package admin_test

import (
	"net/http"
	"testing"

	"github.com/geminga-mq/geminga/broker"
	"github.com/geminga-mq/geminga/internal/auth"
	"github.com/geminga-mq/geminga/internal/wire/pb"
)

func TestRevealingMissingTenantsRevealsNothingElse(t *testing.T) {
	t.Parallel()
	g := startGuarded(t, 1, 0, func(s *auth.Settings, _ *broker.Options) { s.RevealMissingTenants = true })
	g.expect("rival-admin", "GET /admin/v2/namespaces/nobody/shop", "", http.StatusNotFound)
	g.expect("rival-admin", "GET /admin/v2/namespaces/acme/shop", "", http.StatusForbidden)
	g.expect("rival-admin", "GET /admin/v2/namespaces/acme/nothing", "", http.StatusForbidden)
	g.expect("", "GET /admin/v2/namespaces/nobody/shop", "", http.StatusUnauthorized)
	g.expect("rival-admin", "GET /lookup/v2/topic/persistent/nobody/shop/orders", "", http.StatusNotFound)
	g.expect("rival-admin", "GET /lookup/v2/topic/persistent/acme/nothing/orders", "", http.StatusForbidden)

	l := g.dial()
	l.send(pb.Kind_CONNECT, connectWith(auth.Token, g.token("rival-admin")))
	l.expect("CONNECTED")
	for topic, want := range map[string]string{"nobody/shop/orders": "TOPIC_NOT_FOUND", "acme/nothing/orders": "AUTHORIZATION_ERROR"} {
		l.send(pb.Kind_PRODUCER, producing("persistent://"+topic))
		l.expect(want)
	}
}
