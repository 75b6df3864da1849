about: One node's folder is put back from a copy. It catches up, and then has to stand in for another.
regions: [us-west]
nodes: 3
steps:
  - stop us-west-1
  - copy us-west-1
  - start us-west-1
  - progress
  - wait 3s
  - repaired
  - stop us-west-1
  - put-back us-west-1
  - start us-west-1
  - repaired
  - kill us-west-2
  - wipe us-west-2
  - progress
  - start us-west-2
