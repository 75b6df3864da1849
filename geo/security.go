package geo

import (
	"crypto/tls"
	"errors"
	"fmt"
	"slices"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"

	"github.com/geminga-mq/geminga/internal/certs"
	"github.com/geminga-mq/geminga/internal/geoaddr"
	"github.com/geminga-mq/geminga/internal/names"
)

// With an identity, a dialler checks that the server's certificate names the region that it meant. The
// server lets the dialler use only the subjects of the region that its certificate names, and the
// receiver takes only envelopes that agree with their subject, from regions of the catalog.

type authenticator struct{ links *Links }

func (g authenticator) Check(client server.ClientAuthentication) bool {
	state := client.GetTLSConnectionState()
	if state == nil {
		address := client.RemoteAddress()
		return address != nil && address.Network() == "pipe" // this process itself
	}
	if len(state.PeerCertificates) == 0 {
		return false
	}
	from, err := certs.RegionOf(state.PeerCertificates[0]) // the handshake has verified it
	if err != nil || names.Check("region", from) != nil {
		return false
	}
	here := g.links.self.Region
	publish := []string{helloSubject(here, from)} // even an unknown region may ask, to be told why not
	if g.links.inCatalog(from) {
		publish = append(publish, nodeSubject(Address{here, wildcard}, from))
	}
	client.RegisterUser(&server.User{Username: from, Permissions: &server.Permissions{
		Publish:   &server.SubjectPermission{Allow: publish},
		Subscribe: &server.SubjectPermission{Allow: []string{replyPrefix(here, from) + ".>"}},
	}})
	return true
}

func (l *Links) inCatalog(region string) bool {
	if region == l.self.Region || l.link(region) != nil {
		return true
	}
	_, listed := l.catalog.Regions.Get(region) // the links follow it a moment later
	return listed
}

// rejects reports whether a region is refused. Without TLS a name proves nothing, so an unknown region is let in, and
// may add itself to the catalog.
func (l *Links) rejects(region string) bool { return l.options.Identity != nil && !l.inCatalog(region) }

// securityOption says how a link checks the server at an address, and proves itself to it.
func (lnk *link) securityOption(address geoaddr.Address) nats.Option {
	l := lnk.owner
	own := lnk.region == l.self.Region
	switch {
	case own && l.server != nil:
		return nil
	case own, address.IsURL() && slices.Contains(l.dial[lnk.region], address):
		return l.externalSecurityOption(address)
	case l.options.Identity != nil:
		// This holds for a URL from the catalog too. Other regions write to that, so it cannot vouch for a server.
		return nats.Secure(l.options.Identity.ClientConfig(lnk.region))
	}
	return nil
}

// externalSecurityOption is for the servers that this node's own configuration names.
func (l *Links) externalSecurityOption(servers ...geoaddr.Address) nats.Option {
	return func(o *nats.Options) error {
		if l.options.ExternalTLS != nil && slices.ContainsFunc(servers, geoaddr.Address.IsTLS) {
			var hosts []string
			for _, address := range servers {
				hosts = append(hosts, address.Host())
			}
			o.Secure, o.TLSConfig = true, l.options.ExternalTLS.Client(hosts...)
		}
		if l.options.CredentialsFile == "" {
			return nil
		}
		return nats.UserCredentials(l.options.CredentialsFile)(o)
	}
}

// asTLSRefusal turns a failure to connect into a refusal if it is a matter of certificates.
func asTLSRefusal(err error) error {
	switch why := certs.Refusal(err); {
	case why != nil:
		return refusedError{why}
	case errors.Is(err, nats.ErrSecureConnWanted):
		return refusedError{errors.New("it does not use TLS, and this node does")}
	case errors.As(err, new(*tls.CertificateVerificationError)):
		return refusedError{fmt.Errorf("it requires TLS, and this node is given no CA for it: %w", err)}
	}
	return err
}

func (s *session) rejectedError() error {
	return refusedError{fmt.Errorf("region %s does not have region %s in its catalog: an admin of %[1]s must add it",
		s.link.region, s.link.owner.self.Region)}
}
