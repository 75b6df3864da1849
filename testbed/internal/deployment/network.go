package deployment

import (
	"bufio"
	"bytes"
	"io"
	"net"
	"net/textproto"
	"slices"
	"strings"
	"time"

	"github.com/geminga-mq/geminga/testbed/internal/ports"
	"github.com/geminga-mq/geminga/testbed/internal/proxy"
)

// maxOpening bounds what is read of a connection to find its sender.
const maxOpening = 16 << 10

// route is an ordered pair of nodes.
type route struct{ from, to *node }

// network is everything that lies between the nodes.
//
// A node is told its own address for each node of another region, so the port that it dials says
// who it is. Within a region a node has one address for all, and its callers name themselves.
type network struct {
	gates   map[route]*proxy.Gate // for the bytes that flow that way, whoever dialled
	geo     map[route]string      // the address at which from dials to
	proxies []*proxy.Proxy
}

func (w *network) connect(nodes []*node, rtt time.Duration, bandwidth proxy.Bandwidth) error {
	w.gates, w.geo = map[route]*proxy.Gate{}, map[route]string{}
	bottlenecks := map[[2]string]*proxy.Bottleneck{} // all nodes of a region share its link to another
	for _, to := range nodes {
		for _, from := range nodes {
			way := [2]string{from.region, to.region}
			if from.region != to.region && bottlenecks[way] == nil {
				bottlenecks[way] = proxy.NewBottleneck(bandwidth)
			}
			w.gates[route{from, to}] = &proxy.Gate{Bottleneck: bottlenecks[way]}
		}
	}
	for _, to := range nodes {
		w.proxies = append(w.proxies, proxy.Start(to.block.Listener(), ports.Address(to.ports.node), 0, w.bySender(nodes, to)))
		for _, from := range nodes {
			if from.region == to.region {
				continue
			}
			listener, err := net.Listen("tcp", ports.Address(0))
			if err != nil {
				return err
			}
			p := proxy.Start(listener, ports.Address(to.ports.geo), rtt, proxy.Fixed(w.link(from, to)))
			w.proxies, w.geo[route{from, to}] = append(w.proxies, p), p.Address()
		}
	}
	return nil
}

func (w *network) link(caller, callee *node) proxy.Link {
	return proxy.Link{Out: w.gates[route{caller, callee}], Back: w.gates[route{callee, caller}]}
}

func (w *network) geoAddress(from, to *node) string {
	if address, ok := w.geo[route{from, to}]; ok {
		return address
	}
	return ports.Address(to.ports.geo)
}

func (w *network) bySender(nodes []*node, to *node) proxy.Router {
	return func(caller io.Reader) (proxy.Link, []byte, error) {
		var opening bytes.Buffer
		sender, isHTTP, err := readSender(io.TeeReader(io.LimitReader(caller, maxOpening), &opening))
		for _, from := range nodes {
			if sender == from.name || sender == "http://"+from.advertised() {
				return w.link(from, to), opening.Bytes(), err
			}
		}
		// etcd's probes name no sender, and no cut stops them. Kept open, their connection could go on to carry Raft.
		forward := opening.Bytes()
		if isHTTP {
			forward = slices.Insert(forward, bytes.IndexByte(forward, '\n')+1, []byte("Connection: close\r\n")...)
		}
		return w.link(to, to), forward, err
	}
}

// readSender returns the node's name from a greeting, or its URL from a request between etcd's members.
func readSender(opening io.Reader) (sender string, isHTTP bool, err error) {
	lines := textproto.NewReader(bufio.NewReader(opening))
	first, err := lines.ReadLine()
	switch words := strings.Fields(first); {
	case len(words) >= 4 && strings.HasPrefix(words[0], "GEMINGA/"):
		return words[3], false, nil
	case len(words) == 3 && strings.HasPrefix(words[2], "HTTP/"):
		header, err := lines.ReadMIMEHeader()
		return header.Get("X-PeerURLs"), true, err
	}
	return "", false, err
}

// cut stops the bytes that flow from some nodes to others.
func (w *network) cut(senders, receivers []*node) {
	for _, from := range senders {
		for _, to := range receivers {
			w.gates[route{from, to}].Shut()
		}
	}
}

func (w *network) heal() {
	for _, gate := range w.gates {
		gate.Open()
	}
}

// joins reports whether bytes pass both ways.
func (w *network) joins(a, b *node) bool {
	link := w.link(a, b)
	return link.Out.IsOpen() && link.Back.IsOpen()
}

func (w *network) close() {
	for _, p := range w.proxies {
		p.Close()
	}
}
