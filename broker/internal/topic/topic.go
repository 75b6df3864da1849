package topic

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/compaction"
	"github.com/geminga-mq/geminga/broker/internal/dedup"
	"github.com/geminga-mq/geminga/broker/internal/dispatch"
	"github.com/geminga-mq/geminga/broker/internal/messageid"
	"github.com/geminga-mq/geminga/broker/internal/quota"
	"github.com/geminga-mq/geminga/broker/internal/rules"
	"github.com/geminga-mq/geminga/broker/internal/throttle"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/memory"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/scanlist"
	"github.com/geminga-mq/geminga/internal/wire"
	"github.com/geminga-mq/geminga/internal/words"
	"github.com/geminga-mq/geminga/policy"
	"github.com/geminga-mq/geminga/replicator"
	"github.com/geminga-mq/geminga/storage"
)

// Env is what the topics of one node share, and all that they ask of the rest of it.
type Env struct {
	Region      string
	Replicator  *replicator.Service
	IDs         *messageid.Regions
	Tenants     *quota.Tenants
	Groups      *quota.Groups
	Memory      memory.Shares
	Compactions compaction.Slots
	// MaxSubscriptions is the node's limit for each topic, which no policy lifts.
	MaxSubscriptions int

	// OtherRegions returns the others that serve a namespace, in which its producers may run too.
	OtherRegions  func(names.Namespace) []string
	RegionVersion func() int
	LinkVersion   func(region string) int
	// Forward sends a non-persistent topic's message to a region. It does not block.
	Forward func(region string, topic names.Topic, message []byte)
	// RecordConflict lists a change from another region that could not be applied here.
	RecordConflict func(context.Context, policy.Conflict) error
	// ExtendToPartition has a partition that was added to a topic take up a replicated subscription's state.
	ExtendToPartition func(ctx context.Context, partition names.Topic, subscription string, state []byte) error

	// ScanList has every open topic, and knows which were active lately.
	ScanList scanlist.List[*Topic]
	// waitingReceipts counts the receipts that policy remoteAcks holds back, in all topics.
	waitingReceipts atomic.Int64
}

type Options struct {
	Name names.Topic
	// Log is the topic's to close. Its OnAppend must call Topic.Appended.
	Log    *storage.Log
	Logger *slog.Logger
	// Hooks are the replicator's, apart from Admit, AdmitAcks and OnPeerMarks, which the topic sets.
	Hooks replicator.Hooks
	// Notify, if set, is called whenever the log has more to read.
	Notify func()
}

// resources are what all parts of a topic work on. Each is either fixed by New or safe for concurrent use.
type resources struct {
	env       *Env
	name      names.Topic
	logger    *slog.Logger
	log       *storage.Log
	replica   *replicator.Topic
	ids       *messageid.Topic
	tenant    *quota.Tenant
	footprint quota.Footprint
	rules     atomic.Pointer[rules.Rules]

	// closed is set only under Topic.lockClients, so it cannot change while a client is being admitted.
	closed     atomic.Bool
	lastUsed   atomic.Int64 // in Unix milliseconds
	scanHandle scanlist.Handle[*Topic]
}

// Topic is one loaded topic. It ties its parts together: it applies rules to them, checks them and closes them.
type Topic struct {
	resources
	producers Producers
	subs      Subscriptions
	backlog   backlog
	compactor *compaction.Scheduler
	notify    func()
	loadedAt  time.Time
	peerRates peerRates

	applyMu sync.Mutex // orders changes of rules, and keeps them ahead of closing
}

// notServed are the rules of a topic that has been given none.
var notServed rules.Rules

// New returns a topic that takes no clients or copies until Apply.
func New(env *Env, o Options) *Topic {
	name, log := o.Name.String(), o.Log
	t := &Topic{
		resources: resources{env: env, name: o.Name, logger: o.Logger, log: log, ids: env.IDs.Open(name, log)},
		compactor: compaction.NewScheduler(name, log, env.Compactions, o.Logger), notify: o.Notify, loadedAt: time.Now(),
	}
	t.rules.Store(&notServed)
	t.footprint.Open(env.Memory, &t.name)
	log.Producers.SetFormat(dedup.Format{})
	log.IndexTimes()

	t.subs.open(&t.resources, t.producers.Writing)
	t.backlog.resources, t.backlog.subs = &t.resources, &t.subs
	t.producers.resources, t.producers.backlog = &t.resources, &t.backlog
	t.tenant = env.Tenants.Add(o.Name.Namespace.Tenant, t)
	t.producers.throttles = throttle.Chain{&t.producers.rate, &t.tenant.Bandwidth}

	o.Hooks.Admit, o.Hooks.AdmitAcks, o.Hooks.OnPeerMarks = t.checkCopiesAllowed, t.footprint.AdmitAcks, t.producers.sendReceipts
	t.replica = env.Replicator.Attach(name, log, o.Hooks)
	t.Measure(time.Now())
	env.ScanList.Add(&t.scanHandle, t)
	return t
}

