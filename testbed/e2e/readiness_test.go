package e2e

import (
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/apache/pulsar-client-go/pulsaradmin/pkg/utils"
)

func TestANodeIsReadyOnlyOnceItHasWhatItMissed(t *testing.T) {
	t.Parallel()
	f := form(t, "a", "b", "c")
	all := f.cluster("a", "b", "c")
	all.awaitAllAlive()
	a, c := f.nodes["a"], f.nodes["c"]
	topic := all.topicOn(a, "public/default/missed")
	a.subscribe(topic).Close()
	a.publish(topic, "before")
	f.daemons["c"].Kill()
	a.publish(topic, numbered("missed", 20, 100_000)...)

	f.launch("c")
	within(t, patience, time.Millisecond, func() error { return c.probes(true) })
	if fetched := c.metric("geminga_repair_copied_bytes_total"); fetched < 20*100_000 {
		t.Fatalf("the node is ready, and has fetched %v bytes", fetched)
	}

	// A region that starts whole, with a ledger that nobody has, still becomes ready.
	for _, n := range all {
		f.daemons[n.Name].Kill()
		volumes, err := filepath.Glob(filepath.Join(f.dir, n.Name, "ledgers", "volumes", "*", "*.vlog"))
		check(t, err)
		for _, path := range volumes {
			check(t, os.Remove(path))
		}
	}
	f.start("a", "b", "c")
	for _, n := range all {
		eventually(t, func() error { return n.probes(true) })
	}
}

func TestSystemdIsToldWhenANodeIsReady(t *testing.T) {
	t.Parallel()
	dir, err := os.MkdirTemp("", "notify") // a socket's path must be short
	check(t, err)
	defer os.RemoveAll(dir)
	socket, err := net.ListenPacket("unixgram", filepath.Join(dir, "socket"))
	check(t, err)
	defer socket.Close()
	hear := func(want string) {
		t.Helper()
		message := make([]byte, 100)
		check(t, socket.SetReadDeadline(time.Now().Add(patience)))
		n, _, err := socket.ReadFrom(message)
		check(t, err)
		check(t, equal("the notice", string(message[:n]), want))
	}

	f := &servedRegion{t: t, dir: t.TempDir(), nodes: map[string]node{}, file: oneRegion}
	f.list("a")
	cmd := geminga(t, "serve", "--config", filepath.Join(f.dir, "region.yaml"), "--dir", filepath.Join(f.dir, "a"))
	cmd.Env = append(cmd.Environ(), "NOTIFY_SOCKET="+socket.LocalAddr().String())
	d := launch(t, cmd)
	hear("READY=1")
	check(t, f.nodes["a"].probes(true))
	check(t, d.Stop(patience))
	hear("STOPPING=1")
}

func TestStatusNamesANamespaceThatIsolationShutsOut(t *testing.T) {
	t.Parallel()
	n := form(t, "a").nodes["a"]
	lacking := func(role string, want int) {
		t.Helper()
		line := fmt.Sprintf("geminga_namespaces_lacking_nodes{cluster=%q,role=%q} %d\n", west, role, want)
		check(t, equal("the metrics have "+line, strings.Contains(n.get("/metrics"), line), true))
	}
	isolate := func(namespaces, primary string) {
		check(t, n.admin().NsIsolationPolicy().CreateNamespaceIsolationPolicy(west, "apart", utils.NamespaceIsolationData{
			Namespaces: []string{namespaces}, Primary: []string{primary}, AutoFailoverPolicy: utils.AutoFailoverPolicyData{PolicyType: utils.MinAvailable},
		}))
	}
	// The only broker is not the namespace's, and then it is reserved for others.
	for _, policy := range [][2]string{{"public/.*", "nobody"}, {"acme/.*", "a"}} {
		isolate(policy[0], policy[1])
		n.awaitProblem("namespace public/default no broker")
		lacking("broker", 1)
		isolate("public/.*", "a")
		n.awaitNoProblems()
	}

	check(t, n.admin().Namespaces().SetBookieAffinityGroup("public/default", utils.BookieAffinityGroupData{BookkeeperAffinityGroupPrimary: "nobody"}))
	n.awaitProblem("namespace public/default cannot be stored")
	lacking("bookie", 1)
	_, err := n.request(http.MethodDelete, "/admin/v2/namespaces/public/default/persistence/bookieAffinity")
	check(t, err)
	n.awaitNoProblems()
	lacking("bookie", 0)
	lacking("broker", 0)
}
