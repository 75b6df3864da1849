package binary

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"maps"
	"sync/atomic"
	"time"

	"github.com/geminga-mq/geminga/internal/auth"
	"github.com/geminga-mq/geminga/internal/wire"
	"github.com/geminga-mq/geminga/internal/wire/pb"
)

// Who a client is: the credentials of CONNECT, and AUTH_CHALLENGE and
// AUTH_RESPONSE, which replace them when they expire.

// refreshRequest is the challenge that makes a client ask its provider for new credentials.
const refreshRequest = "PulsarAuthRefresh"

// session lasts as long as one set of credentials.
type session struct {
	credentials auth.Credentials
	identity    atomic.Pointer[auth.Identity] // replaced when the tenants whose issuers vouch for it change
}

func (s *session) currentIdentity() auth.Identity { return *s.identity.Load() }

func unauthenticated(err error) error {
	if errors.Is(err, auth.ErrUnavailable) {
		return err // clients try again
	}
	return &protocolError{pb.Code_AUTHENTICATION_ERROR, err.Error()}
}

// tls returns nil for a plain connection.
func (c *conn) tls() *tls.ConnectionState {
	if secure, ok := c.socket.(*tls.Conn); ok {
		return new(secure.ConnectionState())
	}
	return nil
}

// authTimeout is how long a client has to present credentials.
func (c *conn) authTimeout() time.Duration {
	return min(handshakeTimeout, 2*c.server.options.KeepAlive)
}

func (c *conn) authenticateConnect(command *pb.Connect) (*session, error) {
	if r, ok := c.socket.(*relayedConn); ok {
		r.commonName, command.OnBehalfOf = command.GetOnBehalfOf(), nil
	}
	// Every client of the proxy would get the proxy's own permissions.
	if command.GetOnBehalfOf() != "" && c.server.options.Auth != nil {
		return nil, unauthenticated(errors.New("a proxy cannot act for another role here: let clients connect directly"))
	}
	return c.authenticate(command.GetMethod(), command.GetSecret())
}

func (c *conn) authenticate(method string, secret []byte) (*session, error) {
	ctx, cancel := context.WithTimeout(c.ctx, handshakeTimeout)
	defer cancel()
	credentials := auth.Credentials{Method: method, Secret: auth.Secret(secret), CertificateName: c.commonName()}
	who, err := c.server.options.Auth.Authenticate(ctx, credentials, c.server.issuers)
	if err != nil {
		return nil, unauthenticated(err)
	}
	s := &session{credentials: credentials}
	s.identity.Store(&who)
	return s, nil
}

// startSession makes a session the connection's own, until it expires.
func (c *conn) startSession(s *session) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.session.Store(s)
	if c.expiry != nil {
		c.expiry.Stop()
	}
	if !s.currentIdentity().Expires.IsZero() {
		c.expiry = time.AfterFunc(time.Until(s.currentIdentity().Expires), func() { c.challenge(s) })
	}
}

// challenge asks for new credentials, and closes the connection unless they come in time.
func (c *conn) challenge(expired *session) {
	if !c.supportsAuthRefresh {
		c.closeUnauthenticated(expired, auth.ErrExpired)
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.session.Load() != expired || c.ctx.Err() != nil {
		return
	}
	c.out.send(pb.Kind_AUTH_CHALLENGE, &pb.Challenge{
		Credentials: &pb.Challenge_Credentials{Method: &expired.credentials.Method, Secret: []byte(refreshRequest)},
		Protocol:    &c.protocol,
	})
	c.expiry = time.AfterFunc(c.authTimeout(), func() { c.closeUnauthenticated(expired, auth.ErrExpired) })
}

// closeUnauthenticated closes the connection, unless the session has been replaced meanwhile.
func (c *conn) closeUnauthenticated(s *session, why error) {
	if c.session.Load() == s {
		c.logCloseReason(fmt.Errorf("role %q is no longer signed in: %w", s.currentIdentity().Name(), why))
		c.close()
	}
}

func (c *conn) handleAuthResponse(frame wire.Frame) error {
	var command pb.Challenge
	if err := frame.Decode(&command); err != nil {
		return err
	}
	former := c.session.Load()
	s, err := c.authenticate(former.credentials.Method, command.GetCredentials().GetSecret())
	if err != nil {
		return fmt.Errorf("role %q could not refresh its credentials: %w", former.currentIdentity().Name(), err)
	}
	if !s.currentIdentity().Same(former.currentIdentity()) {
		return fmt.Errorf("role %q refreshed its credentials with another's", former.currentIdentity().Name())
	}
	c.startSession(s)
	c.recheckPermissions()
	return nil
}

// recheckCredentials closes the connection if its credentials no longer count: a key, a
// password or a tenant's issuer has gone. Expiry has its own timer.
func (c *conn) recheckCredentials(ctx context.Context, s *session) {
	former := s.currentIdentity()
	who, err := c.server.options.Auth.Authenticate(ctx, s.credentials, c.server.issuers)
	switch {
	case errors.Is(err, auth.ErrExpired):
	case err != nil:
		c.closeUnauthenticated(s, err)
	case !who.Same(former):
		c.closeUnauthenticated(s, errors.New("its credentials now stand for another"))
	case !maps.Equal(who.Within, former.Within):
		// If two checks overlap, the older may have ended last. The next mends that.
		s.identity.Store(&who)
		c.recheckPermissions()
	}
}
