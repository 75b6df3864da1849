about: The only copy of a message is damaged before it has left its region. The status names it, and giving it up frees the rest.
regions: [us-west, eu-central]
steps:
  - kill eu-central
  - progress us-west
  - wait 2s
  - kill us-west
  - damage us-west uncopied
  - start us-west eu-central
  - give-up us-west
