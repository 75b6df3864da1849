package binary

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"sync/atomic"
	"time"

	"github.com/geminga-mq/geminga/internal/auth"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/internal/wire/pb"
	"github.com/geminga-mq/geminga/policy"
)

// Who a client is: the credentials of CONNECT, and AUTH_CHALLENGE and
// AUTH_RESPONSE, which replace them when they expire.

// refreshRequest is the challenge that makes a client ask its provider for new credentials.
const refreshRequest = "PulsarAuthRefresh"

// login lasts as long as one set of credentials.
type login struct {
	credentials auth.Credentials
	identity    atomic.Pointer[auth.Identity] // replaced when the tenants whose issuers vouch for it change
}

func (l *login) currentIdentity() auth.Identity { return *l.identity.Load() }

func unauthenticated(err error) error {
	if errors.Is(err, auth.ErrUnavailable) {
		return err // clients try again
	}
	return errcode.Unauthenticated.Wrap(err)
}

// session says who a connection's client is, and what it may do. It closes the connection when the credentials have
// expired or no longer count. They can be replaced, but only by others of the same role.
type session struct {
	server *Server
	conn   *conn
	login  atomic.Pointer[login] // nil until the handshake
	expiry *time.Timer           // the read loop's own
}

func (s *session) identity() auth.Identity { return s.login.Load().currentIdentity() }

func (s *session) stop() {
	if s.expiry != nil {
		s.expiry.Stop()
	}
}

func (s *session) authenticateConnect(command *pb.Connect) (*login, error) {
	credentials := auth.Credentials{Method: command.GetMethod(), CertificateName: auth.CommonName(s.conn.tls())}
	if s.conn.isFromNode() {
		credentials.CertificateName, command.OnBehalfOf = command.GetOnBehalfOf(), nil
	}
	// Every client of the proxy would get the proxy's own permissions.
	if command.GetOnBehalfOf() != "" && s.server.options.Auth != nil {
		return nil, unauthenticated(errors.New("a proxy cannot act for another role here: let clients connect directly"))
	}
	return s.authenticate(credentials, command.GetSecret())
}

func (s *session) authenticate(credentials auth.Credentials, secret []byte) (*login, error) {
	ctx, cancel := context.WithTimeout(s.conn.ctx, handshakeTimeout)
	defer cancel()
	credentials.Secret = auth.Secret(secret)
	who, err := s.server.options.Auth.Authenticate(ctx, credentials, s.server.options.Catalog.Issuers)
	if err != nil {
		return nil, unauthenticated(err)
	}
	l := &login{credentials: credentials}
	l.identity.Store(&who)
	return l, nil
}

// start makes a login the connection's own, until it expires.
func (s *session) start(l *login) {
	s.stop()
	s.login.Store(l)
	if expires := l.currentIdentity().Expires; !expires.IsZero() {
		s.expiry = time.AfterFunc(time.Until(expires), func() { s.challenge(l) })
	}
}

// challenge asks for new credentials, and closes the connection unless they come in time.
func (s *session) challenge(expired *login) {
	if s.conn.supportsAuthRefresh && s.login.Load() == expired {
		s.conn.out.send(pb.Kind_AUTH_CHALLENGE, &pb.Challenge{
			Credentials: &pb.Challenge_Credentials{Method: &expired.credentials.Method, Secret: []byte(refreshRequest)},
			Protocol:    &s.conn.protocol,
		})
		tasks.Sleep(s.conn.ctx, s.conn.authTimeout())
	}
	s.closeUnauthenticated(expired, auth.ErrExpired)
}

// closeUnauthenticated closes the connection, unless the login has been replaced meanwhile.
func (s *session) closeUnauthenticated(l *login, why error) {
	if s.login.Load() == l {
		s.conn.logCloseReason(fmt.Errorf("role %q is no longer signed in: %w", l.currentIdentity().Name(), why))
		s.conn.close()
	}
}

// refresh takes the credentials of an AUTH_RESPONSE.
func (s *session) refresh(command *pb.Challenge) error {
	former := s.login.Load()
	l, err := s.authenticate(former.credentials, command.GetCredentials().GetSecret())
	if err != nil {
		return fmt.Errorf("role %q could not refresh its credentials: %w", former.currentIdentity().Name(), err)
	}
	if !l.currentIdentity().Same(former.currentIdentity()) {
		return fmt.Errorf("role %q refreshed its credentials with another's", former.currentIdentity().Name())
	}
	s.start(l)
	return nil
}

