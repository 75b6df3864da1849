package cluster

import (
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"math"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/stored"
	"github.com/geminga-mq/geminga/internal/tasks"
)

const (
	locateTimeout = 10 * time.Second
	relocatePause = 100 * time.Millisecond
)

type Ownership struct {
	node    *Node
	host    Host
	tasks   *tasks.Group
	changed tasks.Broadcast // of records, leases and storeReachable
	counts  balanceCounts

	// Only balance uses these.
	meter            loadMeter
	unbalancedRounds int // rounds in a row in which there was something to shed

	mu              sync.Mutex
	records         map[string]map[uint32]bundleRecord // by namespace and lower end
	watchedRevision int64                              // the store's revision that records has reached
	loaded          bool                               // the first load is over
	leases          map[string]*BundleLease            // by key
	storeReachable  bool
	storeReachedAt  time.Time
	closing         bool
}

// StartOwnership lets this node own bundles, which host serves.
func (n *Node) StartOwnership(ctx context.Context, host Host) (*Ownership, error) {
	o := &Ownership{
		node: n, host: host, tasks: tasks.NewGroup(),
		records: map[string]map[uint32]bundleRecord{}, leases: map[string]*BundleLease{},
		storeReachable: true, storeReachedAt: time.Now(),
	}
	stopWatch, err := n.store.Watch(ctx, bundlesPrefix, func(record Record) {
		if c, err := parseBundleRecord(record); err == nil {
			o.observe(c, true)
		} else {
			n.logger.Error("ignoring a bundle", "error", err)
		}
	})
	if err != nil {
		o.tasks.Stop()
		return nil, err
	}
	o.tasks.OnStop(stopWatch)
	o.mu.Lock()
	o.loaded = true
	o.announcePhase()
	o.mu.Unlock()
	n.Serve(releaseMethod, o.tasks.Go, errors.New("it is shutting down"), o.serveRelease)
	o.tasks.Every(balanceInterval, o.balance)
	o.tasks.Every(storeCheckInterval, o.checkStore)
	o.tasks.NowAndEvery(10*time.Millisecond, o.watchOrphans) // changes come in bursts
	return o, nil
}

// Locate returns the node that owns a topic, with the lease if that is this node.
// It finds an owner if there is none, and waits out a hand-over. Errors are temporary.
func (o *Ownership) Locate(ctx context.Context, namespace, topic string) (Member, *BundleLease, error) {
	owner, lease, err := o.locate(ctx, namespace, func(b Bundle) bool { return b.Contains(topic) })
	if err != nil {
		err = fmt.Errorf("finding the owner of %s: %w", topic, err)
	}
	return owner, lease, err
}

func (o *Ownership) locate(ctx context.Context, namespace string, wanted func(Bundle) bool) (Member, *BundleLease, error) {
	ctx, cancel := context.WithTimeout(ctx, locateTimeout)
	defer cancel()
	for {
		membersChanged := o.node.membersChanged.Next()
		o.mu.Lock()
		c, found := o.find(namespace, wanted)
		lease, changed, storeReachable, closing := o.leases[c.bundle.key()], o.changed.Next(), o.storeReachable, o.closing
		o.mu.Unlock()

		var err error
		owner, owned := o.ownerOf(c)
		switch {
		case !storeReachable:
			err = fmt.Errorf("node %s is cut off from its region", o.node.self.Name)
		case !found:
			_, err = o.Bundles(ctx, namespace)
		case lease != nil && !lease.Ended():
			<-lease.announced
			return owner.Member, lease, nil
		case !owned && o.mayTakeOver(c):
			err = o.assign(ctx, o.newPlacement(), c.guard(), c.bundle)
		case !owned:
		case owner.Name == o.node.self.Name && closing && lease == nil:
			err = o.assign(ctx, o.newPlacement(), c.guard(), c.bundle) // it was given to this node too late
		case owner.Name != o.node.self.Name && o.node.seemsAlive(ctx, owner.Name):
			return owner.Member, nil, nil
		}
		if err != nil && !errors.Is(err, ErrConflict) {
			return Member{}, nil, err
		}
		select {
		case <-changed:
		case <-membersChanged:
		case <-time.After(relocatePause):
		case <-ctx.Done():
			return Member{}, nil, fmt.Errorf("node %s does not answer, and no other has taken over", c.Node)
		}
	}
}

