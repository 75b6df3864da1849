about: A home of three nodes hangs until it is replaced, and wakes with its clients' sends waiting for it.
nodes: 3
rate: 100
rtt: 80ms
remoteAcks: 1
autoFailover: [us-west, eu-central, ap-south]
steps:
  - pause us-west
  - home eu-central
  - resume us-west
  - wait 2s
  - unmoved
  - failback us-west
