version: "2"

linters:
  default: standard
  enable:
    - bodyclose
    - copyloopvar
    - depguard
    - durationcheck
    - errorlint
    - godox
    - misspell
    - nolintlint
    - unconvert
    - usestdlibvars
    - wastedassign
  exclusions:
    generated: strict
    presets:
      - std-error-handling
  settings:
    errorlint:
      errorf: false # %v in place of %w keeps a cause out of the API on purpose
    nolintlint:
      require-explanation: true
      require-specific: true
    # Which folder may import which. In lax mode the longer of the matching allow and deny
    # prefixes wins, so each rule denies the whole module and then lists its exceptions.
    depguard:
      rules:
        cluster:
          list-mode: lax
          files: ["${config-path}/cluster/**"]
          allow:
            - github.com/geminga-mq/geminga/cluster
            - github.com/geminga-mq/geminga/internal/
          deny:
            - {pkg: github.com/geminga-mq/geminga/, desc: "cluster may import only internal"}
        storage:
          list-mode: lax
          files: ["${config-path}/storage/**"]
          allow:
            - github.com/geminga-mq/geminga/storage
            - github.com/geminga-mq/geminga/cluster
            - github.com/geminga-mq/geminga/internal/
          deny:
            - {pkg: github.com/geminga-mq/geminga/, desc: "storage may import only cluster, internal"}
        policy:
          list-mode: lax
          files: ["${config-path}/policy/**"]
          allow:
            - github.com/geminga-mq/geminga/policy
            - github.com/geminga-mq/geminga/cluster
            - github.com/geminga-mq/geminga/internal/
          deny:
            - {pkg: github.com/geminga-mq/geminga/, desc: "policy may import only cluster, internal"}
        geo:
          list-mode: lax
          files: ["${config-path}/geo/**"]
          allow:
            - github.com/geminga-mq/geminga/geo
            - github.com/geminga-mq/geminga/cluster
            - github.com/geminga-mq/geminga/policy
            - github.com/geminga-mq/geminga/internal/
          deny:
            - {pkg: github.com/geminga-mq/geminga/, desc: "geo may import only cluster, policy, internal"}
        replicator:
          list-mode: lax
          files: ["${config-path}/replicator/**"]
          allow:
            - github.com/geminga-mq/geminga/replicator
            - github.com/geminga-mq/geminga/cluster/regiontest
            - github.com/geminga-mq/geminga/storage
            - github.com/geminga-mq/geminga/policy
            - github.com/geminga-mq/geminga/geo
            - github.com/geminga-mq/geminga/internal/
          deny:
            - {pkg: github.com/geminga-mq/geminga/, desc: "replicator may import only storage, policy, geo, internal"}
        broker:
          list-mode: lax
          files: ["${config-path}/broker/**"]
          allow:
            - github.com/geminga-mq/geminga/broker
            - github.com/geminga-mq/geminga/cluster
            - github.com/geminga-mq/geminga/storage
            - github.com/geminga-mq/geminga/policy
            - github.com/geminga-mq/geminga/geo
            - github.com/geminga-mq/geminga/replicator
            - github.com/geminga-mq/geminga/internal/
          deny:
            - {pkg: github.com/geminga-mq/geminga/, desc: "broker may import only cluster, storage, policy, geo, replicator, internal"}
        testbed:
          list-mode: lax
          files: ["${config-path}/testbed/**"]
          allow:
            - github.com/geminga-mq/geminga/testbed
          deny:
            - {pkg: github.com/geminga-mq/geminga/, desc: "the testbed runs the binary, as a user would"}
        deploy:
          list-mode: lax
          files: ["${config-path}/deploy/**"]
          allow:
            - github.com/geminga-mq/geminga/internal/version
          deny:
            - {pkg: github.com/geminga-mq/geminga/, desc: "deploy may import only internal/version"}
        shared:
          list-mode: lax
          files: ["${config-path}/internal/**"]
          allow:
            - github.com/geminga-mq/geminga/internal/
          deny:
            - {pkg: github.com/geminga-mq/geminga/, desc: "every folder imports the shared parts, so they import none"}
        # The testbed can patch binaries, mount disks and corrupt files. Only the commands that inject faults may reach it.
        server:
          list-mode: lax
          files: ["${config-path}/cmd/geminga/internal/**", "!${config-path}/cmd/geminga/internal/testbedcmd/**"]
          deny:
            - {pkg: github.com/geminga-mq/geminga/testbed, desc: "only testbedcmd may use the testbed"}
            - {pkg: github.com/geminga-mq/geminga/cmd/geminga/internal/testbedcmd, desc: "only main may list the testbed's commands"}
        regiontest:
          list-mode: lax
          files: ["!$test"]
          deny:
            - {pkg: github.com/geminga-mq/geminga/cluster/regiontest, desc: "regiontest is for tests"}

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
