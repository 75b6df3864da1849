// Package config holds a node's settings and reads them from a YAML file,
// GEMINGA_* variables and flags, each over the one before.
//
// The comment above a setting's field is its row in docs/configuration.md: the meaning, in Markdown, and then
// a line "Default: ..." if what Default returns does not tell it all. A section with a comment is one row for
// all of its keys. After a change, run go generate ./internal/config.
package config

//go:generate go test -run TestManualIsUpToDate -update

import (
	"time"

	"github.com/geminga-mq/geminga/internal/auth"
	"github.com/geminga-mq/geminga/internal/certs"
	"github.com/geminga-mq/geminga/internal/memory"
)

// Config is everything that one node is told at start-up.
type Config struct {
	// The node's region. Pulsar's API calls it a cluster.
	// Default: required
	Region string `yaml:"region"`
	// The node's name. Required if `nodes` lists several.
	// Default: `REGION-1`
	Node string `yaml:"node"`
	// Its data folder, relative to the working directory. One process uses it at a time.
	// Default: required
	DataDir string `yaml:"dataDir"`
	// Allows a listener off loopback although it lacks authentication or TLS. It turns off nothing that is configured.
	Insecure bool `yaml:"insecure"`
	// The most memory that the node uses: see [limits](limits.md#memory). At least 256 MiB, and three times `storage.cacheSize` and `broker.publishBuffer` together.
	// Default: `1GiB`, or more if those two need it
	MemoryBudget Size `yaml:"memoryBudget"`

	TLS     TLS           `yaml:"tls"`
	Auth    auth.Settings `yaml:"auth"`
	Log     Log           `yaml:"log"`
	Metrics Metrics       `yaml:"metrics"`

	// All the nodes of the region: see [below](#a-region-of-several-nodes).
	// Default: this node alone
	Nodes    []Node    `yaml:"nodes"`
	External External  `yaml:"external"`
	Listen   Addresses `yaml:"listen"`
	// The `host:port` that others are told to dial. A listener on `0.0.0.0` needs it.
	// Default: as listened on
	Advertise Addresses `yaml:"advertise"`
	// Further addresses of the brokers, for clients in other networks: see [below](#named-listeners).
	Listeners []Listener `yaml:"listeners"`

	// The other regions: see [below](#regions-tenants-and-namespaces).
	Regions []Region `yaml:"regions"`
	// Made once, if missing: see [below](#regions-tenants-and-namespaces).
	Bootstrap Bootstrap `yaml:"bootstrap"`

	Metadata Metadata `yaml:"metadata"`
	Storage  Storage  `yaml:"storage"`
	Broker   Broker   `yaml:"broker"`
}

// Metadata sizes the region's metadata store, and says what to do after a restore of it.
type Metadata struct {
	// The most that the [metadata store](operations.md#a-full-metadata-store) may hold. Give every node the same. An
	// external etcd's own quota counts if it is less. 8 MiB to 64 GiB.
	Quota Size `yaml:"quota"`
	// Any new text, such as the date, lets the node go on with a [restored store](operations.md#restoring-the-metadata)
	// and give up what was stored since. Each text works at one start, so it is safe to leave.
	AcceptRestore string `yaml:"acceptRestore"`
}

type Log struct {
	// `debug`, `info`, `warn` or `error`. The log goes to standard error.
	Level string `yaml:"level"`
	// `text` or `json`.
	Format string `yaml:"format"`
}

type Metrics struct {
	// Gives each topic and subscription [series of its own](monitoring.md#many-topics). Without it they are summed by namespace.
	PerTopic bool `yaml:"perTopic"`
}

