package broker_test

import (
	"net/http"
	"testing"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/stats"
	"github.com/geminga-mq/geminga/policy"
)

func TestARetentionOfZeroDiffersFromNoneAtEveryLevel(t *testing.T) {
	g := startPolicyBroker(t)
	const zero = `{"retentionTimeInMinutes": 0, "retentionSizeInMB": 0}`
	payloads := kilobytes(100)
	for _, name := range []string{"none", "local", "global"} {
		g.sendAll(g.promptProducer(name), payloads)
	}
	awaitDrop := func(name string) {
		t.Helper()
		g.await("the messages are dropped", name, func(s stats.Topic) bool { return s.StorageSize < 2*smallLedger && s.Evictions.Entries == 0 })
	}
	g.setTopicPolicy("local", "retention", zero)
	g.setTopicPolicy("global", "retention?isGlobal=true", zero)
	awaitDrop("local")
	awaitDrop("global")
	same(t, g.stored("none"), payloads)

	const namespace = "/admin/v2/namespaces/public/default/retention"
	if status, reason := g.request(http.MethodPost, namespace, zero); status != http.StatusNoContent {
		t.Fatal(status, reason)
	}
	awaitDrop("none")
	g.http(http.MethodDelete, namespace)
	g.sendAll(g.promptProducer("none-again"), payloads)
	g.sendAll(g.promptProducer("local"), payloads)
	awaitDrop("local")
	same(t, g.stored("none-again"), payloads)
}

func TestAnInactiveTopicIsKeptWhileItsMessagesAwaitASubscription(t *testing.T) {
	g := startPolicyBroker(t)
	g.publish("t", "m")
	g.setPolicies(policy.Policies{InactiveTopics: &policy.InactiveTopics{Delete: true, After: time.Minute}}, "t")
	g.checkAfter(23 * time.Hour)
	if !g.holdsTopic("t") {
		t.Fatal("the topic was deleted with a message of 23 hours")
	}
	g.checkAfter(25 * time.Hour)
	if g.holdsTopic("t") {
		t.Fatal("the topic is still there after 25 hours")
	}
}
