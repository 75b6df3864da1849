package node

import (
	"cmp"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"syscall"

	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/clientport"
	"github.com/geminga-mq/geminga/internal/config"
)

// ports are opened before anything else starts, so that one in use is reported
// at once, and clients that come early wait instead of being refused.
// One that is switched off is nil.
type ports struct {
	pulsar, pulsarTLS, http, https, node net.Listener
	// shared has the ports that serve both protocols, or is nil: those of named listeners, and with
	// broker.singleAddress the first four, which are then nil here.
	shared *clientport.Mux
}

// listen also gives self what others dial for each port: the advertised address, or else the host as it was written and
// the port that it got.
func listen(cfg config.Config, clients *tls.Config, self *cluster.Member) (_ *ports, err error) {
	p := &ports{}
	defer func() {
		if err != nil {
			p.close()
		}
	}()
	for _, port := range []struct {
		listener                             *net.Listener
		url                                  *string
		setting, scheme, address, advertised string
		tls                                  *tls.Config
	}{
		{&p.pulsar, &self.Pulsar, "listen.pulsar", "pulsar://", cfg.Listen.Pulsar, cfg.Advertise.Pulsar, nil},
		{&p.pulsarTLS, &self.PulsarTLS, "listen.pulsarTLS", "pulsar+ssl://", cfg.Listen.PulsarTLS, cfg.Advertise.PulsarTLS, clients},
		{&p.http, &self.HTTP, "listen.http", "http://", cfg.Listen.HTTP, cfg.Advertise.HTTP, nil},
		{&p.https, &self.HTTPS, "listen.https", "https://", cfg.Listen.HTTPS, cfg.Advertise.HTTPS, clients},
		{&p.node, &self.Address, "listen.node", "", cfg.Listen.Node, cfg.Advertise.Node, nil},
	} {
		if port.address == "" {
			continue
		}
		listener, err := openPort(port.address, port.setting)
		if err != nil {
			return nil, err
		}
		host, _, _ := net.SplitHostPort(port.address)
		_, number, _ := net.SplitHostPort(listener.Addr().String())
		*port.url = port.scheme + cmp.Or(port.advertised, net.JoinHostPort(host, number))
		switch {
		case cfg.Broker.SingleAddress && self.Broker && port.listener != &p.node:
			p.share(listener, "", port.tls)
		case port.tls != nil:
			*port.listener = tls.NewListener(listener, port.tls)
		default:
			*port.listener = listener
		}
	}
	for _, named := range cfg.ListenersOf(cfg.Self()) {
		if named.Listen == "" {
			continue
		}
		listener, err := openPort(named.Listen, "listener "+named.Name)
		if err != nil {
			return nil, err
		}
		if named.HasTLS() {
			p.share(listener, named.Name, clients)
		} else {
			p.share(listener, named.Name, nil)
		}
	}
	return p, nil
}

func openPort(address, setting string) (net.Listener, error) {
	listener, err := net.Listen("tcp", address)
	if errors.Is(err, syscall.EADDRINUSE) {
		return nil, fmt.Errorf("the port %s (%s) is already in use; stop what is using it, or choose another", address, setting)
	} else if err != nil {
		return nil, fmt.Errorf("%s: %w", setting, err)
	}
	return listener, nil
}

func (p *ports) share(port net.Listener, listener string, config *tls.Config) {
	if p.shared == nil {
		p.shared = clientport.NewMux()
	}
	p.shared.Add(port, listener, config)
}

// sharedListeners returns the connections of each protocol that come to the shared ports, or nil.
func (p *ports) sharedListeners() (pulsar, http net.Listener) {
	if p.shared == nil {
		return nil, nil
	}
	return p.shared.Pulsar(), p.shared.HTTP()
}

// close is harmless for a listener that its part has closed already.
func (p *ports) close() {
	for _, listener := range []net.Listener{p.pulsar, p.pulsarTLS, p.http, p.https, p.node} {
		if listener != nil {
			_ = listener.Close()
		}
	}
	if p.shared != nil {
		p.shared.Close()
	}
}

// namedListeners returns the URL of each of this node's named listeners, and the names of those with a single address.
// The default listener's name is empty.
func namedListeners(cfg config.Config) (urls map[string]string, single []string) {
	urls = map[string]string{}
	if cfg.Broker.SingleAddress {
		single = []string{""}
	}
	for _, listener := range cfg.ListenersOf(cfg.Self()) {
		urls[listener.Name] = listener.Advertise
		if listener.SingleAddress {
			single = append(single, listener.Name)
		}
	}
	return urls, single
}
