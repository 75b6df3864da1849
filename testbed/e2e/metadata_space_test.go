package e2e

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/apache/pulsar-client-go/pulsar"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
)

const storeIsFull = "metadata store is full"

// submit sends a JSON body, and returns the status and the answer.
func (n node) submit(method, path string, body any) (int, string) {
	n.t.Helper()
	encoded, err := json.Marshal(body)
	check(n.t, err)
	request, err := http.NewRequestWithContext(deadline(n.t), method, n.HTTP+path, bytes.NewReader(encoded))
	check(n.t, err)
	request.Header.Set("Content-Type", "application/json")
	request.Close = true
	response, err := http.DefaultClient.Do(request)
	check(n.t, err)
	defer response.Body.Close()
	answer, err := io.ReadAll(response.Body)
	check(n.t, err)
	return response.StatusCode, string(answer)
}

// createBulky makes a namespace whose record takes about 60 KB.
func (n node) createBulky(namespace string) (int, string) {
	n.t.Helper()
	properties := map[string]string{}
	for i := range 60 {
		properties[fmt.Sprint("key", i)] = strings.Repeat("x", 1000)
	}
	return n.submit(http.MethodPut, "/admin/v2/namespaces/"+namespace, map[string]any{"properties": properties})
}

// churnMetadata rewrites one record until its history has taken more than a quota, in MiB. Every call must succeed.
func (n node) churnMetadata(quota int) {
	n.t.Helper()
	status, answer := n.createBulky("public/churned")
	check(n.t, equal("creating a namespace: "+answer, status, http.StatusNoContent))
	for i := range 19 * quota {
		status, answer := n.submit(http.MethodPost, "/admin/v2/namespaces/public/churned/messageTTL", 1000+i)
		check(n.t, equal(fmt.Sprint("change ", i, ": ", answer), status, http.StatusNoContent))
	}
}

// fillMetadata makes namespaces until one is refused, and returns the others.
func (n node) fillMetadata() (made []string) {
	n.t.Helper()
	for i := range 200 {
		namespace := fmt.Sprint("public/bulky-", i)
		if status, answer := n.createBulky(namespace); status != http.StatusNoContent {
			if status != http.StatusInsufficientStorage || !strings.Contains(answer, storeIsFull) {
				n.t.Fatalf("the refusal of namespace %d is %d %s", i, status, answer)
			}
			return made
		}
		made = append(made, namespace)
	}
	n.t.Fatal("the store has taken more than its quota")
	return nil
}

func (n node) awaitFullMetadata(full bool) {
	n.t.Helper()
	within(n.t, patience, pollSlow, func() error {
		_, err := n.request(http.MethodGet, "/admin/v2/brokers/health")
		if (err != nil) != full || (full && !strings.Contains(err.Error(), storeIsFull)) {
			return fmt.Errorf("the health check of %s gives %v", n.Name, fmt.Sprint(err))
		}
		_, err = n.request(http.MethodGet, "/readyz")
		return errors.Join(err,
			equal("status tells of it", strings.Contains(n.get("/geminga/v1/status"), storeIsFull), full),
			equal("the metric tells of it", n.metric("geminga_metadata_full") == 1, full))
	})
}

func TestFullMetadataStoreRefusesWhatIsNewAndServesTheRest(t *testing.T) {
	t.Parallel()
	const kept, doomed = "public/default/kept", "public/default/doomed"
	d, c := upThree(t, "GEMINGA_METADATA_QUOTA=8MiB")
	c.awaitAllAlive()
	c.any().subscribe(kept).Close()
	c.any().publish(kept, "before")
	c.any().publish(doomed, "a")
	c[0].churnMetadata(8)

	made := c[0].fillMetadata()
	for _, n := range c {
		n.awaitFullMetadata(true)
	}
	client := c.any().client()
	_, creating := whenReady(func() (pulsar.Producer, error) {
		return client.CreateProducer(pulsar.ProducerOptions{Topic: "public/default/new"})
	})
	_, subscribing := whenReady(func() (pulsar.Consumer, error) {
		return client.Subscribe(pulsar.ConsumerOptions{Topic: kept, SubscriptionName: "new"})
	})
	for _, err := range []error{creating, subscribing} {
		if text := fmt.Sprint(err); !strings.Contains(text, "NotAllowed") || !strings.Contains(text, storeIsFull) {
			t.Errorf("a client is told %q, want a final error that names the cause", text)
		}
	}

	// A takeover, a new ledger, acks and a restart.
	owner := c.owner(kept)
	d.fault("kill", owner.Name)
	rest := c.without(owner.Name).any()
	rest.publish(kept, "after")
	rest.ackAll(kept, []string{"before", "after"})
	d.fault("start", owner.Name)
	owner.awaitFullMetadata(true)

	within(t, patience, pollSlow, func() error {
		_, err := c[1].request(http.MethodDelete, "/admin/v2/persistent/"+doomed)
		return err
	})
	check(t, equal("records of the delete", strings.Count(c[1].get("/geminga/v1/changes"), `"persistent/doomed"`), 1))
	for _, namespace := range made[:len(made)/2] {
		_, err := c[1].request(http.MethodDelete, "/admin/v2/namespaces/"+namespace)
		check(t, err)
	}
	for _, n := range c {
		n.awaitFullMetadata(false)
	}
	c.any().publish("public/default/new", "a")
}

