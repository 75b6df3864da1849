about: The home is gone for a moment, one link is cut, and a standby dies. None of that moves the namespace.
rtt: 80ms
remoteAcks: 1
autoFailover: [us-west, eu-central, ap-south]
steps:
  - isolate us-west
  - wait 700ms
  - heal
  - wait 1s
  - unmoved
  - pause us-west
  - wait 700ms
  - resume us-west
  - wait 1s
  - unmoved
  - cut us-west eu-central
  - wait 6s
  - unmoved
  - heal
  - wait 1s
  - cut-one-way us-west ap-south
  - wait 6s
  - unmoved
  - heal
  - wait 1s
  - kill eu-central
  - wait 6s
  - unmoved