// ServeReplicatedSubscriptions lets other regions make, move and delete subscriptions. It follows the first Apply.
func (t *Topic) ServeReplicatedSubscriptions() {
	t.replica.Subscriptions().Serve(subscriptionHost{&t.subs})
}

// The topic's name, parts and current rules, and what it is built on.

func (t *Topic) Name() names.Topic                 { return t.name }
func (t *Topic) LoadedAt() time.Time               { return t.loadedAt }
func (t *Topic) Producers() *Producers             { return &t.producers }
func (t *Topic) Subscriptions() *Subscriptions     { return &t.subs }
func (t *Topic) Messages() Messages                { return t.subs.messages }
func (t *Topic) Compaction() *compaction.Scheduler { return t.compactor }
func (t *Topic) Rules() *rules.Rules               { return t.rules.Load() }
func (t *Topic) Log() *storage.Log                 { return t.log }
func (t *Topic) Replica() *replicator.Topic        { return t.replica }
func (t *Topic) IDs() *messageid.Topic             { return t.ids }
func (t *Topic) Footprint() *quota.Footprint       { return &t.footprint }

// Appended tells everyone who reads the log that it has grown.
func (t *Topic) Appended() {
	for _, sub := range t.subs.All() {
		sub.Notify()
	}
	t.replica.Notify()
	t.scanHandle.MarkActive()
	// A fast producer would be far beyond the quota by the next round of checks.
	if t.rules.Load().SizeQuota.Blocks() {
		t.EvictIfRefused()
	}
	if t.notify != nil {
		t.notify()
	}
}

// EntriesReplaced wakes what may have been waiting at a lost entry.
func (t *Topic) EntriesReplaced() {
	for _, sub := range t.subs.All() {
		sub.Reconcile()
	}
	t.Appended()
}

// TakeForwarded delivers a message from another region.
func (t *Topic) TakeForwarded(message []byte) {
	metadata, err := wire.ScanMetadata(message)
	if err == nil && t.rules.Load().Served {
		t.log.NewAppender().Append(storage.Entry{Local: true, Count: metadata.Count, Data: message}, func(storage.Position, error) {})
	}
}

var errPoliciesLost = errors.New("a topic policy of its namespace has no sound copy, and may be one that keeps them here")

// Apply brings the topic, and the clients that are attached to it, in line with some rules.
func (t *Topic) Apply(r *rules.Rules) {
	t.applyMu.Lock()
	defer t.applyMu.Unlock()
	if t.Closed() {
		return
	}
	t.replica.SetGlobalList(r.GlobalReplicationList)
	var suspended error
	if r.PoliciesLost {
		suspended = errPoliciesLost
	}
	t.replica.Suspend(suspended)
	if t.name.Persistent && !r.System {
		t.ids.SetPeers(r.Peers)
	}
	t.log.SetPlacement(r.Placement)
	before := t.rules.Load()
	if r.Equal(before) {
		t.rules.Store(r) // other topics may share this one
		return
	}
	t.producers.rate.Set(r.PublishRate)
	t.subs.rate.Set(rules.InboundRate{}.Limit(r.Rates.Topic))
	publish, dispatch := t.env.Groups.Throttles(r.ResourceGroup)
	t.producers.rate.Within(publish)
	t.subs.rate.Within(dispatch)
	t.env.Tenants.Refresh(t.tenant)
	t.replica.SetRate(r.Rates.Replicator.PerSecond())
	// Peers first: a shorter retention must not drop what a new peer is to get.
	t.replica.SetLocalList(r.LocalReplicationList)
	t.replica.SetPeers(r.Peers)
	t.log.Compactor.KeepUncompacted(r.CompactionThreshold > 0)
	t.log.Trimmer.SetRetention(r.Retention)
	t.log.Duplicates.SetReceiptsWait(r.RemoteAcks > 0)
	t.replica.Notify() // so that the peers hear of it

	// Under the locks, a client or a subscription either meets the new rules or is found below.
	unlock := t.lockClients()
	t.rules.Store(r)
	unlock()
	t.scanHandle.MarkActive()
	for _, sub := range t.subs.All() {
		sub.SetLimits(r.LimitsOf(sub.cursor.Name(), rules.InboundRate{}))
	}
	if !r.Served {
		t.subs.evictAll()
	}
	t.applyFailover(before.Failover, r.Failover)
	t.producers.sendReceipts()
	t.EvictIfRefused()
	t.producers.evictOverLimit(r)
	t.subs.evictOverLimit(r)
}

