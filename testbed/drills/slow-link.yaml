about: Links are slow, and full of backlog after each cut. None of that moves the namespace.
rtt: 80ms
bandwidth: 3Mbit
rate: 50
autoFailover: [us-west, eu-central, ap-south]
patience: 2m
steps:
  - wait 2s
  - cut us-west eu-central
  - wait 4s
  - heal
  - progress
  - unmoved
  - isolate ap-south
  - wait 15s
  - heal
  - wait 3s
  - unmoved
  - cut us-west ap-south
  - wait 3s
  - heal
  - wait 3s
  - unmoved