// Addresses has one host:port for each of a node's listeners. Load empties that of a listener for
// clients that is not to be opened.
type Addresses struct {
	// Clients. In any listener, port 0 picks a free port.
	Pulsar string `yaml:"pulsar"`
	// Admin API, lookup, and [probes and metrics](monitoring.md).
	HTTP string `yaml:"http"`
	// Clients over TLS, given a certificate.
	// Default: `127.0.0.1:6651`
	PulsarTLS string `yaml:"pulsarTLS"`
	// What `listen.http` serves, over TLS, given a certificate. Any of these four may be `off`.
	// Default: `127.0.0.1:8443`
	HTTPS string `yaml:"https"`
	// The other nodes of the region.
	Node string `yaml:"node"`
	// Other regions.
	Geo string `yaml:"geo"`
}

// External has the URLs of servers that the region uses in place of embedded ones.
type External struct {
	// `http://host:port` or `https://host:port` of each member of an etcd to use in place of embedded members.
	Etcd []string `yaml:"etcd"`
	// For its `https` URLs.
	// Default: the system's authorities; no certificate
	EtcdTLS certs.Files `yaml:"etcdTLS"`
	// The user that logs in to it.
	EtcdUser string `yaml:"etcdUser"`
	// That user's password. The file is read at start-up.
	EtcdPasswordFile string `yaml:"etcdPasswordFile"`

	// `nats://host:port` or `tls://host:port` of each server of a NATS to use in place of the embedded ones. Other
	// regions dial it. Here and in a region's `geo`, a URL may hold `user:password@` or `token@`.
	NATS []string `yaml:"nats"`
	// For `tls://` URLs, here and in a region's `geo`.
	// Default: the system's authorities; no certificate
	NATSTLS certs.Files `yaml:"natsTLS"`
	// A NATS `.creds` file, for the URLs here and in a region's `geo`.
	NATSCredentialsFile string `yaml:"natsCredentialsFile"`
}

type Region struct {
	Name   string   `yaml:"name"`
	Geo    []string `yaml:"geo"`    // host:port, as this node dials it
	Pulsar string   `yaml:"pulsar"` // pulsar://host:port, for clients
	HTTP   string   `yaml:"http"`   // http://host:port, for clients

	Listeners []RegionListener `yaml:"listeners"`
}

// Bootstrap lists what is made once, if it is missing.
type Bootstrap struct {
	Tenants    []Tenant    `yaml:"tenants"`
	Namespaces []Namespace `yaml:"namespaces"`
}

type Tenant struct {
	Name    string   `yaml:"name"`
	Regions []string `yaml:"regions"`
}

type Namespace struct {
	Name        string   `yaml:"name"`        // tenant/namespace
	Regions     []string `yaml:"regions"`     // where it is served
	Replication []string `yaml:"replication"` // where its messages are copied
}

// Storage says how messages are kept, and sizes the node's use of memory and disk for them.
type Storage struct {
	// How many bookies keep each ledger. Odd, and at most the number of bookies. A majority must sync each entry.
	// Default: `3`; `1` with one bookie
	Copies int `yaml:"copies"`
	// How long a bookie may be down before its ledgers are copied to another. 1 s to 30 days.
	RepairDelay Duration `yaml:"repairDelay"`
	// How long a topic with no subscription and no retention policy [keeps its messages](architecture.md#trimming). 1 s to 10 years.
	UnsubscribedRetention Duration `yaml:"unsubscribedRetention"`

	// Memory for the newest messages of all topics. At least 1 MiB.
	// Default: `memoryBudget` / 32
	CacheSize Size `yaml:"cacheSize"`
	// A topic starts a new ledger at this size. 64 KiB to 16 GiB.
	LedgerSize Size `yaml:"ledgerSize"`
	// The node starts a new Badger volume at this size. At least 1 MiB.
	VolumeSize Size `yaml:"volumeSize"`
	// With less disk free than this, producers are refused. At least 1 MiB.
	DiskReserve Size `yaml:"diskReserve"`
	// The most that the node's ledgers may take up, as if the disk had this size. A `diskReserve` of up to 1 GiB
	// shrinks to an eighth of it. At least 64 MiB.
	// Default: `0`, for none
	DiskLimit Size `yaml:"diskLimit"`
}