// externalEtcd is a stock etcd, and a region of one node that uses it.
type externalEtcd struct {
	*daemon
	t        *testing.T
	dir, url string
	args     []string
	client   *clientv3.Client
	node     *served
}

func onExternalEtcd(t *testing.T, args ...string) *externalEtcd {
	t.Helper()
	e := etcdOn(t, filepath.Join(t.TempDir(), "etcd"), args...)
	e.node = newServed(t, "west-1", claimAddresses(t))
	e.configure("")
	return e
}

// etcdOn starts a stock etcd on a folder, with no region.
func etcdOn(t *testing.T, dir string, args ...string) *externalEtcd {
	t.Helper()
	outside := claimAddresses(t)
	e := &externalEtcd{t: t, dir: dir, url: "http://" + outside[0]}
	peer := "http://" + outside[1]
	e.args = append(args, "--data-dir", e.dir, "--listen-client-urls", e.url, "--advertise-client-urls", e.url,
		"--listen-peer-urls", peer, "--initial-advertise-peer-urls", peer, "--initial-cluster", "default="+peer)
	e.daemon = stockServer(t, stockEtcd, e.args...)
	var err error
	e.client, err = clientv3.New(clientv3.Config{Endpoints: []string{e.url}, Logger: zap.NewNop()})
	check(t, err)
	t.Cleanup(func() { _ = e.client.Close() })
	return e
}

func (e *externalEtcd) configure(more string) {
	n := e.node
	n.config = filepath.Join(e.t.TempDir(), "region.yaml")
	check(e.t, os.WriteFile(n.config, fmt.Appendf(nil, `
region: west
listen: {pulsar: %q, http: %q, node: "127.0.0.1:0", geo: "127.0.0.1:0"}
external: {etcd: [%q]}
storage: {diskReserve: 16MiB}
bootstrap: {tenants: [{name: public}], namespaces: [{name: public/default}]}
%s`, strings.TrimPrefix(n.Pulsar, "pulsar://"), strings.TrimPrefix(n.HTTP, "http://"), e.url, more), 0o600))
}

func (e *externalEtcd) start() {
	e.daemon = stockServer(e.t, stockEtcd, e.args...)
}

// raiseAlarm fills the store with the history of one key.
func (e *externalEtcd) raiseAlarm() {
	e.t.Helper()
	for range 100 {
		_, err := e.client.Put(deadline(e.t), "/geminga/other/key", strings.Repeat("x", 512<<10))
		if errors.Is(err, rpctypes.ErrNoSpace) {
			return
		}
		check(e.t, err)
	}
	e.t.Fatal("etcd has raised no alarm")
}

func TestNodeStartsOnAFolderWhoseMetadataRanOutOfSpace(t *testing.T) {
	const topic = "public/default/kept"
	f := form(t, "a")
	n := f.nodes["a"]
	n.subscribe(topic).Close()
	n.publish(topic, "a")
	check(t, f.daemons["a"].Stop(patience))
	e := etcdOn(t, filepath.Join(f.dir, "a", "metadata"), "--quota-backend-bytes", fmt.Sprint(4<<20), "--backend-batch-limit", "1")
	e.raiseAlarm()
	e.Kill()

	f.start("a")
	n.publish(topic, "b")
	n.expect(topic, "a", "b")
	n.awaitFullMetadata(false)
}

func TestExternalEtcdIsKeptWithinItsQuota(t *testing.T) {
	const topic = "public/default/kept"
	e := onExternalEtcd(t, "--quota-backend-bytes", fmt.Sprint(8<<20), "--backend-batch-limit", "1")
	n := e.node
	e.raiseAlarm()
	n.start()
	n.awaitHealth()
	n.subscribe(topic).Close()
	n.publish(topic, "a")
	n.churnMetadata(8)

	check(t, n.Pause())
	e.raiseAlarm()
	n.Resume()
	within(t, patience, pollSlow, func() error {
		_, err := n.request(http.MethodPut, "/admin/v2/persistent/public/default/later")
		return err
	})

	made := n.fillMetadata()
	n.awaitFullMetadata(true)
	n.publish(topic, "b")
	n.expect(topic, "a", "b")
	for _, namespace := range made[:len(made)/2] {
		_, err := n.request(http.MethodDelete, "/admin/v2/namespaces/"+namespace)
		check(t, err)
	}
	n.awaitFullMetadata(false)
}
