package etcd

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"

	"github.com/geminga-mq/geminga/cluster/internal/port"
	"github.com/geminga-mq/geminga/internal/tasks"
)

// DialMembers returns a client of one service of the members that other nodes embed. It connects in the background.
func DialMembers(p *port.Port, peers []Peer, service string, logger *slog.Logger) (*clientv3.Client, error) {
	urls := make([]string, len(peers))
	for i, peer := range peers {
		urls[i] = "http://" + peer.Address // any TLS is the port's
	}
	return clientv3.New(clientConfig(urls, logger, grpc.WithContextDialer(func(ctx context.Context, address string) (net.Conn, error) {
		return p.Dial(ctx, address, port.AnyNode, service)
	})))
}

// Dial returns a client of an external etcd. It connects in the background, unless it has to log in.
func Dial(ctx context.Context, urls []string, secured *tls.Config, user, password string, logger *slog.Logger) (*clientv3.Client, error) {
	config := clientConfig(urls, logger)
	config.TLS, config.Username, config.Password = secured, user, password
	if user == "" {
		return clientv3.New(config)
	}
	config.DialTimeout = 3 * time.Second
	for {
		client, err := clientv3.New(config)
		if err == nil {
			return client, nil
		}
		if errors.Is(rpctypes.Error(err), rpctypes.ErrAuthFailed) {
			return nil, fmt.Errorf("the external etcd refused user %q: %w", user, err)
		}
		logger.Warn("waiting to log in to the external etcd", "error", err)
		if !tasks.Sleep(ctx, time.Second) {
			return nil, ctx.Err()
		}
	}
}

func clientConfig(urls []string, logger *slog.Logger, options ...grpc.DialOption) clientv3.Config {
	// gRPC would otherwise wait up to two minutes before it tries a member again.
	reconnect := backoff.Config{BaseDelay: 50 * time.Millisecond, Multiplier: 1.6, Jitter: 0.2, MaxDelay: time.Second}
	return clientv3.Config{
		Endpoints:            urls,
		DialKeepAliveTime:    10 * time.Second, // the least that gRPC allows
		DialKeepAliveTimeout: 2 * time.Second,
		DialOptions:          append(options, grpc.WithConnectParams(grpc.ConnectParams{Backoff: reconnect, MinConnectTimeout: 3 * time.Second})),
		Logger:               zapLogger(logger),
	}
}

// AddEndpoints has a client from DialMembers use voters that the region has gained since.
func AddEndpoints(client *clientv3.Client, members []*etcdserverpb.Member) {
	for _, member := range members {
		if url := "http://" + AddressOf(member.PeerURLs[0]); !member.IsLearner && !slices.Contains(client.Endpoints(), url) {
			client.SetEndpoints(append(client.Endpoints(), url)...)
		}
	}
}
