package geo

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/nats-io/nats-server/v2/server"

	"github.com/geminga-mq/geminga/internal/tasks"
)

const (
	routeService      = "routes"
	routeUser         = "geminga"
	reconcileInterval = 100 * time.Millisecond

	// Servers ping a route four times within this, so silence means a cut or a stalled node. Closing
	// the route then also frees the senders that NATS slows down while a route is full.
	routeTimeout = 2 * time.Second

	// gossipDisabled, in a route's first INFO, keeps a server from telling its other routes of this one.
	gossipDisabled = 1
)

// routes joins the embedded server to those of the region's other brokers.
//
// No server dials, or even knows an address to dial. For each pair of brokers, the first by name opens
// a tunnel through the port between nodes, and each end connects it to its own server's route port,
// as though the other server had dialled that. The port is on loopback, and its secret stays in this process.
type routes struct {
	self   Address
	mesh   membership
	server *embeddedServer
	group  *tasks.Group

	// These are by node: those that are being dialled, and the *deadlineConn of each tunnel.
	dialling, tunnels sync.Map
}

func startRoutes(self Address, mesh membership, server *embeddedServer) *routes {
	r := &routes{self: self, mesh: mesh, server: server, group: tasks.NewGroup()}
	r.group.Accept(mesh.Listen(routeService), r.pipe)
	r.reconcile(r.group.Context())
	r.group.Every(reconcileInterval, r.reconcile)
	return r
}

func (r *routes) close() { r.group.Stop() }

func (r *routes) has(node string) bool {
	_, found := r.tunnels.Load(node)
	return found
}

// reconcile makes the tunnels match the brokers that gossip holds to be alive.
func (r *routes) reconcile(context.Context) {
	brokers := liveBrokers(r.mesh)
	for node, tunnel := range r.tunnels.Range {
		if !slices.Contains(brokers, node.(string)) {
			tunnel.(*deadlineConn).conn.Close()
		}
	}
	for _, node := range brokers {
		if _, busy := r.dialling.Load(node); node > r.self.Node && !busy {
			r.dialling.Store(node, nil)
			r.group.Go(func(ctx context.Context) { r.dial(ctx, node) })
		}
	}
}

func (r *routes) dial(ctx context.Context, node string) {
	defer r.dialling.Delete(node)
	limited, cancel := context.WithTimeout(ctx, routeTimeout)
	defer cancel()
	if tunnel, err := r.mesh.Dial(limited, node, routeService); err == nil {
		r.pipe(ctx, tunnel)
	}
}

// pipe passes bytes between a tunnel and the embedded server, until either ends.
func (r *routes) pipe(ctx context.Context, tunnel net.Conn) {
	defer tunnel.Close()
	local, err := (&net.Dialer{Timeout: routeTimeout}).DialContext(ctx, "tcp", r.server.ClusterAddr().String())
	if err != nil {
		return
	}
	hangUp := func() {
		tunnel.Close()
		local.Close()
	}
	var outward sync.WaitGroup
	defer outward.Wait()
	defer hangUp()
	defer context.AfterFunc(ctx, hangUp)()
	outward.Go(func() {
		defer hangUp()
		_, _ = io.Copy(deadlineConn{tunnel}, local)
	})

	inward := bufio.NewReader(deadlineConn{tunnel})
	node, opening, err := r.rewriteHandshake(inward)
	if err == nil {
		entry := &deadlineConn{tunnel}
		if former, found := r.tunnels.Swap(node, entry); found {
			former.(*deadlineConn).conn.Close() // the node has evidently given it up
		}
		defer r.tunnels.CompareAndDelete(node, entry)
		_, err = io.Copy(deadlineConn{local}, io.MultiReader(bytes.NewReader(opening), inward))
	}
	r.server.log.logger.Debug("a route has closed", "peer", node, "error", err)
}

// rewriteHandshake reads the INFO with which the other server opens, and returns what it would have said had
// it dialled ours.
func (r *routes) rewriteHandshake(from *bufio.Reader) (node string, opening []byte, err error) {
	line, err := from.ReadSlice('\n')
	if err != nil {
		return "", nil, err
	}
	var info server.Info
	if text, ok := bytes.CutPrefix(line, []byte("INFO ")); !ok || json.Unmarshal(text, &info) != nil {
		return "", nil, errors.New("it did not open as a NATS route does")
	}
	info.GossipMode = gossipDisabled
	infoText, infoErr := json.Marshal(info)
	connectText, connectErr := json.Marshal(map[string]any{
		"user": routeUser, "pass": r.server.routeSecret, "echo": true, "verbose": false, "pedantic": false,
		"name": info.ID, "cluster": info.Cluster, "headers": info.Headers, "ln": info.LN, "lnoc": info.LNOC, "lnocu": info.LNOCU,
	})
	opening = fmt.Appendf(nil, "CONNECT %s\r\nINFO %s\r\n", connectText, infoText)
	return strings.TrimPrefix(info.Name, r.self.Region+"/"), opening, errors.Join(infoErr, connectErr)
}

// deadlineConn fails a read or a write that takes longer than routeTimeout.
type deadlineConn struct{ conn net.Conn }

func (c deadlineConn) Read(p []byte) (int, error) {
	_ = c.conn.SetReadDeadline(time.Now().Add(routeTimeout)) // if it is closed, the read says so
	return c.conn.Read(p)
}

func (c deadlineConn) Write(p []byte) (int, error) {
	_ = c.conn.SetWriteDeadline(time.Now().Add(routeTimeout))
	return c.conn.Write(p)
}
