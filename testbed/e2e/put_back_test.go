package e2e

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/apache/pulsar-client-go/pulsar"
)

// copyFolders copies the folders of a region. Nodes that are running are frozen meanwhile, as for a snapshot of
// their disks. The function that it returns kills them, and puts the copy back.
func (d *deployment) copyFolders(region string, running bool) (putBack func()) {
	d.t.Helper()
	nodes, copies := d.cluster(region), d.t.TempDir()
	signal := func(s syscall.Signal) {
		for _, n := range nodes {
			if running {
				check(d.t, syscall.Kill(n.PID, s))
			}
		}
	}
	signal(syscall.SIGSTOP)
	defer signal(syscall.SIGCONT)
	for _, n := range nodes {
		check(d.t, copySparsely(filepath.Join(n.Dir, "data"), filepath.Join(copies, n.Name)))
	}
	return func() {
		d.fault("kill", region)
		for _, n := range nodes {
			data := filepath.Join(n.Dir, "data")
			check(d.t, cmp.Or(os.RemoveAll(data), os.Rename(filepath.Join(copies, n.Name), data)))
		}
	}
}

// copySparsely copies a folder, and leaves holes for the runs of zeros that files are allocated with.
func copySparsely(from, to string) error {
	return filepath.WalkDir(from, func(path string, entry os.DirEntry, err error) error {
		target := filepath.Join(to, strings.TrimPrefix(path, from))
		if err != nil || entry.IsDir() {
			return cmp.Or(err, os.MkdirAll(target, 0o700))
		}
		source, err := os.Open(path)
		if err != nil {
			return err
		}
		defer source.Close()
		file, err := os.OpenFile(target, os.O_CREATE|os.O_WRONLY, 0o600)
		if err != nil {
			return err
		}
		var size int64
		for block, zeros := make([]byte, 64<<10), make([]byte, 64<<10); err == nil; {
			var n int
			if n, err = source.Read(block); !bytes.Equal(block[:n], zeros[:n]) {
				_, err = file.WriteAt(block[:n], size)
			}
			size += int64(n)
		}
		if errors.Is(err, io.EOF) {
			err = file.Truncate(size)
		}
		return cmp.Or(err, file.Close())
	})
}

// holds checks that a topic has these messages, in this order, and no more.
func (n node) holds(topic string, texts ...[]string) {
	n.t.Helper()
	want := slices.Concat(texts...)
	n.expect(topic, want...)
	check(n.t, equal("the backlog in "+n.Name, n.stats(topic).Subscriptions[subscription].MsgBacklog, int64(len(want))))
}

func (n node) awaitVerdict(words string) {
	n.t.Helper()
	eventually(n.t, func() error { return contains("the status of "+n.Name, n.get("/geminga/v1/status"), words) })
}

func TestARegionThatIsPutBackIsRefilled(t *testing.T) {
	t.Parallel()
	d := up(t, "--regions", west+","+eu)
	const topic = "public/global/put-back"
	before, lost, after := counting("before-", 10), counting("lost-", 100), counting("after-", 8)
	for _, region := range []string{west, eu} {
		d.in(region).subscribe(topic).Close()
	}
	d.in(west).publish(topic, before...)
	d.fault("stop", west)
	putBack := d.copyFolders(west, false)
	d.fault("start", west)
	d.in(west).publish(topic, lost...)
	d.in(eu).holds(topic, before, lost)

	putBack()
	d.fault("start", west)
	d.in(west).publish(topic, after...)
	d.fault("kill", west)
	d.fault("start", west)
	d.in(eu).holds(topic, before, lost, after)
	d.in(west).holdsEach(topic, slices.Concat(before, lost), after)
	d.in(west).awaitVerdict(`"healthy":true`)
}

// holdsEach checks that a topic has the messages of some series, each in its order, and no more.
func (n node) holdsEach(topic string, series ...[]string) {
	n.t.Helper()
	consumer, count := n.subscribe(topic), len(slices.Concat(series...))
	defer consumer.Close()
	receive := firstDeliveries(n.t, consumer)
	for i := range count {
		message, err := receive()
		if err != nil {
			n.t.Fatalf("%s: after %d of %d messages: %v", n.Name, i, count, err)
		}
		next := slices.IndexFunc(series, func(texts []string) bool { return len(texts) > 0 && texts[0] == string(message.Payload()) })
		if next < 0 {
			n.t.Fatalf("%s: message %d is %q, which is not due", n.Name, i, message.Payload())
		}
		series[next] = series[next][1:]
	}
	check(n.t, equal("the backlog in "+n.Name, n.stats(topic).Subscriptions[subscription].MsgBacklog, int64(count)))
}

