package broker_test

import (
	"encoding/json"
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/apache/pulsar-client-go/pulsar"

	"github.com/geminga-mq/geminga/broker/adminapi"
	"github.com/geminga-mq/geminga/broker/internal/stats"
	"github.com/geminga-mq/geminga/cluster/regiontest"
	"github.com/geminga-mq/geminga/policy"
)

// startFailoverRegions starts regions that deduplicate and retain every message, and have heard each other.
func startFailoverRegions(t *testing.T, regions ...string) []policyBroker {
	all := startPolicyRegions(t, regions...)
	all[0].setPolicies(policy.Policies{Deduplication: new(true), Retention: &policy.Retention{Minutes: -1, Megabytes: -1}})
	for _, g := range all {
		regiontest.Eventually(t, "the policies have arrived", func() bool { return g.options.Catalog.Defaults.Inherited(public).Deduplication != nil })
	}
	return all
}

// step takes one step of a failover of public/default.
func (g policyBroker) step(request adminapi.MoveRequest) (p adminapi.MoveProgress) {
	g.t.Helper()
	url := g.options.Node.Self().HTTP + "/geminga/v1/failover/public/default"
	response, err := http.Post(url, "application/json", strings.NewReader(string(must(json.Marshal(request)))))
	check(g.t, err)
	defer response.Body.Close()
	check(g.t, json.NewDecoder(response.Body).Decode(&p))
	return p
}

// stepUntil takes steps until one's outcome has these words.
func (g policyBroker) stepUntil(request adminapi.MoveRequest, words string) {
	g.t.Helper()
	last := ""
	regiontest.Eventually(g.t, "the move says "+words, func() bool {
		if outcome := fmt.Sprint(g.step(request)); outcome != last {
			g.t.Log(outcome)
			last = outcome
		}
		return strings.Contains(last, words)
	})
}

func (g policyBroker) move(request adminapi.MoveRequest) {
	g.t.Helper()
	g.stepUntil(request, "serves the clients")
}

// A producer that starts again in another region counts from zero there. The higher id
// that its name has left behind must not have its messages dropped as duplicates.
func TestAFailoverDropsNothingForASameNameProducersSequenceID(t *testing.T) {
	regions := startFailoverRegions(t, "a", "b")
	a, b := regions[0], regions[1]
	named := func(g policyBroker, name string) pulsar.Producer {
		return g.producer(pulsar.ProducerOptions{Topic: name, Name: "till", DisableBatching: true})
	}
	for name, g := range map[string]policyBroker{"moves": b, "silent": b, "stays": a} {
		former := named(g, name)
		g.sendAll(former, []string{"x", "y", "z"})
		former.Close()
		for _, g := range regions {
			regiontest.Eventually(t, "both have the messages", func() bool { return len(g.stored(name)) == 3 })
		}
	}
	producers := map[string]pulsar.Producer{"moves": named(a, "moves"), "silent": named(a, "silent"), "stays": named(b, "stays")}
	a.sendAll(producers["moves"], []string{"before"})
	b.sendAll(producers["stays"], []string{"before"})

	a.move(adminapi.MoveRequest{From: "a", To: "b"})
	for name, want := range map[string]string{"moves": "x y z before after", "silent": "x y z after", "stays": "x y z before after"} {
		b.await("the producer is in b", name, func(s stats.Topic) bool { return len(s.Publishers) == 1 })
		b.sendAll(producers[name], []string{"after"})
		if got := strings.Join(b.stored(name), " "); got != want {
			t.Errorf("topic %s has %q, want %q", name, got, want)
		}
	}
}

// The target takes the resend of a message for a duplicate, and answers it at once.
func TestAFailoverGivesNoReceiptThatTooFewRegionsBack(t *testing.T) {
	regions := startFailoverRegions(t, "a", "b", "c")
	a, b, c := regions[0], regions[1], regions[2]
	c.refuseCopies("t")
	producer := a.promptProducer("t")
	a.setTopicPolicy("t", "remoteAcks", "2")
	send := a.sendLater(producer, "once")
	regiontest.Eventually(t, "b has the message", func() bool { return len(b.stored("t")) == 1 })
	b.setTopicPolicy("t", "remoteAcks", "2")
	a.awaitRefusalBy("c", "t")
	a.awaitHeldBack("t", 1, send)

	a.stepUntil(adminapi.MoveRequest{From: "a", To: "b", DryRun: true}, "receipts failed")
	a.stepUntil(adminapi.MoveRequest{From: "a", To: "b", DryRun: true, Force: true}, "receipts warning")
	// The step returns once it has given up waiting, and says for what.
	p := a.step(adminapi.MoveRequest{From: "a", To: "b", SkipChecks: true})
	if p.Stage != adminapi.HandingOver || !strings.Contains(p.Detail, "fewer than the 2 regions of policy remoteAcks") {
		t.Fatalf("the move is at %+v, though c lacks a message that b will answer for", p)
	}
	a.await("the producer has been closed", "t", func(s stats.Topic) bool { return len(s.Publishers) == 0 && s.ReceiptsWaiting == 0 })
	if len(send) > 0 {
		t.Fatalf("the send ended with %v, though c lacks its message", <-send)
	}
	c.acceptCopies("t")
	a.move(adminapi.MoveRequest{From: "a", To: "b"})
	check(t, a.outcome(send))
	same(t, c.stored("t"), []string{"local", "once"})
}

func TestAMoveEndsAfterItsCallerHasGone(t *testing.T) {
	regions := startFailoverRegions(t, "a", "b")
	a, b := regions[0], regions[1]
	b.refuseCopies("t")
	producer := a.promptProducer("t")
	a.sendAll(producer, []string{"before"})
	a.awaitRefusalBy("b", "t")
	if p := a.step(adminapi.MoveRequest{From: "a", To: "b", SkipChecks: true}); p.Stage != adminapi.HandingOver {
		t.Fatalf("the move is at %+v, though b lacks a message", p)
	}
	// This has nothing to undo, and is no reason to leave the move where it is.
	if p := a.step(adminapi.MoveRequest{From: "b", Undo: true}); p.Stage != adminapi.Done {
		t.Fatalf("an undo of no move is at %+v", p)
	}
	b.acceptCopies("t")
	check(t, a.outcome(a.sendLater(producer, "after")))
	same(t, b.stored("t"), []string{"local", "before", "after"})
}
