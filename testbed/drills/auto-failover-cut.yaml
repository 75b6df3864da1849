about: The home cannot send, then cannot hear, and then neither, while clients still reach it.
rtt: 80ms
remoteAcks: 1
autoFailover: [us-west, eu-central, ap-south]
steps:
  - isolate-outbound us-west
  - home eu-central
  - heal
  - failback us-west
  - isolate-inbound us-west
  - home eu-central
  - heal
  - failback us-west
  - isolate us-west
  - home eu-central
  - heal
  - wait 2s
  - unmoved
