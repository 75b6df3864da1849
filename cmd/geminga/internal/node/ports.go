package node

import (
	"cmp"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"syscall"

	"github.com/geminga-mq/geminga/internal/config"
)

// ports are opened before anything else starts, so that one in use is reported
// at once, and clients that come early wait instead of being refused.
// One that is switched off is nil.
type ports struct{ pulsar, pulsarTLS, http, https, node net.Listener }

func listen(addresses config.Addresses, clients *tls.Config) (*ports, error) {
	p := &ports{}
	for _, port := range []struct {
		listener         *net.Listener
		address, setting string
		tls              *tls.Config
	}{
		{&p.pulsar, addresses.Pulsar, "listen.pulsar", nil},
		{&p.pulsarTLS, addresses.PulsarTLS, "listen.pulsarTLS", clients},
		{&p.http, addresses.HTTP, "listen.http", nil},
		{&p.https, addresses.HTTPS, "listen.https", clients},
		{&p.node, addresses.Node, "listen.node", nil},
	} {
		if port.address == "" {
			continue
		}
		listener, err := net.Listen("tcp", port.address)
		if err == nil {
			*port.listener = listener
			if port.tls != nil {
				*port.listener = tls.NewListener(listener, port.tls)
			}
			continue
		}
		p.close()
		if errors.Is(err, syscall.EADDRINUSE) {
			return nil, fmt.Errorf("the port %s (%s) is already in use; stop what is using it, or choose another", port.address, port.setting)
		}
		return nil, fmt.Errorf("%s: %w", port.setting, err)
	}
	return p, nil
}

// close is harmless for a listener that its part has closed already.
func (p *ports) close() {
	for _, listener := range []net.Listener{p.pulsar, p.pulsarTLS, p.http, p.https, p.node} {
		if listener != nil {
			_ = listener.Close()
		}
	}
}

// advertisedAddress returns what others dial for a listener, if it is on: the advertised address, or else the
// host as it was written and the port that it got.
func advertisedAddress(scheme, advertised, address string, listener net.Listener) string {
	if listener == nil {
		return ""
	}
	host, _, _ := net.SplitHostPort(address)
	_, port, _ := net.SplitHostPort(listener.Addr().String())
	return scheme + cmp.Or(advertised, net.JoinHostPort(host, port))
}
