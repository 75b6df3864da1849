package e2e

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/apache/pulsar-client-go/pulsar"
)

const wentBack = "metadata store has gone back in time"

// copyOf copies a folder that nothing writes to.
func copyOf(t testing.TB, dir string) string {
	t.Helper()
	backup := filepath.Join(t.TempDir(), "copy")
	check(t, os.CopyFS(backup, os.DirFS(dir)))
	return backup
}

func restoreFolder(t testing.TB, dir, backup string) {
	t.Helper()
	check(t, os.RemoveAll(dir))
	check(t, os.CopyFS(dir, os.DirFS(backup)))
}

// awaitFailure waits for the command to end by itself, with these words.
func (d *daemon) awaitFailure(words string) {
	d.t.Helper()
	eventually(d.t, func() error { return equal("it has ended", !d.Alive(), true) })
	if text := d.printed(); d.Outcome() == nil || !strings.Contains(text, words) || strings.Contains(text, "\ngoroutine ") {
		d.t.Fatalf("it ended with %v, and did not say just %q", d.Outcome(), words)
	}
}

// ledgerOfNext publishes a text, and returns the ledger that took it.
func (n node) ledgerOfNext(topic, text string) int64 {
	n.t.Helper()
	producer := n.producer(pulsar.ProducerOptions{Topic: topic})
	defer producer.Close()
	id, err := producer.Send(deadline(n.t), &pulsar.ProducerMessage{Payload: []byte(text)})
	check(n.t, err)
	return id.LedgerID()
}

func TestRestoredExternalEtcdStopsTheNodeUntilThatIsAccepted(t *testing.T) {
	const early, late, fresh = "public/default/early", "public/default/late", "public/default/fresh"
	const deleted = "public/default/deleted"
	e := onExternalEtcd(t)
	n := e.node
	swapStore := func(backup string) (former string) {
		e.Kill()
		former = copyOf(t, e.dir)
		if backup != "" {
			restoreFolder(t, e.dir, backup)
		}
		e.start()
		return former
	}
	n.start()
	n.awaitHealth()
	n.subscribe(early).Close()
	n.publish(early, "early")
	n.subscribe(deleted).Close()
	n.publish(deleted, "deleted")
	check(t, n.admin().Topics().Unload(topicName(t, deleted)))
	older := swapStore("")
	eventually(t, func() error {
		_, err := n.request(http.MethodDelete, "/admin/v2/persistent/"+deleted+"?force=true")
		return err
	})
	n.subscribe(late).Close()
	highest := n.ledgerOfNext(late, "late")

	newer := swapStore(older)
	n.awaitFailure(wentBack)
	n.start()
	n.awaitFailure(wentBack)

	// The refusals have cost nothing.
	swapStore(newer)
	n.start()
	n.awaitHealth()
	n.expect(late, "late")

	check(t, n.Stop(patience))
	swapStore(older)
	e.configure("metadata: {acceptRestore: first}")
	n.start()
	n.awaitHealth()
	n.expect(early, "early")
	if id := n.ledgerOfNext(fresh, "fresh"); id <= highest {
		t.Errorf("ledger %d was made after ledger %d", id, highest)
	}

	// The topic that was deleted since is back, whatever is left of its ledger, and can be deleted again.
	n.awaitLedgers(deleted, "from before the backup", func(l ledgerInfo) bool { return l.ID < highest })
	_, err := n.request(http.MethodDelete, "/admin/v2/persistent/"+deleted+"?force=true")
	check(t, err)

	// A value that has been used lets no further restore pass.
	check(t, n.Stop(patience))
	swapStore(older)
	n.start()
	n.awaitFailure(wentBack)
}