// applyFailover closes the clients that may no longer be served here, and gives the subscriptions the current
// lease.
func (t *Topic) applyFailover(before, now rules.Failover) {
	switch {
	case now.MovedTo != "" || now.NoLease || before.Lease.Over():
		t.CloseClients()
	case now.ForcedEpoch > before.ForcedEpoch && !t.ids.Portable():
		// A consumer that came before the move was declared has been given ids that it may have dropped as old.
		for _, sub := range t.subs.All() {
			if sub.cursor.Durable() {
				sub.Reset()
			}
		}
	}
	for _, sub := range t.subs.All() {
		sub.SetLease(now.Lease)
	}
}

// CloseClients has every client look the topic up again.
func (t *Topic) CloseClients() {
	t.producers.EvictAll()
	t.subs.evictAll()
}

// EvictIfRefused closes the producers that would not be let in now. Their clients
// keep asking, and so learn why. Pausing their sockets instead would also stop
// the acks, on the same connections, that could end the wait.
func (t *Topic) EvictIfRefused() {
	if t.producers.CheckAllowed() != nil {
		t.producers.EvictAll()
	}
}

// checkCopiesAllowed returns why other regions must keep their entries for now, if they must.
func (t *Topic) checkCopiesAllowed() error {
	r := t.rules.Load()
	switch {
	case !r.Served:
		return rules.ErrNotServed(t.name.Namespace, t.env.Region)
	case r.System:
		return nil
	}
	if err := t.tenant.CheckCopiesAllowed(); err != nil {
		return err
	}
	// A topic that a peer is behind on may hold its memory only for that peer, which may in turn be waiting for this region.
	if err := t.footprint.CheckMessages(); err != nil && !t.hasReplicationBacklog() {
		return err
	}
	// What this region has yet to send does not count here: two regions
	// that each waited for the other to take it would wait for ever.
	return t.backlog.checkQuota(r, false)
}

func (t *Topic) hasReplicationBacklog() bool {
	_, end := t.log.Bounds()
	return t.log.Replication.FirstUnreplicated() < end
}

// Stored returns what counts against the tenant's storage quota, and whether a peer has yet to get some of it.
func (t *Topic) Stored() (bytes int64, unreplicated bool) {
	if t.rules.Load().StorageQuota == 0 {
		return 0, false
	}
	compacted, _ := t.log.Compactor.Info()
	return t.log.BytesFrom(t.log.Trimmer.Retained()) + compacted.Bytes, t.hasReplicationBacklog()
}

func (t *Topic) Compact() error {
	if err := t.requirePersistent("compacted"); err != nil {
		return err
	}
	return t.compactor.Request()
}

// Truncate drops every backlog and deletes the ledgers, whatever the retention. What a peer has yet to get goes later.
func (t *Topic) Truncate(ctx context.Context) error {
	if t.rules.Load().System {
		return errcode.NotAllowed.Errorf("topic %s is written by the brokers, and cannot be truncated", t.name)
	}
	if err := t.requirePersistent("truncated"); err != nil {
		return errcode.Invalid.Wrap(err)
	}
	resume := t.compactor.Interrupt()
	defer resume()
	_, end := t.log.Bounds()
	for _, name := range t.subs.Names() {
		err := t.subs.moveCursor(ctx, name, func(sub *Subscription) error {
			sub.Drop(end, dispatch.Expired)
			return nil
		})
		if err != nil && errcode.Of(err) != errcode.NotFound {
			return err
		}
	}
	if err := t.compactor.Drop(); err != nil {
		return err
	}
	if err := t.log.Truncate(ctx, end); err != nil {
		return errcode.Unavailable.Errorf("truncating topic %s: %v", t.name, err)
	}
	return nil
}

