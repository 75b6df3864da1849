package main

func replicatedVerbs() []adminVerb {
	const status = topicRoute + "/subscription/{subscription}/replicatedSubscriptionStatus"
	subscription := option("subscription s", "{subscription}", subscriptionValue, "the subscription").required("audit")
	either := func(r *adminRequest) error {
		if r.body == nil {
			return usagef("set-replicated-subscription-status needs --enable or --disable")
		}
		return nil
	}
	return []adminVerb{
		verb("get-replicated-subscription-status TOPIC", "Show whether a subscription's acks reach other regions", "GET "+status, subscription),
		verb("set-replicated-subscription-status TOPIC", "Start or stop replicating a subscription, in every region", "POST "+status,
			append(enableOrDisable("", "replication"), subscription)...).withPrepare(either),
	}
}
