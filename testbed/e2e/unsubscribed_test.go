package e2e

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/apache/pulsar-client-go/pulsar"
)

func TestTopicsWithNoSubscriptionGiveWayOldestFirstWhenDisksFill(t *testing.T) {
	t.Parallel()
	_, c := upThree(t, "GEMINGA_STORAGE_DISK_LIMIT=64MiB")
	n := c.any()
	// The messages with which the deployment was tried have no subscription either, and the metrics would count them.
	n.adminCommand("topics delete public/global/geminga-up --force")
	backlog, oldest, newest := c.topicOn(c[0], "public/default/backlog"), c.topicOn(c[1], "public/default/oldest"), c.topicOn(c[2], "public/default/newest")
	evicted := func(topic string) int {
		var stats struct{ EvictedForDiskSpace struct{ Entries int } }
		n.read("/admin/v2/persistent/"+topic+"/stats", &stats)
		return stats.EvictedForDiskSpace.Entries
	}
	const size = 256 << 10
	few, many := numbered("few", 32, size), numbered("many", 320, size)
	n.subscribe(backlog).Close()
	n.publish(backlog, few...)
	n.publish(oldest, few...)
	n.publish(newest, many[:64]...)
	check(t, equal("entries evicted from disks that are half full", evicted(oldest), 0))

	// More than a disk holds. The client would hide a refusal by sending again, were it let to connect again.
	producer := n.producer(pulsar.ProducerOptions{Topic: newest, DisableBatching: true, MaxReconnectToBroker: new(uint(0))})
	for _, text := range many[64:] {
		_, err := producer.Send(deadline(t), &pulsar.ProducerMessage{Payload: []byte(text)})
		check(t, err)
	}

	kept := n.subscribe(newest)
	first, err := kept.Receive(deadline(t))
	check(t, err)
	kept.Close()
	lost := slices.Index(many, string(first.Payload()))
	if lost <= 0 || len(many)-lost < 64 {
		t.Fatalf("the topic starts at message %d of %d", lost, len(many))
	}
	n.expect(newest, many[lost:]...)
	n.expect(backlog, few...)
	check(t, equal("entries evicted from the newest topic", evicted(newest), lost))
	check(t, equal("entries evicted from the oldest topic", evicted(oldest), len(few)))
	var counted float64
	for _, each := range c {
		counted += each.metric("geminga_log_evicted_entries_total")
	}
	check(t, equal("the metrics", int(counted), lost+len(few)))
	eventually(t, func() error {
		status := c[0].get("/geminga/v1/status")
		if !strings.Contains(status, oldest) || !strings.Contains(status, "evicted") {
			return fmt.Errorf("the status does not tell of it: %s", status)
		}
		return nil
	})
}