// Trim deletes at once the ledgers that nothing needs. Those of a replicated topic go when its peers agree.
func (t *Topic) Trim(ctx context.Context) error {
	if err := t.requirePersistent("trimmed"); err != nil {
		return err
	}
	if err := t.log.Trim(ctx); err != nil {
		return errcode.Unavailable.Errorf("trimming topic %s: %v", t.name, err)
	}
	return nil
}

// lockClients keeps producers, subscriptions and consumers from being added.
func (t *Topic) lockClients() (unlock func()) {
	t.producers.mu.Lock()
	t.subs.mu.Lock()
	return func() {
		t.subs.mu.Unlock()
		t.producers.mu.Unlock()
	}
}

// Unused reports whether the topic has no client and no message.
func (t *Topic) Unused() bool {
	_, hasMessages := t.log.WithTrimmedSurvivors().LastMessage()
	defer t.lockClients()()
	return !hasMessages && len(t.producers.attached)+t.subs.consumers() == 0
}

// OrForce ends a refusal that force overrides, in the words of the command and of the route.
const OrForce = ", or use --force (force=true)"

// CheckNoClients refuses to delete a topic that has some.
func CheckNoClients(name names.Topic, producers, consumers int) error {
	if producers+consumers == 0 {
		return nil
	}
	return errcode.Busy.Errorf("topic %s has %s and %s: close them"+OrForce, name, words.Plural(producers, "producer", "producers"), words.Plural(consumers, "consumer", "consumers"))
}

// CheckNoBacklog refuses to delete a topic whose peer is behind.
func CheckNoBacklog(name names.Topic, peer string, backlog int64) error {
	if backlog <= 0 {
		return nil
	}
	return errcode.Busy.Errorf("topic %s has %s that region %s has yet to get: wait"+OrForce, name, words.Plural(backlog, "entry", "entries"), peer)
}

// CloseIfUnused stops admitting clients, unless there are some or a peer is behind.
func (t *Topic) CloseIfUnused() error {
	defer t.lockClients()()
	err := CheckNoClients(t.name, len(t.producers.attached), t.subs.consumers())
	for region, peer := range t.replica.Stats() {
		err = cmp.Or(err, CheckNoBacklog(t.name, region, peer.Backlog))
	}
	if err == nil {
		t.closed.Store(true)
	}
	return err
}

// Closed reports whether the topic has stopped admitting clients for good.
func (t *Topic) Closed() bool { return t.closed.Load() }

// Close evicts the clients, and closes or deletes the log, as storage.Log.CloseOrDelete does. It is called once.
func (t *Topic) Close(ctx context.Context, shouldDelete func(context.Context) bool) error {
	t.applyMu.Lock()
	unlock := t.lockClients()
	t.closed.Store(true)
	unlock()
	t.applyMu.Unlock()

	t.scanHandle.Remove()
	t.producers.EvictAll()
	for _, sub := range t.subs.All() {
		sub.Close(nil)
	}
	t.compactor.Stop()
	// Evicted producers get their receipts while the topic still hears its peers, or they would send those messages twice.
	if t.rules.Load().RemoteAcks > 0 {
		_ = t.producers.awaitDrained(ctx) // the receipts that are left expire
	}
	t.replica.Close()
	t.env.Tenants.Remove(t.tenant, t)
	t.footprint.Close()
	return t.log.CloseOrDelete(ctx, shouldDelete)
}

// checkAdmitting returns why the topic takes no clients, if so.
func (t *resources) checkAdmitting() error {
	switch {
	case t.closed.Load():
		return ErrUnloading(t.name)
	case !t.rules.Load().Served:
		return rules.ErrNotServed(t.name.Namespace, t.env.Region)
	}
	return t.rules.Load().Failover.Refusal(t.name)
}

// ErrUnloading refuses a client of a topic that is closing. The C++ client keeps its connection when it reads
// "is being unloaded".
func ErrUnloading(name names.Topic) error {
	return errcode.Unavailable.Errorf("topic %s is being unloaded", name)
}

// requirePersistent refuses, for a non-persistent topic, what only makes sense with stored messages.
func (t *resources) requirePersistent(done string) error {
	if t.name.Persistent {
		return nil
	}
	return errcode.NotAllowed.Errorf("topic %s stores no messages, so it cannot be %s", t.name, done)
}

func (t *resources) touch() { t.lastUsed.Store(time.Now().UnixMilli()) }