type Broker struct {
	// Clients reach every broker through the address that they first dialled, such as a balancer's: any broker relays
	// to a topic's owner, and each port for clients serves both the binary protocol and HTTP. See
	// [one address](deploying.md#one-address-for-a-region).
	SingleAddress bool `yaml:"singleAddress"`
	// The largest message or batch. 1 KiB to 32 MiB.
	MaxMessageSize Size `yaml:"maxMessageSize"`
	// How often a silent client is pinged. 100 ms to 1 h.
	KeepAlive Duration `yaml:"keepAlive"`
	// Bytes received but not yet stored. Beyond it, producers wait. At least `maxMessageSize`.
	// Default: `memoryBudget` / 16
	PublishBuffer Size `yaml:"publishBuffer"`
	// The most bytes a second that this region sends to each other region. Its live brokers take equal parts, so give
	// them all the same value. At least 64 KiB. See [slow links](geo-replication.md#slow-and-shared-links).
	// Default: `0`, for none
	MaxLinkBandwidth Size `yaml:"maxLinkBandwidth"`

	// The most connections of the binary protocol, and as many of HTTP. See [limits](limits.md).
	MaxConnections int `yaml:"maxConnections"`
	// The same for each IP address; 0 is no limit.
	MaxConnectionsPerAddress int `yaml:"maxConnectionsPerAddress"`
	// The most producers and consumers on this node, together.
	MaxProducersAndConsumers int `yaml:"maxProducersAndConsumers"`
	// With so many topics loaded, this node makes no more on a client's first use.
	MaxTopics int `yaml:"maxTopics"`
	// The most subscriptions of a topic, readers included, whatever its policies say.
	MaxSubscriptionsPerTopic int `yaml:"maxSubscriptionsPerTopic"`
}

// Default returns the defaults. Region, Node and DataDir have none.
func Default() Config {
	return Config{
		MemoryBudget: memory.Default,
		Log:          Log{Level: "info", Format: "text"},
		Metrics:      Metrics{PerTopic: true},
		Listen: Addresses{
			Pulsar: "127.0.0.1:6650",
			HTTP:   "127.0.0.1:8080",
			Node:   "127.0.0.1:6660",
			Geo:    "127.0.0.1:6670",
		},
		Metadata: Metadata{Quota: 8 * GiB},
		Storage: Storage{
			Copies: 1, RepairDelay: Duration(time.Minute), UnsubscribedRetention: Duration(24 * time.Hour),
			CacheSize: 32 * MiB, LedgerSize: 64 * MiB, VolumeSize: 512 * MiB, DiskReserve: GiB,
		},
		Broker: Broker{
			MaxMessageSize: 5 * MiB, KeepAlive: Duration(30 * time.Second), PublishBuffer: 64 * MiB,
			MaxConnections: 20_000, MaxProducersAndConsumers: 500_000, MaxTopics: 100_000, MaxSubscriptionsPerTopic: 10_000,
		},
	}
}

// Standalone returns the settings of a node that is a deployment by itself. Nobody dials its node
// and geo listeners, so they take free ports.
func Standalone() Config {
	c := Default()
	c.Region, c.DataDir = "standalone", "geminga-data/standalone"
	c.Listen.Node, c.Listen.Geo = "127.0.0.1:0", "127.0.0.1:0"
	c.Bootstrap = Bootstrap{
		Tenants: []Tenant{{Name: "public", Regions: []string{c.Region}}, {Name: "sample", Regions: []string{c.Region}}},
		Namespaces: []Namespace{
			{Name: "public/default", Regions: []string{c.Region}, Replication: []string{c.Region}},
			{Name: "sample/standalone/ns1", Regions: []string{c.Region}, Replication: []string{c.Region}},
		},
	}
	return c
}
