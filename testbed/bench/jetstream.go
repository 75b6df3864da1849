package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/geminga-mq/geminga/testbed/internal/load"
	"github.com/geminga-mq/geminga/testbed/internal/ports"
	"github.com/geminga-mq/geminga/testbed/internal/proxy"
)

const pullWindow = 10_000

func installNATS(ctx context.Context, o options) (binary, build string, err error) {
	if binary, err = buildGo(ctx, o, "nats-server", "github.com/nats-io/nats-server/v2"); err == nil {
		build, err = output(ctx, binary, "--version")
	}
	return binary, strings.ReplaceAll(build, ":", ""), err
}

// natsServer is stock servers with file storage. A topic is a stream. Each further region is a leaf node with a JetStream
// domain of its own, which mirrors the streams.
type natsServer struct {
	peerNodes
	binary  string
	shape   shape
	links   []*proxy.Proxy
	clients []jetstream.JetStream // one for each node
}

func natsStarter(synced bool) func(context.Context, string, string, shape) (server, error) {
	return func(ctx context.Context, binary, dir string, s shape) (_ server, err error) {
		n := &natsServer{binary: binary, shape: s}
		n.peerNodes, err = newPeerNodes(dir, s.regions*s.nodes)
		if err != nil {
			return nil, err
		}
		if err = n.configure(synced); err == nil {
			err = n.start(ctx)
		}
		if err != nil {
			n.close()
			return nil, err
		}
		return n, nil
	}
}

func (n *natsServer) configure(synced bool) error {
	var routes []string
	for _, node := range n.peerNodes {
		routes = append(routes, fmt.Sprintf("%q", "nats://"+node.address(1)))
	}
	for i, node := range n.peerNodes {
		store, joining := fmt.Sprintf("store_dir: %q", node.path("data")), ""
		if synced {
			store += ", sync_interval: always"
		}
		if n.shape.regions > 1 {
			store += ", domain: " + regionNames[i]
		}
		// Leaf nodes compress by default, which on random bytes only costs time.
		switch {
		case n.shape.nodes > 1:
			joining = fmt.Sprintf("cluster {name: bench, listen: %q, routes: [%s]}", node.address(1), strings.Join(routes, ", "))
		case n.shape.regions > 1 && i == 0:
			joining = fmt.Sprintf("leafnodes {listen: %q, no_advertise: true, compression: off}", node.address(1))
		case n.shape.regions > 1:
			listener, err := net.Listen("tcp", ports.Address(0))
			if err != nil {
				return err
			}
			link := proxy.Start(listener, n.peerNodes[0].address(1), n.shape.rtt, proxy.Fixed(proxy.Link{Out: new(proxy.Gate), Back: new(proxy.Gate)}))
			n.links = append(n.links, link)
			joining = fmt.Sprintf("leafnodes {remotes: [{url: %q, compression: off}]}", "nats://"+link.Address())
		}
		if _, err := node.configure(fmt.Sprint("server_name: n", i), fmt.Sprintf("listen: %q", node.address(0)), "jetstream {"+store+"}", joining); err != nil {
			return err
		}
	}
	return nil
}

func (n *natsServer) start(ctx context.Context) error {
	for i, node := range n.peerNodes {
		if err := node.start(n.binary, "--config", node.path("server.conf")); err != nil {
			return err
		}
		if err := n.peerNodes[i : i+1].awaitListening(ctx); err != nil {
			return err
		}
		conn, err := nats.Connect(node.address(0), nats.NoReconnect(), nats.Timeout(patience))
		if err != nil {
			return err
		}
		client, err := jetstream.New(conn, jetstream.WithDefaultTimeout(patience))
		if err != nil {
			conn.Close()
			return err
		}
		n.clients = append(n.clients, client)
	}
	ready := n.last()
	if n.shape.regions > 1 {
		var err error
		if ready, err = jetstream.NewWithDomain(ready.Conn(), regionNames[0]); err != nil {
			return err
		}
	}
	return until(ctx, func() error {
		ctx, cancel := context.WithTimeout(ctx, time.Second) // a cluster with no leader does not answer
		defer cancel()
		_, err := ready.AccountInfo(ctx)
		return err
	})
}

func (n *natsServer) first() jetstream.JetStream { return n.clients[0] }
func (n *natsServer) last() jetstream.JetStream  { return n.clients[len(n.clients)-1] }

