package e2e

import (
	"crypto/rand"
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/apache/pulsar-client-go/pulsar"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"github.com/geminga-mq/geminga/testbed/internal/ports"
)

const natsPassword = "correct-horse"

// These are go.mod's tools.
var (
	stockEtcd = buildOnce("etcd", "go.etcd.io/etcd/server/v3")
	stockNATS = buildOnce("nats-server", "github.com/nats-io/nats-server/v2")
)

func stockServer(t *testing.T, build func() (string, error), args ...string) *daemon {
	t.Helper()
	skipIfShort(t)
	path, err := build()
	check(t, err)
	return launch(t, exec.Command(path, args...))
}

// claimAddresses returns addresses that stay free for the rest of the test.
func claimAddresses(t *testing.T) (addresses [ports.PerBlock]string) {
	t.Helper()
	block, err := ports.ClaimAny()
	check(t, err)
	t.Cleanup(block.Release)
	for i := range addresses {
		addresses[i] = ports.Address(block.First + i)
	}
	return addresses
}

// served is a `geminga serve` that the test runs itself.
type served struct {
	*daemon
	node
	config string
}

func newServed(t *testing.T, name string, addresses [ports.PerBlock]string) *served {
	return &served{node: node{Name: name, Pulsar: "pulsar://" + addresses[0], HTTP: "http://" + addresses[1], Dir: t.TempDir(), t: t}}
}

func (s *served) start() {
	s.daemon = launch(s.node.t, geminga(s.node.t, "serve", "--config", s.config, "--node", s.Name, "--dir", s.Dir))
}

func (s *served) awaitHealth() {
	s.node.t.Helper()
	client := http.Client{Timeout: patience, Transport: &http.Transport{DisableKeepAlives: true}}
	s.await(func() error {
		response, err := client.Get(s.HTTP + "/admin/v2/brokers/health")
		if err != nil {
			return err
		}
		defer response.Body.Close()
		return equal("health of "+s.Name, response.StatusCode, http.StatusOK)
	})
}

// writeRegion writes the one file that all of a region's nodes are started from.
func writeRegion(t *testing.T, text string, nodes ...*served) {
	t.Helper()
	path := filepath.Join(t.TempDir(), "region.yaml")
	check(t, os.WriteFile(path, []byte(text+`
storage: {diskReserve: 16MiB}
bootstrap:
  tenants: [{name: public, regions: [west, east]}]
  namespaces: [{name: public/global, regions: [west, east], replication: [west, east]}]
`), 0o600))
	for _, n := range nodes {
		n.config = path
	}
}

func TestARegionOnExternalEtcdAndNATS(t *testing.T) {
	const topic = "public/global/orders"
	outside := claimAddresses(t)
	etcdURL, peerURL, natsURL := "http://"+outside[0], "http://"+outside[1], "nats://geminga:"+natsPassword+"@"+outside[2]
	stockServer(t, stockEtcd, "--data-dir", filepath.Join(t.TempDir(), "etcd"),
		"--listen-client-urls", etcdURL, "--advertise-client-urls", etcdURL,
		"--listen-peer-urls", peerURL, "--initial-advertise-peer-urls", peerURL, "--initial-cluster", "default="+peerURL)
	natsConfig := filepath.Join(t.TempDir(), "nats.conf")
	check(t, os.WriteFile(natsConfig, fmt.Appendf(nil, `listen: %q
max_payload: 16KB
authorization { users = [{user: geminga, password: %q, permissions: {publish: "geminga.>", subscribe: "geminga.>"}}] }
`, outside[2], natsPassword), 0o600))
	startNATS := func() *daemon {
		return stockServer(t, stockNATS, "--config", natsConfig)
	}
	natsServer := startNATS()

	var westNodes []*served
	var listed, serviceHosts []string
	for i := range 3 {
		addresses := claimAddresses(t)
		westNodes, serviceHosts = append(westNodes, newServed(t, fmt.Sprint("west-", i), addresses)), append(serviceHosts, addresses[0])
		listed = append(listed, fmt.Sprintf("{name: west-%d, pulsar: %q, http: %q, node: %q}", i, addresses[0], addresses[1], addresses[2]))
	}
	eastAddresses := claimAddresses(t)
	east := newServed(t, "east-0", eastAddresses)
	writeRegion(t, fmt.Sprintf("region: west\nnodes: [%s]\nexternal: {etcd: [%q], nats: [%q]}\nregions: [{name: east, geo: [%q]}]",
		strings.Join(listed, ", "), etcdURL, natsURL, eastAddresses[3]), westNodes...)
	writeRegion(t, fmt.Sprintf("region: east\nlisten: {pulsar: %q, http: %q, node: %q, geo: %q}\nregions: [{name: west, geo: [%q]}]",
		eastAddresses[0], eastAddresses[1], eastAddresses[2], eastAddresses[3], natsURL), east)
	all := append(slices.Clone(westNodes), east)
	for _, n := range all {
		n.start()
	}
	for _, n := range all {
		n.awaitHealth()
	}

	westClients := node{Name: "west", Pulsar: "pulsar://" + strings.Join(serviceHosts, ","), t: t}
	ends := []node{westClients, east.node}
	var producers []pulsar.Producer
	for _, end := range ends {
		end.subscribe(topic).Close()
		producers = append(producers, end.producer(pulsar.ProducerOptions{Topic: topic, DisableBatching: true, SendTimeout: -1}))
	}
	// Each region waits for the other's messages before it sends, so both logs have one order.
	var sent []string
	exchange := func(stage string) {
		t.Helper()
		for i, producer := range producers {
			for number := range 20 {
				text := fmt.Sprint(stage, " ", ends[i].Name, " ", number)
				if number == 0 {
					text += incompressible(64 << 10) // above max_payload
				}
				_, err := producer.Send(deadline(t), &pulsar.ProducerMessage{Payload: []byte(text)})
				check(t, err)
				sent = append(sent, text)
			}
			ends[1-i].expect(topic, sent...)
		}
	}
	exchange("at first")

	var owner struct{ HTTPURL string }
	check(t, json.Unmarshal([]byte(westNodes[0].get("/lookup/v2/topic/persistent/"+topic)), &owner))
	victim := westNodes[slices.IndexFunc(westNodes, func(n *served) bool { return n.HTTP == owner.HTTPURL })]
	victim.Kill()
	exchange("without the owner")

	natsServer.Kill()
	startNATS()
	victim.start()
	victim.awaitHealth()
	exchange("with a new NATS")

	for _, n := range all {
		if strings.Contains(n.printed()+n.get("/admin/v2/clusters/west")+n.get("/geminga/v1/regions"), natsPassword) {
			t.Errorf("%s has shown the NATS password", n.Name)
		}
	}
	etcd, err := clientv3.New(clientv3.Config{Endpoints: []string{etcdURL}, Logger: zap.NewNop()})
	check(t, err)
	defer etcd.Close()
	nodes, err := etcd.Get(deadline(t), "/geminga/west/nodes/", clientv3.WithPrefix(), clientv3.WithCountOnly())
	check(t, err)
	check(t, equal("nodes in the external etcd", nodes.Count, 3))
}

func incompressible(size int) string {
	var text strings.Builder
	for text.Len() < size {
		text.WriteString(rand.Text())
	}
	return text.String()
}
