package gossip

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/time/rate"

	"github.com/geminga-mq/geminga/internal/tasks"
)

// memberlist knows a node by its IP address. When a pod starts, its name may have no DNS record yet, or still that of
// the pod before it.
const (
	lookupInterval   = 2 * time.Second
	lookupTimeout    = 5 * time.Second
	firstLookupPause = 200 * time.Millisecond
	warnInterval     = 5 * time.Second
)

// Lookup returns the addresses of a host.
type Lookup func(ctx context.Context, host string) ([]netip.Addr, error)

func lookUpInDNS(ctx context.Context, host string) ([]netip.Addr, error) {
	return net.DefaultResolver.LookupNetIP(ctx, "ip", host)
}

// resolve returns where the others reach this node. It keeps to current for as long as the name has that address.
func (o Options) resolve(ctx context.Context, current netip.AddrPort) (netip.AddrPort, error) {
	if literal, err := netip.ParseAddrPort(o.Address); err == nil {
		return literal, nil
	}
	ctx, cancel := context.WithTimeout(ctx, lookupTimeout)
	defer cancel()
	host, service, err := net.SplitHostPort(o.Address)
	if err != nil {
		return current, err
	}
	port, err := net.DefaultResolver.LookupPort(ctx, "tcp", service)
	if err != nil {
		return current, err
	}
	found, err := o.Lookup(ctx, host)
	if err != nil {
		return current, err
	} else if len(found) == 0 {
		return current, fmt.Errorf("%s has no address", host)
	}
	for i := range found {
		found[i] = found[i].Unmap()
	}
	if slices.Contains(found, current.Addr()) {
		return current, nil
	}
	// A listener that is given a name takes its first IPv4 address too.
	return netip.AddrPortFrom(found[max(0, slices.IndexFunc(found, netip.Addr.Is4))], uint16(port)), nil
}

// awaitAddress waits for this node's name to have a record.
func (o Options) awaitAddress(ctx context.Context) (netip.AddrPort, error) {
	warning := rate.Sometimes{Interval: warnInterval}
	for {
		address, err := o.resolve(ctx, netip.AddrPort{})
		if err == nil {
			return address, nil
		}
		warning.Do(func() {
			o.Logger.Warn("waiting for this node's own name to resolve", "address", o.Address, "error", err)
		})
		if !tasks.Sleep(ctx, firstLookupPause) {
			return address, fmt.Errorf("this node's address: %w", err)
		}
	}
}
