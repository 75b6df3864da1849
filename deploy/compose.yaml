# Three secured regions of one node each. See docs/deploying.md.
#
#   docker compose run --rm --build init    # once
#   docker compose up --detach --wait
name: geminga

x-container: &container
  image: geminga
  pull_policy: never
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-node: &node
  <<: *container
  restart: unless-stopped
  stop_grace_period: 45s
  healthcheck:
    test: [CMD, /usr/bin/geminga, admin, brokers, healthcheck, --tls-ca, /etc/geminga/ca.pem]
    interval: 10s
    start_period: 1m
    start_interval: 1s

services:
  init:
    <<: *container
    build: ..
    profiles: [tools]
    network_mode: none
    command: [init, --dir, /etc/geminga, --data-dir, /var/lib/geminga, --hosts, "us-west,eu-central,ap-south", --front, localhost]
    volumes: ["deployment:/etc/geminga"]

  # Each of the others sees only its own folder of what init wrote. It publishes one port, for Pulsar's protocol and
  # HTTPS alike. That is a listener of its own, so that a failover sends a client on the host to another published port.
  us-west:
    <<: *node
    ports: ["127.0.0.1:6651:7651"]
    environment:
      GEMINGA_URL: https://us-west:8443
      GEMINGA_BROKER_SINGLE_ADDRESS: "true"
      GEMINGA_LISTENERS: '[{name: host, singleAddress: true, listen: "0.0.0.0:7651", advertise: "pulsar+ssl://localhost:6651"}]'
    volumes:
      - {type: volume, source: deployment, target: /etc/geminga, read_only: true, volume: {subpath: us-west-1}}
      - us-west:/var/lib/geminga

  eu-central:
    <<: *node
    ports: ["127.0.0.1:6652:7651"]
    environment:
      GEMINGA_URL: https://eu-central:8443
      GEMINGA_BROKER_SINGLE_ADDRESS: "true"
      GEMINGA_LISTENERS: '[{name: host, singleAddress: true, listen: "0.0.0.0:7651", advertise: "pulsar+ssl://localhost:6652"}]'
    volumes:
      - {type: volume, source: deployment, target: /etc/geminga, read_only: true, volume: {subpath: eu-central-1}}
      - eu-central:/var/lib/geminga

  ap-south:
    <<: *node
    ports: ["127.0.0.1:6653:7651"]
    environment:
      GEMINGA_URL: https://ap-south:8443
      GEMINGA_BROKER_SINGLE_ADDRESS: "true"
      GEMINGA_LISTENERS: '[{name: host, singleAddress: true, listen: "0.0.0.0:7651", advertise: "pulsar+ssl://localhost:6653"}]'
    volumes:
      - {type: volume, source: deployment, target: /etc/geminga, read_only: true, volume: {subpath: ap-south-1}}
      - ap-south:/var/lib/geminga

  # The command line, as the superuser: docker compose run --rm cli status
  cli:
    <<: *container
    profiles: [tools]
    command: [status]
    environment:
      GEMINGA_URL: https://us-west:8443
      GEMINGA_CA_FILE: /etc/geminga/ca.pem
      GEMINGA_TOKEN_FILE: /etc/geminga/token
    volumes:
      - {type: volume, source: deployment, target: /etc/geminga, read_only: true, volume: {subpath: admin}}

volumes:
  deployment:
  us-west:
  eu-central:
  ap-south:
