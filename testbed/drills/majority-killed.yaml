about: Two of three nodes die and return, again and again, under many consumers that ack cumulatively.
regions: [us-west]
nodes: 3
rate: 300
workloads: [cumulative]
consumers: 24
steps:
  - kill-majority us-west
  - wait 7s
  - start us-west
  - progress
  - wait 2s
  - kill-majority us-west
  - wait 7s
  - start us-west
  - progress
  - wait 2s
  - kill-majority us-west
  - wait 7s
  - start us-west
  - progress
  - wait 2s
  - kill-majority us-west
  - wait 7s
  - start us-west
  - progress
  - wait 2s
  - kill-majority us-west
  - wait 7s
  - start us-west
  - progress
  - wait 2s
  - kill-majority us-west
  - wait 7s
  - start us-west
  - progress
  - wait 2s
