about: A region grows from one node to three, and then loses the first with its disk.
regions: [us-west]
nodes: 3
steps:
  - wait 3s
  - grow us-west
  - progress
  - repaired
  - kill us-west-1
  - wipe us-west-1
  - progress
  - start us-west-1
