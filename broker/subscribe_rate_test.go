package broker_test

import (
	"testing"

	"github.com/apache/pulsar-client-go/pulsar"

	"github.com/geminga-mq/geminga/policy"
)

func TestSubscribeRateCountsEachConsumerByItself(t *testing.T) {
	g := startPolicyBroker(t)
	g.idleSubscription("t")
	g.setPolicies(policy.Policies{SubscribeRate: &policy.SubscribeRate{Times: 2, Seconds: 3600}}, "t")
	attach := func(name string) error {
		consumer, err := g.client.Subscribe(pulsar.ConsumerOptions{Topic: "t", SubscriptionName: "s", Name: name})
		if err == nil {
			consumer.Close()
		}
		return err
	}
	check(t, attach("restless"))
	check(t, attach("restless"))
	refused(t, attach("restless"), "ServiceNotReady", "subscribeRate")
	check(t, attach("calm"))
	g.setPolicies(policy.Policies{SubscribeRate: &policy.SubscribeRate{}})
	check(t, attach("restless"))
}