func (n *natsServer) create(ctx context.Context, topics []string) error {
	return load.Each(len(topics), func(i int) error {
		err := until(ctx, func() error { // a new cluster may not yet know all its members
			_, err := n.first().CreateStream(ctx, jetstream.StreamConfig{
				Name: topics[i], Storage: jetstream.FileStorage, Replicas: n.shape.nodes, AllowAtomicPublish: true, AllowBatchPublish: true,
			})
			return err
		})
		if err != nil {
			return err
		}
		return n.mirror(ctx, topics[i])
	})
}

// mirroring lists a client of each region but the first.
func (n *natsServer) mirroring() []jetstream.JetStream { return n.clients[n.shape.nodes:] }

func (n *natsServer) mirror(ctx context.Context, topic string) error {
	for _, client := range n.mirroring() {
		_, err := client.CreateStream(ctx, jetstream.StreamConfig{
			Name: topic, Storage: jetstream.FileStorage, Mirror: &jetstream.StreamSource{Name: topic, Domain: regionNames[0]},
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// holdBack makes the mirror only at the release. One whose server was down would wait some seconds to try again.
func (n *natsServer) holdBack(ctx context.Context, topic string) (func() error, error) {
	return func() error { return n.mirror(ctx, topic) }, n.last().DeleteStream(ctx, topic)
}

func (n *natsServer) remove(ctx context.Context, topics []string) error {
	return load.Each(len(topics), func(i int) error {
		for _, client := range n.mirroring() {
			if err := client.DeleteStream(ctx, topics[i]); err != nil {
				return err
			}
		}
		return n.first().DeleteStream(ctx, topics[i])
	})
}

// sender talks to the leader of the first stream, which saves its messages a hop.
func (n *natsServer) sender(ctx context.Context, topics []string, how sending) (load.Sender, error) {
	leader := 0
	if n.shape.nodes > 1 {
		stream, err := n.first().Stream(ctx, topics[0])
		if err != nil {
			return nil, err
		}
		leader = slices.IndexFunc(n.clients, func(c jetstream.JetStream) bool {
			return c.Conn().ConnectedServerName() == stream.CachedInfo().Cluster.Leader
		})
		if leader < 0 {
			return nil, errors.New("the stream has no leader")
		}
	}
	return newNATSSender(n.peerNodes[leader].address(0), topics, how)
}

func (n *natsServer) consume(ctx context.Context, topics []string, receive func([]byte), fail func(error)) (func(), error) {
	handle := func(message jetstream.Msg) {
		if err := message.Ack(); err != nil {
			fail(err)
		}
		receive(message.Data())
	}
	all := make([]jetstream.ConsumeContext, len(topics))
	stop := func() {
		for _, consuming := range all {
			if consuming != nil {
				consuming.Stop()
				<-consuming.Closed()
			}
		}
	}
	err := load.Each(len(topics), func(i int) error {
		consumer, err := n.last().CreateOrUpdateConsumer(ctx, topics[i], jetstream.ConsumerConfig{
			Durable: load.Subscription, AckPolicy: jetstream.AckExplicitPolicy, MaxAckPending: -1, AckWait: trialTimeout,
		})
		if err == nil {
			all[i], err = consumer.Consume(handle, jetstream.PullMaxMessages(max(pullWindow/len(topics), 100)))
		}
		return err
	})
	if err != nil {
		stop()
		return nil, err
	}
	return stop, nil
}

func streamLength(ctx context.Context, client jetstream.JetStream, topic string) (int64, error) {
	stream, err := client.Stream(ctx, topic)
	if err != nil {
		return 0, err
	}
	return int64(stream.CachedInfo().State.Msgs), nil
}

func (n *natsServer) stored(ctx context.Context, topic string) (int64, error) {
	return streamLength(ctx, n.first(), topic)
}

func (n *natsServer) arrived(ctx context.Context, topic string) (int64, error) {
	return streamLength(ctx, n.last(), topic)
}

func (n *natsServer) unacked(ctx context.Context, topic string) (int64, error) {
	consumer, err := n.last().Consumer(ctx, topic, load.Subscription)
	if err != nil {
		return 0, err
	}
	return int64(consumer.CachedInfo().NumPending) + int64(consumer.CachedInfo().NumAckPending), nil
}

func (n *natsServer) disconnect() {
	for _, client := range n.clients {
		client.Conn().Close()
	}
	n.clients = nil
}

func (n *natsServer) restart(ctx context.Context, between func() error) error {
	n.disconnect()
	for _, node := range n.peerNodes {
		if err := node.run.Stop(patience); err != nil {
			return fmt.Errorf("a server did not stop cleanly: %w", err)
		}
	}
	if err := between(); err != nil {
		return err
	}
	return n.start(ctx)
}

func (n *natsServer) close() {
	n.disconnect()
	n.peerNodes.close()
	for _, link := range n.links {
		link.Close()
	}
}