// The region is cut off when it starts, and writes more than was lost, so no mark shows what has happened.
func TestThreeNodesThatArePutBackWhileCutOffLoseNothing(t *testing.T) {
	t.Parallel()
	d := up(t, "--regions", west+","+eu, "--nodes", "3")
	here, there := func() node { return d.cluster(west)[0] }, d.cluster(eu)[0]
	const topic = "public/global/put-back"
	before, lost, after := counting("before-", 10), counting("lost-", 20), counting("after-", 60)
	here().subscribe(topic).Close()
	there.subscribe(topic).Close()
	here().publish(topic, before...)
	putBack := d.copyFolders(west, true)
	here().publish(topic, lost...)
	there.holds(topic, before, lost)

	putBack()
	d.fault("cut", west, eu)
	d.fault("start", west)
	here().publish(topic, after[:30]...)
	d.fault("kill", west)
	d.fault("start", west)
	here().publish(topic, after[30:]...)
	eventually(t, func() error {
		// A crash may forget that the peer has the first ten.
		unsent := *cmp.Or(here().lag(topic).Replication[eu].BacklogMessages, new(int64(-1)))
		return equal(fmt.Sprint("the new messages are among the ", unsent, " unsent"), unsent >= 60 && unsent <= 70, true)
	})
	d.fault("heal")
	there.holds(topic, before, lost, after)
	here().holds(topic, before, after, lost)
}

func TestWhatWasAckedOrSetAfterACopyHoldsOnlyForWhatItMeant(t *testing.T) {
	t.Parallel()
	d := up(t, "--regions", west+","+eu)
	r := d.replicatedSubscription(t, "put-back", pulsar.Exclusive)
	const ttl = "/admin/v2/persistent/public/global/put-back/messageTTL?isGlobal=true"
	const otherTTL = "/admin/v2/persistent/public/global/other/messageTTL?isGlobal=true"
	policy := func(region, path, want string) {
		eventually(t, func() error {
			got, err := d.in(region).request("GET", path)
			return cmp.Or(err, equal(path+" in "+region, strings.TrimSpace(got), want))
		})
	}
	set := func(path string) {
		_, err := d.in(west).request("POST", path)
		check(t, err)
	}
	d.in(west).publish("public/global/other", "first")
	consumer := r.subscribe(west)
	r.send(west, span(0, 5))
	set(ttl + "&messageTTL=5000")
	r.expect(west, consumer, span(0, 5), 0)
	putBack := d.copyFolders(west, true)

	// Each unloading makes the topic take a new ledger.
	for n := 5; n < 25; n += 5 {
		_, err := d.in(west).request("PUT", "/admin/v2/persistent/"+r.topic+"/unload")
		check(t, err)
		r.send(west, span(n, n+5))
	}
	var lastID pulsar.MessageID
	for n := 0; n != 24; {
		numbers, last := r.take(consumer, 1)
		n, lastID = numbers[0], last.ID()
	}
	set(ttl + "&messageTTL=6000")
	check(t, d.in(west).admin().Namespaces().CreateNamespace("public/later"))
	r.awaitBacklog(west, 0)
	r.awaitCopies(west, eu)
	r.awaitSynced(west, eu)
	policy(eu, ttl, "6000")
	consumer.Close()

	putBack()
	d.fault("cut", west, eu)
	d.fault("start", west)
	r.send(west, span(25, 55))
	set(otherTTL + "&messageTTL=7000")
	d.fault("heal")
	policy(west, ttl, "6000")
	policy(eu, otherTTL, "7000")
	eventually(t, func() error {
		return contains("the namespaces", d.in(west).get("/admin/v2/namespaces/public"), "public/later")
	})
	r.awaitBacklog(eu, 30)
	r.awaitSynced(eu, west)
	r.awaitCopies(eu, west)
	r.awaitBacklog(west, 30)
	// A stock consumer drops a message whose id is not above its last cumulative ack.
	consumer = r.subscribe(west)
	got, first := r.take(consumer, 1, span(0, 55)...)
	if got[0] < 25 || first.ID().LedgerID() <= lastID.LedgerID() {
		t.Errorf("message %d has the id %v, and %v was given out before", got[0], first.ID(), lastID)
	}
	consumer.Close()
	r.expect(eu, r.subscribe(eu), span(25, 55), 0)
}

