// Package gossip tells a node which others are alive and what they say of themselves. It is a hint: a paused node looks
// dead, and may wake.
//
// [Pool] runs memberlist over the node's own port. What a node says of itself is its meta, as memberlist calls it,
// which this package does not interpret.
package gossip

import (
	"context"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"slices"
	"sync/atomic"
	"time"

	"github.com/hashicorp/memberlist"
	"github.com/klauspost/compress/s2"
	"golang.org/x/time/rate"

	"github.com/geminga-mq/geminga/cluster/internal/port"
	"github.com/geminga-mq/geminga/internal/tasks"
)

// maxInitialMeta leaves room for the figures that a node adds later.
const maxInitialMeta = memberlist.MetaMaxSize - 128

type Options struct {
	Port    *port.Port
	Name    string
	Address string
	// Lookup resolves the host of Address; DNS does if it is nil. It gives an address or an error.
	Lookup func(ctx context.Context, network, host string) ([]netip.Addr, error)
	Meta   []byte
	// OnChange gets a node's latest meta, or nil when it has died or left. It must not block.
	OnChange func(name string, meta []byte)
	Logger   *slog.Logger
}

type Pool struct {
	opts        Options
	list        atomic.Pointer[memberlist.Memberlist] // replaced when this node's address changes
	left        *memberlist.Memberlist                // which panics if it is left again
	meta        atomic.Pointer[[]byte]
	metaChanged chan struct{}
	tasks       *tasks.Group
}

// Start returns a pool that knows only this node. It waits for the node's own name to resolve.
func Start(ctx context.Context, opts Options) (*Pool, error) {
	compressed := compress(opts.Meta)
	if len(compressed) > maxInitialMeta {
		return nil, fmt.Errorf("this node's name, rack and addresses take %d bytes, over the %d that gossip carries",
			len(compressed), maxInitialMeta)
	}
	if opts.Lookup == nil {
		opts.Lookup = net.DefaultResolver.LookupNetIP
	}
	self, err := opts.awaitAddress(ctx)
	if err != nil {
		return nil, err
	}
	p := &Pool{opts: opts, metaChanged: make(chan struct{}, 1), tasks: tasks.NewGroup()}
	p.meta.Store(&compressed)
	if err := p.listen(self); err != nil {
		return nil, err
	}
	p.tasks.OnSignal(p.metaChanged, func(context.Context) {
		_ = p.list.Load().UpdateNode(time.Millisecond) // it would wait to see it sent, and is sent regardless
	})
	p.tasks.Every(lookupInterval, func(ctx context.Context) {
		if now, err := opts.resolve(ctx, self); err == nil && now != self && p.move(now) {
			self = now
		}
	})
	return p, nil
}

// move starts afresh at another address, which memberlist cannot change. The others are reported as gone until they are met again.
func (p *Pool) move(address netip.AddrPort) (moved bool) {
	p.opts.Logger.Info("this node's name has a new address", "address", address)
	members := p.list.Load().Members()
	p.leave()
	if err := p.listen(address); err != nil {
		p.opts.Logger.Error("this node is out of its region's gossip", "error", err)
		return false
	}
	for _, member := range members {
		p.opts.OnChange(member.Name, nil)
	}
	tasks.Signal(p.metaChanged) // the meta may have changed meanwhile
	return true
}

func (p *Pool) listen(self netip.AddrPort) error {
	opts, transport := p.opts, newTransport(p.opts.Port, net.TCPAddrFromAddrPort(self))
	// These timings notice a dead node in about a second; the defaults take five to seven.
	config := memberlist.DefaultLANConfig()
	config.ProbeInterval = 200 * time.Millisecond
	config.ProbeTimeout = 100 * time.Millisecond
	config.GossipInterval = 50 * time.Millisecond
	config.SuspicionMaxTimeoutMult = 2
	config.AwarenessMaxMultiplier = 4
	config.TCPTimeout = time.Second
	config.DeadNodeReclaimTime = time.Millisecond // a node may come back at another address
	config.Name = opts.Name
	config.Transport = transport
	config.Delegate = delegate{p, transport}
	config.Events = delegate{p, transport}
	config.Logger = slog.NewLogLogger(opts.Logger.Handler(), slog.LevelDebug)
	list, err := memberlist.Create(config)
	if err != nil {
		_ = transport.Shutdown()
		return fmt.Errorf("starting gossip: %w", err)
	}
	p.list.Store(list)
	return nil
}

// SetMeta replaces what this node says of itself. It does not block.
func (p *Pool) SetMeta(encoded []byte) {
	p.meta.Store(new(compress(encoded)))
	tasks.Signal(p.metaChanged)
}

// compress makes a meta fit memberlist's limit: it names the same long host several times.
func compress(encoded []byte) []byte { return s2.EncodeBetter(nil, encoded) }

// decompress first checks the size that the data claims, since decoding allocates that much.
func decompress(meta []byte) ([]byte, error) {
	const maxMeta = 64 << 10
	if size, _ := s2.DecodedLen(meta); size > maxMeta {
		return nil, fmt.Errorf("a card claims %d bytes, and the limit is %d", size, maxMeta)
	}
	return s2.Decode(nil, meta)
}

// Join exchanges all that is known with the node at an address.
func (p *Pool) Join(address string) error {
	_, err := p.list.Load().Join([]string{address})
	return err
}

// Close tells the others that this node is leaving, and stops.
func (p *Pool) Close() {
	p.tasks.Stop()
	p.leave()
}

func (p *Pool) leave() {
	if list := p.list.Load(); list != p.left {
		_ = list.Leave(300 * time.Millisecond) // if they do not hear, they notice
		_ = list.Shutdown()
		p.left = list
	}
}

// delegate keeps memberlist's callbacks out of Pool's methods.
type delegate struct {
	*Pool
	transport *transport
}

func (d delegate) NodeMeta(int) []byte           { return *d.meta.Load() }
func (d delegate) NotifyJoin(n *memberlist.Node) { d.NotifyUpdate(n) }

func (d delegate) NotifyUpdate(n *memberlist.Node) {
	if encoded, err := decompress(n.Meta); err == nil {
		d.opts.OnChange(n.Name, encoded)
	}
}

func (d delegate) NotifyLeave(n *memberlist.Node) {
	d.transport.disconnect(n.Address(), nil)
	d.opts.OnChange(n.Name, nil)
}

func (delegate) NotifyMsg([]byte)                {}
func (delegate) GetBroadcasts(int, int) [][]byte { return nil }
func (delegate) LocalState(bool) []byte          { return nil }
func (delegate) MergeRemoteState([]byte, bool)   {}

// memberlist knows a node by its IP address. When a pod starts, its name may have no DNS record yet, or still that of
// the pod before it.
const (
	lookupInterval   = 2 * time.Second
	lookupTimeout    = 5 * time.Second
	firstLookupPause = 200 * time.Millisecond
	warnInterval     = 5 * time.Second
)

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
	found, err := o.Lookup(ctx, "ip", host)
	if err != nil {
		return current, err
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
