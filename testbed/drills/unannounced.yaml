about: Clients turn up in another region with no command first, and again where their names have run before.
remoteAcks: 1
steps:
  - kill us-west
  - repoint us-west eu-central
  - progress
  - wait 1s
  - start us-west
  - progress
  - wait 3s
  - kill eu-central
  - repoint us-west us-west
  - repoint eu-central us-west
  - progress
  - start eu-central
  # These two leave a region that runs.
  - repoint eu-central eu-central
  - progress
  - repoint us-west eu-central
  - progress
