package admin_test

import (
	"fmt"
	"net/http"
	"sync"
	"testing"

	"github.com/geminga-mq/geminga/cluster/regiontest"
)

func TestAnIsolationPolicyMovesTopicsAndTheirPoliciesToItsBrokers(t *testing.T) {
	all := startSeveral(t)
	spread(t, all)
	all[0].do("POST "+wideOrders+"/maxProducers", "1")
	allAt := func(owner int) {
		t.Helper()
		for i := range 12 {
			partition := fmt.Sprint("acme/wide/orders-partition-", i)
			regiontest.Eventually(t, partition+" has moved", func() bool { return all[0].ownerOf(partition, all) == owner })
			if all[0].takesTwo(partition) {
				t.Fatalf("%s has lost its policy", partition)
			}
		}
	}
	all[0].do("POST /admin/v2/clusters/a/namespaceIsolationPolicies/own", `{"namespaces":["acme/wide"],"primary":["n1"],"secondary":["n2"],
		"auto_failover_policy":{"policy_type":"min_available","parameters":{"min_limit":"1","usage_threshold":"80"}}}`)
	allAt(1)
	all[1].crash()
	allAt(2)
}

func TestPolicyCallsOutliveMovesOfTheEvents(t *testing.T) {
	all := startSeveral(t)
	all[0].do("PUT "+wide, `{"bundles":{"numBundles":6}}`)
	const calls = 20
	var writing sync.WaitGroup
	for i, r := range all[:3] {
		path := fmt.Sprint("/admin/v2/persistent/acme/wide/t", i)
		r.do("PUT "+path, "")
		writing.Go(func() {
			for n := range calls {
				r.expect(fmt.Sprintf("POST %s/maxConsumers?isGlobal=%t", path, i == 0), fmt.Sprint(100+n), http.StatusNoContent, "")
				all[(i+1)%3].expect("GET "+path+"/maxConsumers?applied=true", "", http.StatusOK, fmt.Sprint(100+n))
			}
		})
	}
	for range 3 {
		all[0].expect("PUT "+wide+"/unload", "", http.StatusNoContent, "")
	}
	writing.Wait()
	if events := all[0].messages("acme/wide/__change_events"); len(events) != 3*calls {
		t.Errorf("got %d events", len(events))
	}
}
