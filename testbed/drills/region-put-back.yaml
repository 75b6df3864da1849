about: A region's folder is put back from a copy, and again while it is cut off. It is heard and refilled.
regions: [us-west, eu-central]
steps:
  - stop us-west
  - copy us-west
  - start us-west
  - progress
  - wait 3s
  - stop us-west
  - put-back us-west
  - start us-west
  - progress
  - stop us-west
  - start us-west
  - progress
  - stop eu-central
  - copy eu-central
  - start eu-central
  - progress
  - wait 1s
  - stop eu-central
  - put-back eu-central
  # Unable to hear of it, the region writes past the numbers that the other already has.
  - isolate eu-central
  - start eu-central
  - progress
  - wait 5s
  - heal
