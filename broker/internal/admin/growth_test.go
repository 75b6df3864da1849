package admin_test

import "testing"

func TestOnlyAddedPartitionsInheritSubscriptions(t *testing.T) {
	const grown = "/admin/v2/persistent/acme/shop/grown"
	r := start(t, "a")
	r.expect("PUT "+grown+"/partitions", "2", 204, "")
	r.expect("PUT "+grown+"-partition-0/subscription/first-only", "", 204, "")
	r.expect("PUT "+grown+"/subscription/everywhere?replicated=true", "", 204, "")

	// A script applies the count that the topic has, then a larger one, and that again.
	for _, count := range []string{"2", "3", "3"} {
		r.expect("POST "+grown+"/partitions", count, 204, "")
		r.expect("GET "+grown+"-partition-1/subscriptions", "", 200, `["everywhere"]`)
	}
	r.expect("GET "+grown+"-partition-2/subscriptions", "", 200, `["everywhere","first-only"]`)
	r.expect("GET "+grown+"-partition-2/subscription/everywhere/replicatedSubscriptionStatus", "", 200, "true")
	r.expect("GET "+grown+"-partition-2/subscription/first-only/replicatedSubscriptionStatus", "", 200, "false")

	r.expect("DELETE "+grown+"-partition-2/subscription/first-only", "", 204, "")
	r.expect("POST "+grown+"/partitions", "3", 204, "")
	r.expect("GET "+grown+"-partition-2/subscriptions", "", 200, `["everywhere"]`)
}
