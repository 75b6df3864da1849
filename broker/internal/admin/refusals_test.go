package admin_test

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/apache/pulsar-client-go/pulsar"
)

const regionStatus, allIsWell = "GET /geminga/v1/status", `"problems":[]`

func TestStatusNamesWhatHasTooFewPeersForRemoteAcks(t *testing.T) {
	t.Parallel()
	p := startPair(t)
	a := p.a
	a.do("POST "+shop+"/remoteAcks", "1")
	a.expect(regionStatus, "", http.StatusOK, "namespace acme/shop refuses producers: policy remoteAcks is 1, and it has 0 peers")
	p.replicate()
	a.await(regionStatus, http.StatusOK, allIsWell)

	a.do("PUT "+orders, "")
	a.do("POST "+orders+"/remoteAcks", "2")
	a.await(regionStatus, http.StatusOK, "topic persistent://acme/shop/orders refuses producers: policy remoteAcks is 2, and it has 1 peer;")
	a.do("DELETE "+orders+"/remoteAcks", "")
	a.await(regionStatus, http.StatusOK, allIsWell)

	p.cut()
	if _, answer := a.call(regionStatus, ""); strings.Contains(answer, "remoteAcks") {
		t.Errorf("a link that is down is taken for a missing peer: %s", answer)
	}
}

func TestStatusNamesAKeptTopicInBothRegions(t *testing.T) {
	t.Parallel()
	p := startPair(t)
	a, b := p.a, p.b
	p.replicate()
	a.say(ordersTopic, "seen")
	a.awaitCopied("orders")
	p.cut()
	b.say(ordersTopic, "unseen")
	a.do("DELETE "+orders+"?force=true", "")
	p.heal()
	const kept = "topic persistent://acme/shop/orders was deleted in a region that had not seen all of its messages, so b keeps it for reading only: "
	b.await(regionStatus, http.StatusOK, kept+"consume what you need, and then delete it there")
	a.say(ordersTopic, "anew")
	a.await(regionStatus, http.StatusOK, kept+"consume what you need, and then delete it there")

	b.do("DELETE "+orders, "")
	a.await(regionStatus, http.StatusOK, allIsWell)
	b.await(regionStatus, http.StatusOK, allIsWell)

	p.cut()
	b.say(ordersTopic, "unseen again")
	a.do("DELETE "+shop+"?force=true", "")
	p.heal()
	b.await(regionStatus, http.StatusOK, kept+"create its namespace again")
	b.do("DELETE "+shop+"?force=true", "")
	b.await(regionStatus, http.StatusOK, allIsWell)
}

func TestGrowthDoesNotReopenATerminatedTopic(t *testing.T) {
	t.Parallel()
	p := startPair(t)
	a, b := p.a, p.b
	const ended, partly = shopTopics + "/ended", shopTopics + "/partly"
	p.replicate()
	a.do("PUT "+ended+"/partitions", "2")
	a.do("POST "+ended+"/terminate/partitions", "")
	a.expect("POST "+ended+"/partitions", "3", http.StatusMethodNotAllowed, "has been terminated")

	// The count is shared, and the other region has terminated nothing.
	p.heal()
	b.do("POST "+ended+"/partitions", "3")
	p.heal()
	if err := a.offer("acme/shop/ended-partition-2", pulsar.ProducerMessage{}); err == nil || !strings.Contains(err.Error(), "terminated") {
		t.Errorf("a producer of the added partition got %v", err)
	}
	b.say("acme/shop/ended-partition-2", "open here")

	a.do("PUT "+partly+"/partitions", "2")
	a.do("POST "+partly+"-partition-0/terminate", "")
	a.do("POST "+partly+"/partitions", "3")
	a.say("acme/shop/partly-partition-2", "only the first has ended")
}

func TestRepeatingADeleteThatStoppedHalfWayFinishesIt(t *testing.T) {
	t.Parallel()
	r := start(t, "a")
	const wide = shopTopics + "/wide"
	for _, repeated := range []string{wide + "/partitions", wide + "/partitions?force=true", shop + "?force=true"} {
		r.do("PUT "+wide+"/partitions", "3")
		r.do("PUT "+wide+"/subscription/audit", "")
		// These are the calls that the delete had made to the partitions' owners.
		for partition := range 2 {
			r.do(fmt.Sprint("DELETE ", wide, "-partition-", partition, "?force=true"), "")
		}
		r.do("DELETE "+repeated, "")
		r.await("GET /geminga/v1/ledgers?topic=acme/shop/wide-partition-2", http.StatusOK, "[]")
		r.expect("GET "+wide+"/partitions", "", http.StatusNotFound, "")
	}
}

func TestRefusalsCountRightAndNameTheCommandAndTheRoute(t *testing.T) {
	t.Parallel()
	r := start(t, "a")
	const wide = shopTopics + "/wide"
	r.do("PUT "+wide+"/partitions", "1")
	r.publish(ordersTopic)
	r.publish("acme/shop/wide")
	r.expect("DELETE "+orders, "", http.StatusPreconditionFailed, "has 1 producer and 0 consumers")
	r.expect("DELETE "+wide+"/partitions", "", http.StatusPreconditionFailed, "has 1 producer and 0 consumers: close them, or use --force (force=true)")
	r.expect("DELETE "+wide, "", http.StatusConflict, "please call delete-partitioned-topic (DELETE .../partitions)")
	r.expect("POST "+wide+"/terminate", "", http.StatusMethodNotAllowed, "use partitioned-terminate (POST .../terminate/partitions)")
}