// recheckCredentials closes the connection if its credentials no longer count: a key, a
// password or a tenant's issuer has gone. Expiry has its own timer. It reports whether the client's permissions may
// have changed.
func (s *session) recheckCredentials(ctx context.Context) (changed bool) {
	l := s.login.Load()
	former := l.currentIdentity()
	who, err := s.server.options.Auth.Authenticate(ctx, l.credentials, s.server.options.Catalog.Issuers)
	switch {
	case errors.Is(err, auth.ErrExpired):
	case err != nil:
		s.closeUnauthenticated(l, err)
	case !who.Same(former):
		s.closeUnauthenticated(l, errors.New("its credentials now stand for another"))
	case !reflect.DeepEqual(who, former):
		// If two checks overlap, the older may have ended last. The next mends that.
		l.identity.Store(&who)
		return true
	}
	return false
}

// checkPermission uses this node's cached catalog. It does no I/O, so it may be called with a table's lock held.
func (s *session) checkPermission(p requiredPermission) error {
	who := s.identity()
	if p.invalid != nil || p.granted != nil && p.granted(s.server.options.Catalog, who) {
		return p.invalid
	}
	return errcode.Forbidden.Errorf("role %q may not %s %v", who.Name(), p.verb, p.subject)
}

// authorize refreshes the catalog before it refuses. Clients do not retry after a refusal, and the grant may just have
// been made through another node.
func (s *session) authorize(ctx context.Context, p requiredPermission) error {
	if err := s.checkPermission(p); err == nil || p.invalid != nil {
		return err
	}
	if err := s.server.options.Catalog.Refresh(ctx); err != nil {
		return err
	}
	err := s.checkPermission(p)
	if tenant := p.topic.Namespace.Tenant; err != nil && s.server.options.Auth.RevealsMissingTenants() {
		if _, exists := s.server.options.Catalog.Tenants.Get(tenant); !exists {
			return errcode.NotFound.Errorf("tenant %s does not exist", tenant)
		}
	}
	return err
}

// requiredPermission is what a command needs of its client. It reads only names, never
// whether they exist, so a refusal tells nothing about another tenant. The zero
// value is refused to everybody.
type requiredPermission struct {
	granted func(*policy.Catalog, auth.Identity) bool
	topic   names.Topic // of a namespace, only that is set
	verb    string
	subject fmt.Stringer
	invalid error // set if the name does not parse; it is returned in place of a refusal
}

func mayList(namespace string) requiredPermission {
	name, err := names.ParseNamespace(namespace)
	granted := func(c *policy.Catalog, who auth.Identity) bool { return c.Permissions.MayList(who, name) }
	return requiredPermission{granted, names.Topic{Namespace: name}, "list the topics of", name, errcode.InvalidTopicName.Wrap(err)}
}

func mayLookUp(topic string) requiredPermission {
	return may(topic, "produce to or consume from", policy.Produce, policy.Consume)
}

func mayProduce(topic string) requiredPermission { return may(topic, "produce to", policy.Produce) }

func may(topic, verb string, anyOf ...policy.Action) requiredPermission {
	name, err := parseTopic(topic)
	return requiredPermission{func(c *policy.Catalog, who auth.Identity) bool { return c.Permissions.May(who, name, anyOf...) }, name, verb, name, err}
}

func maySubscribe(topic, subscription string) requiredPermission {
	name, err := parseTopic(topic)
	granted := func(c *policy.Catalog, who auth.Identity) bool {
		return c.Permissions.MaySubscribe(who, name, subscription)
	}
	return requiredPermission{granted, name, fmt.Sprintf("consume as subscription %.200q from", subscription), name, err}
}

// watchPermissions applies changes of grants and credentials to the clients that are already connected.
func (s *Server) watchPermissions() {
	// Revocations must not queue behind an issuer whose keys are being fetched.
	impatient, cancel := context.WithCancel(context.Background())
	cancel()
	s.tasks.OnStop(s.options.Catalog.Watch(func(policy.Change) {
		for _, c := range s.signedIn() {
			changed := c.session.identity().Within != nil && c.session.recheckCredentials(impatient)
			if changed || !c.session.identity().Superuser {
				c.recheckPermissions()
			}
		}
	}))
	s.tasks.Every(s.options.KeepAlive, func(ctx context.Context) {
		for _, c := range s.signedIn() {
			if c.session.recheckCredentials(ctx) {
				c.recheckPermissions()
			}
		}
	})
}

func (s *Server) signedIn() []*client {
	return slices.DeleteFunc(s.connected(), func(c *client) bool { return c.session.login.Load() == nil })
}

// transactionCoordinatorTopic is the topic that a client with transactions asks for first.
const transactionCoordinatorTopic = "persistent://pulsar/system/transaction_coordinator_assign"

func parseTopic(name string) (names.Topic, error) {
	if name == transactionCoordinatorTopic {
		return names.Topic{}, errTransactions
	}
	parsed, err := names.ParseTopic(name)
	return parsed, errcode.InvalidTopicName.Wrap(err)
}
