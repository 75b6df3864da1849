about: The home region is killed, and the namespace moves by itself. The region returns as a standby, and is made the home again.
rtt: 80ms
remoteAcks: 1
autoFailover: [us-west, eu-central, ap-south]
steps:
  - kill us-west
  - home eu-central
  - start us-west
  - wait 2s
  - unmoved
  - failback us-west
