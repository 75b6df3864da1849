about: Faults of nodes, disks and links, policy changes, and planned, unannounced and automatic moves, drawn from the seed.
nodes: any
rate: 100
steps:
  - chaos 4
