package binary

import (
	"context"
	"fmt"
	"maps"
	"slices"

	"github.com/geminga-mq/geminga/internal/auth"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/wire/pb"
	"github.com/geminga-mq/geminga/policy"
)

// requiredPermission is what a command needs of its client. It reads only names, never
// whether they exist, so a refusal tells nothing about another tenant. The zero
// value is refused to everybody.
type requiredPermission struct {
	granted func(*policy.Catalog, auth.Identity) bool
	verb    string
	subject fmt.Stringer
	invalid error // set if the name does not parse; it is returned in place of a refusal
}

func mayList(namespace string) requiredPermission {
	name, err := names.ParseNamespace(namespace)
	if err != nil {
		err = &protocolError{pb.Code_INVALID_TOPIC_NAME, err.Error()}
	}
	return requiredPermission{func(c *policy.Catalog, who auth.Identity) bool { return c.Permissions.MayList(who, name) }, "list the topics of", name, err}
}

func mayLookUp(topic string) requiredPermission {
	return may(topic, "produce to or consume from", policy.Produce, policy.Consume)
}

func mayProduce(topic string) requiredPermission { return may(topic, "produce to", policy.Produce) }

func may(topic, verb string, anyOf ...policy.Action) requiredPermission {
	name, err := parseTopic(topic)
	return requiredPermission{func(c *policy.Catalog, who auth.Identity) bool { return c.Permissions.May(who, name, anyOf...) }, verb, name, err}
}

func maySubscribe(topic, subscription string) requiredPermission {
	name, err := parseTopic(topic)
	return requiredPermission{
		func(c *policy.Catalog, who auth.Identity) bool {
			return c.Permissions.MaySubscribe(who, name, subscription)
		},
		fmt.Sprintf("consume as subscription %.200q from", subscription), name, err,
	}
}

// checkPermission uses this node's cached catalog. It does no I/O, so it may be called with c.mu held.
func (c *conn) checkPermission(p requiredPermission) error {
	who := c.session.Load().currentIdentity()
	if p.invalid != nil || p.granted != nil && p.granted(c.server.options.Catalog, who) {
		return p.invalid
	}
	return &protocolError{pb.Code_AUTHORIZATION_ERROR, fmt.Sprintf("role %q may not %s %v", who.Name(), p.verb, p.subject)}
}

// authorize refreshes the catalog before it refuses. Clients do not retry after a refusal, and the grant may just have
// been made through another node.
func (c *conn) authorize(ctx context.Context, p requiredPermission) error {
	if err := c.checkPermission(p); err == nil || p.invalid != nil {
		return err
	}
	if err := c.server.options.Catalog.Refresh(ctx); err != nil {
		return err
	}
	return c.checkPermission(p)
}

// watchPermissions applies changes of grants and credentials to the clients that are already connected.
func (s *Server) watchPermissions() {
	s.issuers, s.unwatch = s.options.Catalog.Issuers, func() {}
	if s.options.Auth == nil {
		return
	}
	// Revocations must not queue behind an issuer whose keys are being fetched.
	impatient, cancel := context.WithCancel(context.Background())
	cancel()
	s.unwatch = s.options.Catalog.Watch(func(policy.Change) {
		for c, session := range s.sessions() {
			if session.currentIdentity().Within != nil {
				c.recheckCredentials(impatient, session)
			}
			if !session.currentIdentity().Superuser {
				c.recheckPermissions()
			}
		}
	})
	s.tasks.Every(s.options.KeepAlive, func(ctx context.Context) {
		for c, session := range s.sessions() {
			c.recheckCredentials(ctx, session)
		}
	})
}

// sessions returns those of the clients that have signed in.
func (s *Server) sessions() map[*conn]*session {
	s.mu.Lock()
	defer s.mu.Unlock()
	sessions := make(map[*conn]*session, len(s.conns))
	for c := range s.conns {
		if session := c.session.Load(); session != nil {
			sessions[c] = session
		}
	}
	return sessions
}

// recheckPermissions closes the producers and consumers whose permission has gone. Their
// clients attach again, and are then told why they cannot.
func (c *conn) recheckPermissions() {
	c.mu.Lock()
	producers := slices.DeleteFunc(slices.Collect(maps.Values(c.producers)), func(p *producer) bool { return p.attached == nil })
	consumers := slices.DeleteFunc(slices.Collect(maps.Values(c.consumers)), func(k *consumer) bool { return k.attached == nil })
	c.mu.Unlock()
	for _, p := range producers {
		if err := c.checkPermission(p.permission); err != nil {
			c.logger.Info("closing a producer", "reason", err)
			p.attached.Evict()
		}
	}
	for _, k := range consumers {
		if err := c.checkPermission(k.permission); err != nil {
			c.logger.Info("closing a consumer", "reason", err)
			k.attached.Close()
			k.Evicted()
		}
	}
}