// Bundles returns a namespace's bundles in order, making them on first use.
func (o *Ownership) Bundles(ctx context.Context, namespace string) (bundles []Bundle, err error) {
	bundleRecords, err := o.read(ctx, namespace)
	for _, c := range bundleRecords {
		bundles = append(bundles, c.bundle)
	}
	if err != nil || len(bundles) > 0 {
		return bundles, err
	}

	bundles = initialBundles(namespace, o.host.Bundles(namespace))
	o.awaitStartingBrokers(ctx)
	if err = o.assign(ctx, o.newPlacement(), Guard{Key: bundles[0].key()}, bundles...); errors.Is(err, ErrConflict) {
		return o.Bundles(ctx, namespace)
	}
	return bundles, err
}

// CreateBundles gives a new namespace bundles that are cut at some hashes, in place of equal ones. It returns
// ErrConflict if the namespace has bundles already.
func (o *Ownership) CreateBundles(ctx context.Context, namespace string, at []uint32) error {
	bundles, err := Bundle{namespace, 0, math.MaxUint32}.cut(at)
	if err != nil {
		return err
	}
	return o.assign(ctx, o.newPlacement(), Guard{Key: bundles[0].key()}, bundles...)
}

// Owners returns the node that each bundle of the region is assigned to.
func (o *Ownership) Owners() map[Bundle]string {
	o.mu.Lock()
	defer o.mu.Unlock()
	owners := map[Bundle]string{}
	for c := range o.allRecords {
		owners[c.bundle] = c.Node
	}
	return owners
}

// DeleteBundles removes the bundles of a namespace that has been deleted.
func (o *Ownership) DeleteBundles(ctx context.Context, namespace string) error {
	bundleRecords, err := o.read(ctx, namespace)
	if err != nil {
		return err
	}
	// From the top, so that the first bundle, whose absence allows new ones, goes last.
	slices.Reverse(bundleRecords)
	for some := range slices.Chunk(bundleRecords, maxBundles) {
		var change Change
		for _, c := range some {
			change.Deletes = append(change.Deletes, c.bundle.key())
		}
		revision, err := o.node.store.Commit(ctx, change)
		if err != nil {
			return err
		}
		for _, c := range some {
			o.observe(bundleRecord{bundle: c.bundle, revision: revision, deleted: true}, false)
		}
	}
	return nil
}

// read returns a namespace's records as they are now, in order.
func (o *Ownership) read(ctx context.Context, namespace string) ([]bundleRecord, error) {
	records, err := o.list(ctx, namespace+"/")
	// Another's name may begin with this one.
	records = slices.DeleteFunc(records, func(c bundleRecord) bool { return c.bundle.Namespace != namespace })
	for _, c := range records {
		o.observe(c, false)
	}
	return records, err
}

func (o *Ownership) list(ctx context.Context, prefix string) (parsed []bundleRecord, err error) {
	records, err := o.node.store.List(ctx, bundlesPrefix+prefix)
	for _, record := range records {
		c, err := parseBundleRecord(record)
		if err != nil {
			return nil, err
		}
		parsed = append(parsed, c)
	}
	return parsed, err
}

// assign finds owners for bundles, and records them all or none.
func (o *Ownership) assign(ctx context.Context, p placement, guard Guard, bundles ...Bundle) error {
	var records []bundleRecord
	for _, bundle := range bundles {
		c, err := p.place(bundle)
		if err != nil {
			return err
		}
		records = append(records, c)
	}
	return o.commit(ctx, guard, records...)
}

