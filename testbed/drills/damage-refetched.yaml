about: A region's only copy of a message is damaged, after a crash and after a stop. Another region holds it, so nothing is lost.
regions: [us-west, eu-central]
steps:
  - wait 1s
  - kill us-west
  - damage us-west copied
  - start us-west
  - progress
  - stop eu-central
  - damage eu-central copied
  - start eu-central
