# Every setting, at the value that `geminga standalone` uses.
#
#   geminga standalone --config configs/standalone.yaml
#
# GEMINGA_* variables win over this file, and flags over both: see docs/configuration.md.

region: standalone
node: standalone-1                # default: the region's name and "-1"
dataDir: geminga-data/standalone  # relative to the working directory

# A listener off loopback needs auth and tls, unless this is true. `geminga init` writes both.
insecure: false

# The most memory that the node uses. Its buffers are sized from it: see docs/limits.md.
memoryBudget: 1GiB

# Certificates and secrets are named by file, relative to this one. See docs/security.md.
tls:
  cert:     # this node's, which names its region
  key:
  ca:       # vouches for other nodes and regions
  clients:  # in place of those three, for clients
    cert:
    key:
    ca:

auth:
  tokens:
    secretFile:
    publicKeyFile:
    jwks:       # an https URL, or a file
    issuer:     # with no keys, an OpenID provider's URL
    audience:   # required if the keys are fetched
    roleClaim:  # default: sub
  issuers:      # a list of more sources of tokens, each with the settings of tokens
  issuerCAFile:
  passwordFile:
  clientCertificates: false
  superusers:
  metricsRoles:
  anonymousRole:
  revealMissingTenants: false

log:
  level: info   # debug, info, warn or error
  format: text  # text or json

metrics:
  perTopic: true  # false sums the series of topics and subscriptions by namespace

# The nodes of a region that has several. three-nodes.yaml is an example.
nodes: []

# Servers to use in place of the embedded ones.
external:
  etcd: []  # http://host:port, or https
  etcdTLS: {ca: , cert: , key: }
  etcdUser:
  etcdPasswordFile:
  nats: []  # nats://host:port, or tls
  natsTLS: {ca: , cert: , key: }
  natsCredentialsFile:

# Where the node listens. Port 0 picks a free one.
listen:
  pulsar: 127.0.0.1:6650  # clients
  http: 127.0.0.1:8080    # admin API, lookup and /metrics
  node: 127.0.0.1:0       # the other nodes of the region
  geo: 127.0.0.1:0        # other regions
  # With a certificate these two open, and the plain ones only if they are written, as above. Any of the four may be off.
  pulsarTLS:              # default: 127.0.0.1:6651
  https:                  # default: 127.0.0.1:8443

# The host:port that others are told to dial, if that is not the one listened on.
# A listener on 0.0.0.0 needs it.
advertise:
  pulsar:
  http:
  node:
  geo:
  pulsarTLS:
  https:

# Further addresses for clients in other networks, each with a name: see docs/configuration.md.
listeners:

# Other regions. three-regions/ has examples.
regions: []

# Made once, if missing. What an admin changes or deletes later stays so.
bootstrap:
  tenants:
    - name: public
      regions: [standalone]      # the regions that the tenant may use
    - name: sample
      regions: [standalone]
  namespaces:
    - name: public/default
      regions: [standalone]      # where it is served
      replication: [standalone]  # the regions that copy its messages to each other
    - name: sample/standalone/ns1  # in the older form, which pins it to a region
      regions: [standalone]
      replication: [standalone]

metadata:
  quota: 8GiB        # from three quarters of it, new topics and admin writes are refused
  acceptRestore: ""  # any new text lets the node go on, once, with a metadata store that was restored from a backup

storage:
  copies: 1           # bookies that keep each ledger; 3 in a region that has as many
  repairDelay: 1m     # how long a bookie may be down before its ledgers are copied to another
  unsubscribedRetention: 24h  # how long a topic with no subscription and no retention policy keeps its messages
  cacheSize: 32MiB    # memory for the newest messages of all topics; default: memoryBudget / 32
  ledgerSize: 64MiB   # a topic starts a new ledger at this size; disk is trimmed by whole ledgers
  volumeSize: 512MiB  # the node starts a new Badger volume at this size
  diskReserve: 1GiB   # with less disk free than this, producers are refused
  diskLimit: 0        # the most that this node's ledgers may take up; 0 for no limit

broker:
  singleAddress: false  # true: clients reach every broker through the address that they first dialled
  maxMessageSize: 5MiB
  keepAlive: 30s        # how often a silent client is pinged
  publishBuffer: 64MiB  # bytes received but not yet stored; default: memoryBudget / 16
  maxConnections: 20000        # of the binary protocol, and as many of HTTP
  maxConnectionsPerAddress: 0  # no limit
  maxProducersAndConsumers: 500000
  maxTopics: 100000            # beyond it, none is made on first use
  maxSubscriptionsPerTopic: 10000
