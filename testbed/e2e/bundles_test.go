package e2e

import (
	"cmp"
	"fmt"
	"slices"
	"testing"

	"github.com/apache/pulsar-client-go/pulsaradmin/pkg/utils"
)

func TestAnyNodeAnswers(t *testing.T) {
	t.Parallel()
	_, c := upThree(t)
	check(t, c[0].admin().Tenants().Create(utils.TenantData{Name: "shop", AllowedClusters: []string{west}}))
	check(t, c[1].admin().Namespaces().CreateNamespace("shop/orders"))
	for _, owner := range c {
		topic := c.topicOn(owner, "shop/orders/"+owner.Name)
		name := topicName(t, topic)
		owner.subscribe(topic).Close()
		for i, n := range c {
			n.publish(topic, n.Name) // with only this node's address
			// The balancer may move the topic, but the nodes must come to agree on where it is.
			eventually(t, func() error {
				found, err := n.admin().Topics().Lookup(name)
				check(t, err)
				return equal("owner according to "+n.Name, found.BrokerURL, c.owner(topic).Pulsar)
			})
			admin := n.admin()
			err1 := admin.Subscriptions().Create(name, n.Name, utils.Earliest)
			subscriptions, err2 := admin.Subscriptions().List(name)
			check(t, cmp.Or(err1, err2,
				sameSet("subscriptions", subscriptions, append(c[:i+1].names(), subscription)),
				equal("backlog through "+n.Name, n.stats(topic).Subscriptions[subscription].MsgBacklog, int64(i+1)),
				admin.Topics().Unload(name),
			))
		}
		stranger := c.without(owner.Name)[0]
		check(t, equal("consumed", stranger.command("consume "+topic+" -s "+subscription+" -n 1", "").succeeds(), c[0].Name+"\n"))
		check(t, stranger.admin().Topics().Delete(name, true, true))
	}
	for _, n := range c {
		brokers, err := n.admin().Brokers().GetActiveBrokers(west)
		check(t, cmp.Or(err, equal("brokers", len(brokers), len(c))))
		var topics []string
		n.read("/admin/v2/persistent/shop/orders", &topics)
		check(t, sameSet("topics left", topics, nil))
	}
}

func TestBundlesAreChosenUnloadedAndSplit(t *testing.T) {
	t.Parallel()
	_, c := upThree(t)
	const namespace = "public/six"
	check(t, c[0].admin().Namespaces().CreateNsWithNumBundles(namespace, 6))
	c[1].deduplicate(namespace, true)
	s := c.any().startStream(namespace + "/moving")
	live := c.any().follow(s.topic, "live", true)
	bundles := func(n node) int {
		var listed struct{ NumBundles int }
		n.read("/admin/v2/namespaces/"+namespace+"/bundles", &listed)
		return listed.NumBundles
	}
	check(t, equal("bundles", bundles(c[2]), 6))

	for _, through := range c {
		before := c.owner(s.topic).Name
		through.unloadBundleOf(s.topic)
		s.advance()
		if c.owner(s.topic).Name == before {
			t.Fatalf("the bundle is still on %s", before)
		}
	}
	var seen []string
	for i, through := range c {
		bundle, err := through.admin().Topics().GetBundleRange(topicName(t, s.topic))
		check(t, err)
		if slices.Contains(seen, bundle) {
			t.Fatalf("the topic is still in %s, which was split", bundle)
		}
		seen = append(seen, bundle)
		check(t, through.admin().Namespaces().SplitNamespaceBundle(namespace, bundle, true))
		s.advance()
		check(t, equal("bundles", bundles(c[0]), 7+i))
	}
	check(t, c[0].admin().Namespaces().Unload(namespace))
	s.advance()
	s.finish().expectExact(c.any())
	live.expectExact(s)
}

func (n node) awaitShare(name string, bundles int) {
	n.t.Helper()
	within(n.t, patience, pollSlow, func() error {
		if roll := n.nodesByName(); roll[name].Bundles < bundles {
			return fmt.Errorf("%s has less than its share: %+v", name, roll)
		}
		return nil
	})
}

func TestReturningNodeGetsItsShare(t *testing.T) {
	t.Parallel()
	d, c := upThree(t)
	d.fault("stop", c[2].Name)
	check(t, c[0].admin().Namespaces().CreateNsWithNumBundles("public/wide", 24))
	c[0].deduplicate("public/wide", true)
	topics := c.any().manyProducers("public/wide/topic-", 48)
	for _, n := range c[:2] {
		n.awaitShare(n.Name, 12)
	}

	d.fault("start", c[2].Name)
	c[0].awaitShare(c[2].Name, 7)
	topics.write(t, "the producers have followed")
}
