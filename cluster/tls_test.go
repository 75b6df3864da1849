package cluster_test

import (
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/url"
	"strings"
	"sync"
	"testing"

	"go.etcd.io/etcd/server/v3/embed"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3client"
	"go.uber.org/zap"

	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/cluster/regiontest"
	"github.com/geminga-mq/geminga/internal/certs/certstest"
)

func TestASecuredRegionReplacesAWipedMember(t *testing.T) {
	t.Parallel()
	r := regiontest.NewSecuredRegion(t, certstest.NewCA(t).Identity("test"), "", "", "", "")
	r.Stop(1)
	r.Wipe(1)
	must(t, write(t, r.Nodes[3], "kept/one"))
	r.Start(1)
	if kept, err := r.Nodes[1].Store().List(t.Context(), "kept/"); err != nil || len(kept) != 1 {
		t.Fatalf("it came back with %d records: %v", len(kept), err)
	}
}

func TestOnlyALoneMemberCanTurnTLSOn(t *testing.T) {
	t.Parallel()
	identity := certstest.NewCA(t).Identity("test")
	for _, size := range []int{1, 3} {
		options, members := make([]cluster.Options, size), map[string]string{}
		for i := range options {
			self := cluster.Member{Name: regiontest.NodeName(i)}
			listener := listen(t)
			self.Address, members[self.Name] = listener.Addr().String(), listener.Addr().String()
			options[i] = cluster.Options{
				Region: "test", Self: self, Listener: listener, Metadata: cluster.Metadata{Members: members},
				Dir: t.TempDir(), Logger: slog.New(slog.DiscardHandler),
			}
		}
		nodes, errs := make([]*cluster.Node, size), make([]error, size)
		var all sync.WaitGroup
		for i := range nodes {
			all.Go(func() { nodes[i], errs[i] = cluster.Join(t.Context(), options[i]) })
		}
		all.Wait()
		must(t, errors.Join(errs...))
		for _, node := range nodes {
			all.Go(node.Close)
		}
		all.Wait()

		options[0].Identity, options[0].Listener = identity, listen(t)
		node, err := cluster.Join(t.Context(), options[0])
		if err == nil {
			node.Close()
		}
		if refused := strings.Contains(fmt.Sprint(err), "founded without TLS"); refused != (size > 1) || (err != nil && !refused) {
			t.Errorf("one of %d members got %v", size, err)
		}
	}
}

func listen(t *testing.T) net.Listener {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	return listener
}

func TestExternalEtcdWithTLSAndAPassword(t *testing.T) {
	t.Parallel()
	ctx, ca := t.Context(), certstest.NewCA(t)
	files, config := ca.Node("etcd"), embed.NewConfig()
	config.Dir, config.ZapLoggerBuilder = t.TempDir(), embed.NewZapLoggerBuilder(zap.NewNop())
	config.TickMs, config.ElectionMs, config.BcryptCost, config.EnableGRPCGateway = 20, 100, 4, false
	config.ListenPeerUrls, config.ListenClientUrls = nil, []url.URL{{Scheme: "https", Host: "127.0.0.1:0"}}
	config.ClientTLSInfo.CertFile, config.ClientTLSInfo.KeyFile, config.ClientTLSInfo.TrustedCAFile = files.Cert, files.Key, files.CA
	server, err := embed.StartEtcd(config)
	must(t, err)
	defer server.Close()
	<-server.Server.ReadyNotify()
	admin := v3client.New(server.Server)
	defer admin.Close()
	_, added := admin.UserAdd(ctx, "root", "right-password")
	_, granted := admin.UserGrantRole(ctx, "root", "root")
	_, enabled := admin.AuthEnable(ctx)
	must(t, errors.Join(added, granted, enabled))

	join := func(password string) (*cluster.Node, error) {
		listener := listen(t)
		return cluster.Join(ctx, cluster.Options{
			Region: "test", Self: cluster.Member{Name: "one", Address: listener.Addr().String()}, Listener: listener,
			Dir: t.TempDir(), Logger: slog.New(slog.DiscardHandler),
			Metadata: cluster.Metadata{
				URLs: []string{"https://" + server.Clients[0].Addr().String()}, User: "root", Password: password,
				TLS: certstest.Open(t, ca.Client("geminga")).Client("127.0.0.1"),
			},
		})
	}
	if _, err := join("wrong-password"); err == nil || !strings.Contains(err.Error(), `refused user "root"`) || strings.Contains(err.Error(), "wrong-password") {
		t.Errorf("a wrong password gave %v", err)
	}
	node, err := join("right-password")
	must(t, err)
	defer node.Close()
	must(t, write(t, node, "key"))
}
