package cluster

import (
	"fmt"
	"hash/crc32"
	"math"
	"strconv"
	"strings"
	"time"

	"github.com/geminga-mq/geminga/internal/stored"
)

// maxBundles is how many bundles a namespace can start with: they are made in one Change.
const maxBundles = 128

const bundlesPrefix = "bundles/"

// Bundle is the topics of a namespace whose names hash to Low or above and
// below High. The last bundle also holds High itself.
type Bundle struct {
	Namespace string
	Low, High uint32
}

// String returns the range as Pulsar writes it.
func (b Bundle) String() string { return fmt.Sprintf("0x%08x_0x%08x", b.Low, b.High) }

// Contains reports whether a topic of the bundle's namespace, by its full name, is in the bundle.
func (b Bundle) Contains(topic string) bool {
	hash := crc32.ChecksumIEEE([]byte(topic))
	return b.Low <= hash && (hash < b.High || b.High == math.MaxUint32)
}

func (b Bundle) key() string { return fmt.Sprintf("%s%s/%08x", bundlesPrefix, b.Namespace, b.Low) }

func (b Bundle) halves() []Bundle {
	middle := b.Low + (b.High-b.Low)/2
	return []Bundle{{b.Namespace, b.Low, middle}, {b.Namespace, middle, b.High}}
}

// initialBundles cuts a namespace into equal bundles.
func initialBundles(namespace string, count int) []Bundle {
	count = min(max(count, 1), maxBundles)
	width := (math.MaxUint32 + 1) / uint64(count)
	bundles := make([]Bundle, count)
	for i := range uint64(count) {
		bundles[i] = Bundle{Namespace: namespace, Low: uint32(i * width), High: uint32((i + 1) * width)}
	}
	bundles[count-1].High = math.MaxUint32
	return bundles
}

var bundleRecordFormat = stored.Format{Name: "bundle record", Version: 1}

// bundleRecord is what the store has of a bundle: which incarnation of which node owns it.
type bundleRecord struct {
	High        uint32 `json:"high"`
	Node        string `json:"node,omitempty"`
	Incarnation int64  `json:"life,omitempty"`
	// Shed says that the balancer put it there.
	Shed bool `json:"shed,omitempty"`

	bundle   Bundle
	revision int64
	deleted  bool
	// seenAt is when this node learnt of the revision; zero for what it found at start.
	seenAt time.Time
}

func (c bundleRecord) guard() Guard { return Guard{Key: c.bundle.key(), Revision: c.revision} }

// parseBundleRecord reads a record. Of a deleted one, only the namespace and the lower end are known.
func parseBundleRecord(record Record) (bundleRecord, error) {
	path := strings.TrimPrefix(record.Key, bundlesPrefix)
	slash := strings.LastIndexByte(path, '/')
	low, err := strconv.ParseUint(path[slash+1:], 16, 32)
	if err != nil || slash < 0 {
		return bundleRecord{}, fmt.Errorf("%q is not the key of a bundle", record.Key)
	}
	c := bundleRecord{revision: record.Revision, deleted: record.Value == nil}
	if !c.deleted {
		err = bundleRecordFormat.Unmarshal(record.Value, &c)
	}
	c.bundle = Bundle{Namespace: path[:slash], Low: uint32(low), High: c.High}
	return c, err
}
