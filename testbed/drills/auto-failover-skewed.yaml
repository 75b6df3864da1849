about: Three clocks are minutes apart, and homes are cut off and killed. With no remoteAcks, each hands over what it had not sent.
rtt: 80ms
autoFailover: [us-west, eu-central, ap-south]
steps:
  - stop eu-central
  - skew eu-central +5m
  - start eu-central
  - wait 1s
  - unmoved
  - stop ap-south
  - skew ap-south -7m
  - start ap-south
  - wait 1s
  - unmoved
  - failback ap-south
  # By its own clock, this home has minutes left.
  - isolate ap-south
  - home us-west eu-central
  - heal
  - failback eu-central
  - kill eu-central
  - home us-west ap-south
  - start eu-central
  - wait 2s
  - unmoved
