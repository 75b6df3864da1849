about: A topic's owner gets a seventh of the time, in fits and starts, and then its whole region does, four times, under many consumers that ack cumulatively.
regions: [us-west, eu-central]
nodes: 3
consumers: 24
steps:
  - pick owner us-west
  - starve it
  - wait 6s
  - starve us-west
  - wait 12s
  - relieve us-west
  - progress
  - wait 1s
  - starve us-west
  - wait 12s
  - relieve us-west
  - progress
  - wait 1s
  - starve us-west
  - wait 12s
  - relieve us-west
  - progress
  - wait 1s
  - starve us-west
  - wait 12s
  - relieve us-west
  - progress