func TestBookieRefusesAnOlderStoreWithoutAHeartbeatToShowIt(t *testing.T) {
	t.Parallel()
	const topic = "public/default/kept"
	f := form(t, "a")
	n, data := f.nodes["a"], filepath.Join(f.dir, "a")
	check(t, f.daemons["a"].Stop(patience))
	older := copyOf(t, filepath.Join(data, "metadata"))
	f.start("a")
	n.subscribe(topic).Close()
	n.publish(topic, "a")
	check(t, f.daemons["a"].Stop(patience))
	newer := copyOf(t, filepath.Join(data, "metadata"))

	restoreFolder(t, filepath.Join(data, "metadata"), older)
	check(t, os.RemoveAll(filepath.Join(data, "heartbeat.json")))
	for range 2 {
		f.launch("a").awaitFailure(wentBack)
	}
	restoreFolder(t, filepath.Join(data, "metadata"), newer)
	f.file += "metadata: {acceptRestore: newer}\n"
	f.list()
	f.start("a")
	n.expect(topic, "a")
}

func TestNodeWhoseFolderWasPutBackRejoins(t *testing.T) {
	t.Parallel()
	const topic = "public/default/kept"
	f := form(t, "a", "b", "c")
	all := f.cluster("a", "b", "c")
	all.awaitAllAlive()
	all.any().subscribe(topic).Close()
	var sent []string
	publish := func(c cluster) {
		texts := numbered(fmt.Sprint("from ", len(sent)), 3, 0)
		c.any().publish(topic, texts...)
		sent = append(sent, texts...)
	}
	all[0].deduplicate("public/default", true)
	publish(all)

	// The heartbeat shows a whole folder to be older before Raft starts. Of the metadata alone, only Raft can tell.
	for _, part := range []string{"", "metadata"} {
		dir := filepath.Join(f.dir, "c", part)
		check(t, f.daemons["c"].Stop(patience))
		backup := copyOf(t, dir)
		f.start("c")
		publish(all)
		f.daemons["c"].Kill()
		restoreFolder(t, dir, backup)

		c := f.launch("c")
		eventually(t, func() error {
			return equal("c serves or has ended", strings.Contains(c.printed(), "c serves ") || !c.Alive(), true)
		})
		if !c.Alive() && part == "metadata" {
			c.awaitFailure("has lost part of its log")
			f.start("c")
		} else if !c.Alive() {
			t.Fatal("the node has not rejoined")
		}
		all.awaitAllAlive()
		all[0].awaitAllCopies()
	}

	f.daemons["a"].Kill()
	rest := all.without("a")
	publish(rest)
	rest.any().expect(topic, sent...)
}

func TestMajorityOfOlderFoldersWaitsForTheOperator(t *testing.T) {
	t.Parallel()
	const topic = "public/default/kept"
	f := form(t, "a", "b", "c")
	all := f.cluster("a", "b", "c")
	all.awaitAllAlive()
	stopAll := func() {
		for _, name := range all.names() {
			f.daemons[name].Kill()
		}
	}
	stopAll()
	backups := map[string]string{"a": copyOf(t, filepath.Join(f.dir, "a")), "b": copyOf(t, filepath.Join(f.dir, "b"))}
	f.start("a", "b", "c")
	all.awaitAllAlive()
	all.any().subscribe(topic).Close()
	all.any().publish(topic, "kept")
	check(t, all[2].admin().Topics().Unload(topicName(t, topic)))
	all[2].awaitAllCopies()
	check(t, f.daemons["c"].Stop(patience))
	stopAll()

	for name, backup := range backups {
		restoreFolder(t, filepath.Join(f.dir, name), backup)
	}
	f.launch("c")
	eventually(t, func() error {
		_, err := all[2].request(http.MethodGet, "/healthz")
		return err
	})
	for name := range backups {
		d := f.launch(name)
		d.await(func() error {
			return equal(name+" has noticed", strings.Contains(d.printed(), "is an older copy"), true)
		})
	}
	stopAll()

	check(t, os.RemoveAll(filepath.Join(f.dir, "a", "metadata")))
	f.file += "metadata: {acceptRestore: today}\n"
	f.list()
	f.start("a", "b", "c")
	all.any().expect(topic, "kept")
}
