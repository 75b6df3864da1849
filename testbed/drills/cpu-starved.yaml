about: A topic's owner gets a seventh of the time, in fits and starts, and then its whole region does.
regions: [us-west, eu-central]
nodes: 3
steps:
  - pick owner us-west
  - starve it
  - wait 6s
  - starve us-west
  - wait 10s
  - relieve us-west