// commit writes records, and acts on them without waiting for the watch.
func (o *Ownership) commit(ctx context.Context, guard Guard, records ...bundleRecord) error {
	change := Change{Guards: []Guard{guard}}
	for _, c := range records {
		c.High = c.bundle.High
		change.Puts = append(change.Puts, Record{Key: c.bundle.key(), Value: bundleRecordFormat.Marshal(c)})
	}
	revision, err := o.node.store.Commit(ctx, change)
	if err != nil {
		return err
	}
	for _, c := range records {
		c.revision = revision
		o.observe(c, false)
	}
	return nil
}

// observe takes in a record from the watch, or one from elsewhere that may be ahead of the watch or behind it.
func (o *Ownership) observe(c bundleRecord, fromWatch bool) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if fromWatch {
		o.watchedRevision = max(o.watchedRevision, c.revision)
	} else if c.revision < o.watchedRevision {
		return
	}
	namespace, low := c.bundle.Namespace, c.bundle.Low
	if c.revision <= o.records[namespace][low].revision {
		return
	}
	if o.records[namespace] == nil {
		o.records[namespace] = map[uint32]bundleRecord{}
	}
	if o.loaded {
		c.seenAt = time.Now()
	}
	o.records[namespace][low] = c
	if c.deleted {
		delete(o.records[namespace], low)
	}
	if len(o.records[namespace]) == 0 {
		delete(o.records, namespace)
	}
	o.reconcile(c.bundle.key(), c)
	o.changed.Notify()
}

func (o *Ownership) find(namespace string, wanted func(Bundle) bool) (bundleRecord, bool) {
	for _, c := range o.records[namespace] {
		if wanted(c.bundle) {
			return c, true
		}
	}
	return bundleRecord{}, false
}

func (o *Ownership) allRecords(yield func(bundleRecord) bool) {
	for _, namespace := range o.records {
		for _, c := range namespace {
			if !yield(c) {
				return
			}
		}
	}
}

// Namespaces returns those that have bundles on record, sorted.
func (o *Ownership) Namespaces(ctx context.Context) (namespaces []string, err error) {
	records, err := o.list(ctx, "")
	for _, c := range records {
		namespaces = append(namespaces, c.bundle.Namespace)
	}
	slices.Sort(namespaces)
	return slices.Compact(namespaces), err
}

// LocalLease returns this node's lease of a topic's bundle, if it has that, and whether the namespace has bundles yet.
// Unlike Locate, it never waits and changes nothing.
func (o *Ownership) LocalLease(namespace, topic string) (lease *BundleLease, hasBundle bool) {
	o.mu.Lock()
	defer o.mu.Unlock()
	c, found := o.find(namespace, func(b Bundle) bool { return b.Contains(topic) })
	return o.leases[c.bundle.key()], found
}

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
func (b Bundle) Contains(topic string) bool { return b.Holds(Hash(topic)) }

// Holds is Contains for a hash.
func (b Bundle) Holds(hash uint32) bool {
	return b.Low <= hash && (hash < b.High || b.High == math.MaxUint32)
}

func (b Bundle) key() string { return fmt.Sprintf("%s%s/%08x", bundlesPrefix, b.Namespace, b.Low) }

// Hash returns the place of a topic, by its full name, in the range that bundles divide.
func Hash(topic string) uint32 { return crc32.ChecksumIEEE([]byte(topic)) }

// Middle is where the bundle is halved.
func (b Bundle) Middle() uint32 { return b.Low + (b.High-b.Low)/2 }

// cut returns the parts between some hashes, which must rise and lie within the bundle.
func (b Bundle) cut(at []uint32) (parts []Bundle, err error) {
	if len(at) >= maxBundles {
		return nil, errcode.Invalid.Errorf("a range is cut into at most %d bundles at once, not %d", maxBundles, len(at)+1)
	}
	low := b.Low
	for _, high := range append(slices.Clone(at), b.High) {
		if high <= low {
			return nil, errcode.Invalid.Errorf("bundle %s is too narrow to split at %d", b, at)
		}
		parts, low = append(parts, Bundle{b.Namespace, low, high}), high
	}
	return parts, nil
}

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