// The copy knows of no peer, and the only region that has what came after it is away while the topic writes past that.
func TestATopicThatGotItsPeersAfterTheCopyIsRefilled(t *testing.T) {
	t.Parallel()
	d := up(t, "--regions", west+","+eu)
	const namespace, topic = "public/alone", "public/alone/put-back"
	before, lost, after := counting("before-", 10), counting("lost-", 20), counting("after-", 30)
	namespaces := d.in(west).admin().Namespaces()
	check(t, namespaces.CreateNamespace(namespace))
	check(t, namespaces.SetNamespaceReplicationClusters(namespace, []string{west}))
	d.in(west).consumer(pulsar.ConsumerOptions{Topic: topic, SubscriptionName: subscription, ReplicateSubscriptionState: true}).Close()
	d.in(west).publish(topic, before[:3]...)
	d.fault("kill", west)
	d.fault("start", west)
	d.in(west).publish(topic, before[3:]...)
	putBack := d.copyFolders(west, true)
	d.in(west).publish(topic, lost...)
	check(t, namespaces.SetNamespaceReplicationClusters(namespace, []string{west, eu}))
	eventually(t, func() error {
		peer, known := d.in(west).lag(topic).Replication[eu]
		return equal("it is copied", known && peer.ReplicationBacklog == 0, true)
	})

	putBack()
	d.fault("cut", west, eu)
	d.fault("start", west)
	d.in(west).publish(topic, after...)
	d.fault("kill", west)
	d.fault("start", west)
	d.fault("heal")
	d.in(eu).holds(topic, before, lost, after)
	d.in(west).holds(topic, before, after, lost)
	d.in(west).awaitVerdict(`"healthy":true`)
}

func TestARegionThatIsPutBackBeforeItIsFinalizedIsRefilled(t *testing.T) {
	t.Parallel()
	d, _ := upOnSpecimen(t, "0.1.0.tar.gz")
	d.fault("start", west, eu)
	const topic = "public/global/put-back"
	before, lost, after := counting("before-", 10), counting("lost-", 20), counting("after-", 30)
	for _, region := range []string{west, eu} {
		d.in(region).subscribe(topic).Close()
	}
	d.in(west).publish(topic, before...)
	eventually(t, func() error { return equal("the backlog", d.in(west).backlogTo(eu, topic), 0) })
	d.fault("stop", west)
	putBack := d.copyFolders(west, false)
	d.fault("start", west)
	d.in(west).publish(topic, lost...)
	d.in(eu).holds(topic, before, lost)

	putBack()
	d.fault("cut", west, eu)
	d.fault("start", west)
	d.in(west).publish(topic, after...)
	d.fault("heal")
	d.in(eu).holds(topic, before, lost, after)
	d.in(west).holds(topic, before, after, lost)
}

// The peer lacks the copy's last entries, so version 1 has the topic go on under its origin.
func TestAcksOfNumbersThatWereGivenOutTwiceStayInTheirRegion(t *testing.T) {
	t.Parallel()
	d, _ := upOnSpecimen(t, "0.1.0.tar.gz")
	d.fault("start", west, eu)
	r := d.replicatedSubscription(t, "put-back", pulsar.Exclusive)
	r.subscribe(west).Close()
	r.awaitSynced(west, eu)
	r.send(west, span(0, 5))
	r.awaitCopies(west, eu)
	d.fault("cut", west, eu)
	r.send(west, span(5, 10))
	d.fault("stop", west)
	putBack := d.copyFolders(west, false)
	d.fault("heal")
	d.fault("start", west)
	r.send(west, span(10, 20))
	r.awaitCopies(west, eu)

	putBack()
	d.fault("cut", west, eu)
	d.fault("start", west)
	r.send(west, span(20, 35))
	consumer := r.subscribe(west)
	r.expect(west, consumer, slices.Concat(span(0, 10), span(20, 35)), 0)
	consumer.Close()
	d.fault("heal")
	d.in(west).awaitVerdict("lacks 10 entries of persistent://" + r.topic)
	r.awaitCopies(west, eu)
	r.awaitSynced(west, eu)
	r.expect(eu, r.subscribe(eu), span(10, 35), 0)
}

func TestAcksThatWereHeldBackFollowOnceAPeerConfirmsTheOrigin(t *testing.T) {
	t.Parallel()
	d, _ := upOnSpecimen(t, "0.1.0.tar.gz")
	d.fault("start", west, eu)
	r := d.replicatedSubscription(t, "restarted", pulsar.Exclusive)
	r.subscribe(west).Close()
	r.awaitSynced(west, eu)
	d.fault("cut", west, eu)
	r.send(west, span(0, 5))
	d.fault("kill", west)
	d.fault("start", west)
	r.send(west, span(5, 15))
	consumer := r.subscribe(west)
	r.take(consumer, 15, 12)
	r.awaitBacklog(west, 1)
	consumer.Close()
	d.fault("heal")
	r.awaitCopies(west, eu)
	r.awaitSynced(west, eu)
	r.expect(eu, r.subscribe(eu), []int{12}, 0)
}
