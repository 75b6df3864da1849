about: A topic's owner is cut off from the rest of its region, while clients still reach it.
regions: [us-west, eu-central]
nodes: 3
steps:
  - pick owner us-west
  - isolate it
  - replaced
  - progress
  - wait 1s
  - heal
