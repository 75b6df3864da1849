// Package gossip tells a node which others are alive and what they say of
// themselves. It is a hint: a paused node looks dead, and may wake.
package gossip

import (
	"context"
	"fmt"
	"log/slog"
	"net"
	"sync/atomic"
	"time"

	"github.com/hashicorp/memberlist"
	"github.com/klauspost/compress/s2"

	"github.com/geminga-mq/geminga/cluster/internal/port"
	"github.com/geminga-mq/geminga/internal/tasks"
)

// maxFirstCard leaves room for the figures that a node adds later.
const maxFirstCard = memberlist.MetaMaxSize - 128

// Options says who this node is and whom to tell about the others.
type Options struct {
	Port    *port.Port
	Name    string
	Address string
	// Card is what this node says of itself.
	Card []byte
	// OnChange gets a node's latest card, or nil when it has died or left. It must not block.
	OnChange func(name string, card []byte)
	Logger   *slog.Logger
}

// Pool is one node's part in its region's gossip.
type Pool struct {
	list      *memberlist.Memberlist
	transport *transport
	card      atomic.Pointer[[]byte]
	onChange  func(name string, card []byte)
	news      chan struct{}
	tasks     *tasks.Group
}

// Start returns a pool that knows only this node.
func Start(opts Options) (*Pool, error) {
	packed := pack(opts.Card)
	if len(packed) > maxFirstCard {
		return nil, fmt.Errorf("this node's name, rack and addresses take %d bytes, over the %d that gossip carries",
			len(packed), maxFirstCard)
	}
	self, err := net.ResolveTCPAddr("tcp", opts.Address)
	if err != nil {
		return nil, fmt.Errorf("this node's address: %w", err)
	}
	p := &Pool{transport: newTransport(opts.Port, self), onChange: opts.OnChange, news: make(chan struct{}, 1), tasks: tasks.NewGroup()}
	p.card.Store(&packed)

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
	config.Transport = p.transport
	config.Delegate = delegate{p}
	config.Events = delegate{p}
	config.Logger = slog.NewLogLogger(opts.Logger.Handler(), slog.LevelDebug)
	if p.list, err = memberlist.Create(config); err != nil {
		_ = p.transport.Shutdown()
		return nil, fmt.Errorf("starting gossip: %w", err)
	}
	p.tasks.Go(func(ctx context.Context) {
		for {
			select {
			case <-p.news:
				_ = p.list.UpdateNode(time.Millisecond) // it would wait to see it sent, and is sent regardless
			case <-ctx.Done():
				return
			}
		}
	})
	return p, nil
}

// Say replaces this node's card. It does not block.
func (p *Pool) Say(card []byte) {
	p.card.Store(new(pack(card)))
	select {
	case p.news <- struct{}{}:
	default:
	}
}

// pack makes a card fit: it names the same long host several times.
func pack(card []byte) []byte { return s2.EncodeBetter(nil, card) }

// unpack looks at the size that a card claims first, since decoding allocates that much.
func unpack(meta []byte) ([]byte, error) {
	const maxCard = 64 << 10
	if size, _ := s2.DecodedLen(meta); size > maxCard {
		return nil, fmt.Errorf("a card claims %d bytes, and the limit is %d", size, maxCard)
	}
	return s2.Decode(nil, meta)
}

// Meet exchanges all that is known with the node at an address.
func (p *Pool) Meet(address string) error {
	_, err := p.list.Join([]string{address})
	return err
}

// Close tells the others that this node is leaving, and stops.
func (p *Pool) Close() {
	p.tasks.Stop()
	_ = p.list.Leave(300 * time.Millisecond) // if they do not hear, they notice
	_ = p.list.Shutdown()
}

// delegate keeps memberlist's callbacks out of Pool's methods.
type delegate struct{ *Pool }

func (d delegate) NodeMeta(int) []byte           { return *d.card.Load() }
func (d delegate) NotifyJoin(n *memberlist.Node) { d.NotifyUpdate(n) }

func (d delegate) NotifyUpdate(n *memberlist.Node) {
	if card, err := unpack(n.Meta); err == nil {
		d.onChange(n.Name, card)
	}
}

func (d delegate) NotifyLeave(n *memberlist.Node) {
	d.transport.hangUp(n.Address(), nil)
	d.onChange(n.Name, nil)
}

func (delegate) NotifyMsg([]byte)                {}
func (delegate) GetBroadcasts(int, int) [][]byte { return nil }
func (delegate) LocalState(bool) []byte          { return nil }
func (delegate) MergeRemoteState([]byte, bool)   {}
