package cluster

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/geminga-mq/geminga/internal/tasks"
)

const (
	locateTimeout = 10 * time.Second
	relocatePause = 100 * time.Millisecond
)

// Ownership decides which node serves each bundle. Gossip says when a bundle
// needs a new owner; a compare-and-set on its record says who that is.
type Ownership struct {
	node      *Node
	host      Host
	tasks     *tasks.Group
	stopWatch func()
	balancer  balancer

	mu              sync.Mutex
	records         map[string]map[uint32]bundleRecord // by namespace and lower end
	watchedRevision int64                              // the store's revision that records has reached
	loaded          bool                               // the first load is over
	leases          map[string]*BundleLease            // by key
	storeReachable  bool
	storeReachedAt  time.Time
	closing         bool
	changed         chan struct{}
}

// StartOwnership lets this node own bundles, which host serves.
func (n *Node) StartOwnership(ctx context.Context, host Host) (*Ownership, error) {
	o := &Ownership{
		node: n, host: host, tasks: tasks.NewGroup(),
		records: map[string]map[uint32]bundleRecord{}, leases: map[string]*BundleLease{},
		storeReachable: true, storeReachedAt: time.Now(), changed: make(chan struct{}),
	}
	var err error
	o.stopWatch, err = n.store.Watch(ctx, bundlesPrefix, func(record Record) { o.observe(record, true) })
	if err != nil {
		o.tasks.Stop()
		return nil, err
	}
	o.mu.Lock()
	o.loaded = true
	o.announcePhase()
	o.mu.Unlock()
	n.Handle(releaseMethod, o.serveRelease)
	o.tasks.Every(balanceInterval, o.balance)
	o.tasks.Every(storeCheckInterval, o.checkStore)
	o.tasks.Go(o.watchOrphans)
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
		membersChanged := o.node.membersChanged()
		o.mu.Lock()
		c, found := o.find(namespace, wanted)
		lease, changed, storeReachable, closing := o.leases[c.bundle.key()], o.changed, o.storeReachable, o.closing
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
			err = o.reassign(ctx, c)
		case !owned:
		case owner.Name == o.node.self.Name && closing && lease == nil:
			err = o.reassign(ctx, c) // it was given to this node too late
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
func (o *Ownership) Bundles(ctx context.Context, namespace string) ([]Bundle, error) {
	bundleRecords, err := o.read(ctx, namespace)
	if err != nil {
		return nil, err
	}
	var bundles []Bundle
	for _, c := range bundleRecords {
		bundles = append(bundles, c.bundle)
	}
	if len(bundles) > 0 {
		return bundles, nil
	}

	bundles = initialBundles(namespace, o.host.Bundles(namespace))
	o.awaitStartingBrokers(ctx)
	p := o.newPlacement()
	var records []Record
	for _, bundle := range bundles {
		owner, err := p.place(namespace)
		if err != nil {
			return nil, err
		}
		records = append(records, ownerRecord(bundle, owner))
	}
	if err = o.commit(ctx, []Guard{{Key: bundles[0].key()}}, records...); errors.Is(err, ErrConflict) {
		return o.Bundles(ctx, namespace)
	}
	return bundles, err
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
		for _, key := range change.Deletes {
			o.observe(Record{Key: key, Revision: revision}, false)
		}
	}
	return nil
}

// read returns a namespace's records as they are now, in order.
func (o *Ownership) read(ctx context.Context, namespace string) ([]bundleRecord, error) {
	records, err := o.node.store.List(ctx, bundlesPrefix+namespace+"/")
	if err != nil {
		return nil, err
	}
	var bundleRecords []bundleRecord
	for _, record := range records {
		c, err := parseBundleRecord(record)
		if err != nil {
			return nil, err
		}
		if c.bundle.Namespace == namespace { // another's name may begin with this one
			bundleRecords = append(bundleRecords, c)
			o.observe(record, false)
		}
	}
	return bundleRecords, nil
}

// commit writes records, and acts on them without waiting for the watch.
func (o *Ownership) commit(ctx context.Context, guards []Guard, records ...Record) error {
	revision, err := o.node.store.Commit(ctx, Change{Guards: guards, Puts: records})
	if err != nil {
		return err
	}
	for _, record := range records {
		record.Revision = revision
		o.observe(record, false)
	}
	return nil
}

// observe takes in a record from the watch, or one from elsewhere that may be ahead of the watch or behind it.
func (o *Ownership) observe(record Record, fromWatch bool) {
	c, err := parseBundleRecord(record)
	if err != nil {
		o.node.logger.Error("ignoring a bundle", "error", err)
		return
	}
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
	if record.Value == nil {
		delete(o.records[namespace], low)
	}
	if len(o.records[namespace]) == 0 {
		delete(o.records, namespace)
	}
	o.reconcile(record.Key, c)
	o.notifyChange()
}

func (o *Ownership) notifyChange() {
	close(o.changed)
	o.changed = make(chan struct{})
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
func (o *Ownership) Namespaces(ctx context.Context) ([]string, error) {
	records, err := o.node.store.List(ctx, bundlesPrefix)
	if err != nil {
		return nil, err
	}
	var namespaces []string
	for _, record := range records {
		c, err := parseBundleRecord(record)
		if err != nil {
			return nil, err
		}
		namespaces = append(namespaces, c.bundle.Namespace)
	}
	slices.Sort(namespaces)
	return slices.Compact(namespaces), nil
}

// LocalLease returns this node's lease of a topic's bundle, if it has that, and whether the namespace has bundles yet.
// Unlike Locate, it never waits and changes nothing.
func (o *Ownership) LocalLease(namespace, topic string) (lease *BundleLease, hasBundle bool) {
	o.mu.Lock()
	defer o.mu.Unlock()
	c, found := o.find(namespace, func(b Bundle) bool { return b.Contains(topic) })
	if !found {
		return nil, false
	}
	return o.leases[c.bundle.key()], true
}
