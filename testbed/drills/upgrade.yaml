about: Three regions are rolled from the previous release to this build, run mixed, go back, go forward again, and are finalized.
nodes: 3
rate: 100
# The others would find faults of the previous release.
workloads: []
steps:
  # Nodes of both releases in one region, and regions of each, take over from one another.
  - upgrade us-west eu-central-1
  - policy us-west maxProducersPerTopic 100
  - topic-policy eu-central maxSubscriptionsPerTopic 40
  - agree
  - pick owner eu-central
  - kill it
  - progress
  - start it
  - failover us-west ap-south
  - progress
  - failback us-west
  - upgrade eu-central-2 eu-central-3 ap-south
  - topic-policy ap-south maxSubscriptionsPerTopic 50
  - agree
  # The previous release opens all that this build has written, after a crash too.
  - pick owner us-west
  - kill it
  - downgrade it
  - downgrade us-west eu-central ap-south
  - repaired
  - upgrade us-west eu-central ap-south
  # One region is finalized ahead of the others.
  - finalize us-west
  - pick owner us-west
  - kill it
  - progress
  - start it
  - finalize eu-central ap-south
  - policy ap-south maxProducersPerTopic 200
  - pick owner ap-south
  - kill it
  - progress
