about: A region's metadata store fills. Its clients go on, through a takeover too, and deleting makes room.
regions: [us-west]
nodes: 3
steps:
  - fill-metadata us-west
  - progress
  - wait 3s
  - pick owner us-west
  - kill it
  - progress
  - free-metadata
  - start it
  - policy us-west maxProducersPerTopic 100
