package cluster

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"golang.org/x/sync/semaphore"

	"github.com/geminga-mq/geminga/cluster/internal/etcd"
	"github.com/geminga-mq/geminga/internal/stored"
	"github.com/geminga-mq/geminga/internal/tasks"
)

// A request sent to a leader that has just died hangs for seconds, so the first
// attempt is cut short and each later one is given longer.
const (
	firstAttemptTimeout = 500 * time.Millisecond
	callTimeout         = 10 * time.Second
	startTimeout        = time.Minute
	retryPause          = 25 * time.Millisecond
)

// For each page of a list etcd counts all the keys that are left, so small pages make a long list quadratic.
// The first is small, since the size of its records is not known. Each later one doubles, up to about pageBytes.
const (
	pageSize  = 2000
	pageBytes = 32 << 20
	// listAttempts is how often a list starts, if compaction keeps taking away the revision that it reads.
	listAttempts = 5
)

// ErrConflict reports that a guard did not hold, so nothing was changed.
var ErrConflict = errors.New("the record was changed by someone else")

// Record is one key of the metadata. Revision is zero if the key is absent.
type Record struct {
	Key      string
	Value    []byte
	Revision int64
}

// Guard holds while its key has the given revision; zero means absent.
type Guard struct {
	Key      string
	Revision int64
}

// Change is applied whole or not at all. It may hold 128 writes.
type Change struct {
	Guards  []Guard
	Puts    []Record
	Deletes []string
}

// Store is a region's metadata. Every call is linearizable and has a deadline.
type Store struct {
	client *clientv3.Client
	root   string // lets regions share an external etcd
	// cutOff says that trying again is pointless for now, and would only keep clients waiting.
	cutOff  func() bool
	limiter *callLimiter
	space   *etcd.SpaceManager

	rollback rollbackGuard
}

func (s *Store) Get(ctx context.Context, key string) (Record, error) {
	reply, err := s.get(ctx, firstAttemptTimeout, s.root+key)
	if err != nil || len(reply.Kvs) == 0 {
		return Record{Key: key}, err
	}
	return s.record(reply.Kvs[0]), nil
}

// Read decodes a key's value into a record, which stays as it is if the key is absent. The revision is then zero.
func (s *Store) Read(ctx context.Context, key string, format stored.Format, record any) (revision int64, err error) {
	found, err := s.Get(ctx, key)
	if err == nil && found.Revision != 0 {
		err = format.Unmarshal(found.Value, record)
	}
	return found.Revision, err
}

// List reads the records under a prefix as they were at one moment, in order of key.
func (s *Store) List(ctx context.Context, prefix string) ([]Record, error) {
	records, _, err := s.list(ctx, prefix)
	return records, err
}

func (s *Store) list(ctx context.Context, prefix string) (records []Record, revision int64, err error) {
	for range listAttempts {
		if records, revision, err = s.listPages(ctx, prefix); !errors.Is(err, rpctypes.ErrCompacted) {
			break
		}
	}
	return records, revision, err
}

func (s *Store) listPages(ctx context.Context, prefix string) (records []Record, revision int64, err error) {
	from, end := s.root+prefix, clientv3.GetPrefixRangeEnd(s.root+prefix)
	for limit, attemptTimeout := pageSize, firstAttemptTimeout; ; attemptTimeout = callTimeout / 4 {
		page, err := s.get(ctx, attemptTimeout, from, clientv3.WithRange(end), clientv3.WithLimit(int64(limit)), clientv3.WithRev(revision))
		if err != nil {
			return nil, 0, err
		}
		revision = cmp.Or(revision, page.Header.Revision)
		size := 0
		for _, kv := range page.Kvs {
			records = append(records, s.record(kv))
			size += len(kv.Key) + len(kv.Value) + recordOverhead
		}
		if !page.More {
			return records, revision, nil
		}
		from = string(page.Kvs[len(page.Kvs)-1].Key) + "\x00"
		limit = max(1, min(2*limit, pageBytes/(size/len(page.Kvs))))
	}
}

// First reads no more than limit records under a prefix, in order of key, and returns how many there are in all.
func (s *Store) First(ctx context.Context, prefix string, limit int) (records []Record, total int, err error) {
	page, err := s.get(ctx, firstAttemptTimeout, s.root+prefix, clientv3.WithPrefix(), clientv3.WithLimit(int64(limit)))
	if err != nil {
		return nil, 0, err
	}
	for _, kv := range page.Kvs {
		records = append(records, s.record(kv))
	}
	return records, int(page.Count), nil
}

// Count returns how many records the region has, as the nearest member knows. It needs no majority.
func (s *Store) Count(ctx context.Context) (int64, error) {
	found, err := s.client.Get(ctx, s.root, clientv3.WithPrefix(), clientv3.WithCountOnly(), clientv3.WithSerializable())
	if err != nil {
		return 0, err
	}
	return found.Count, nil
}

// Commit applies a change if its guards hold, and returns the revision of what it wrote.
//
// When a reply is lost, Commit tries again, and knows its own earlier attempt by
// the first write of the change. So that value should be one that no other writer
// would put with a different intent. After an error other than ErrConflict, the
// change may have been applied, or may be yet.
func (s *Store) Commit(ctx context.Context, change Change) (revision int64, err error) {
	var guards []clientv3.Cmp
	for _, guard := range change.Guards {
		guards = append(guards, clientv3.Compare(clientv3.ModRevision(s.root+guard.Key), "=", guard.Revision))
	}
	var writes []clientv3.Op
	for _, put := range change.Puts {
		writes = append(writes, clientv3.OpPut(s.root+put.Key, string(put.Value)))
		s.space.RecordWrite(len(put.Key) + len(put.Value) + recordOverhead)
	}
	for _, key := range change.Deletes {
		writes = append(writes, clientv3.OpDelete(s.root+key))
	}
	attempts := 0
	reply, err := retry(ctx, s, firstAttemptTimeout, func(ctx context.Context) (*clientv3.TxnResponse, error) {
		attempts++
		reply, err := s.txn(ctx, guards, writes)
		if errors.Is(err, rpctypes.ErrNoSpace) {
			s.space.Wake()
			tasks.Sleep(ctx, 4*retryPause) // each attempt goes through Raft, and raises the alarm anew
		}
		return reply, err
	})
	switch {
	case err != nil:
		return 0, err
	case reply.Succeeded:
		return reply.Header.Revision, nil
	case attempts > 1 && len(writes) > 0:
		return s.findEarlierAttempt(ctx, change, reply.Header.Revision)
	}
	return 0, ErrConflict
}

// replace writes one record, provided that it has a revision.
func (s *Store) replace(ctx context.Context, key string, over int64, value []byte) (revision int64, err error) {
	return s.Commit(ctx, Change{Guards: []Guard{{Key: key, Revision: over}}, Puts: []Record{{Key: key, Value: value}}})
}

func (s *Store) findEarlierAttempt(ctx context.Context, change Change, now int64) (int64, error) {
	if len(change.Puts) == 0 {
		found, err := s.Get(ctx, change.Deletes[0])
		if err == nil && found.Revision != 0 {
			err = ErrConflict
		}
		return now, err
	}
	put := change.Puts[0]
	found, err := s.Get(ctx, put.Key)
	untouched := slices.Contains(change.Guards, Guard{put.Key, found.Revision})
	if err == nil && (untouched || !bytes.Equal(found.Value, put.Value)) {
		err = ErrConflict
	}
	return found.Revision, err
}

func (s *Store) get(ctx context.Context, attemptTimeout time.Duration, key string, opts ...clientv3.OpOption) (*clientv3.GetResponse, error) {
	return retry(ctx, s, attemptTimeout, func(ctx context.Context) (*clientv3.GetResponse, error) {
		if err := s.rollback.err(); err != nil {
			return nil, err
		}
		before := s.rollback.revision.Load()
		reply, err := s.client.Get(ctx, key, opts...)
		if err != nil {
			return nil, err
		}
		return reply, s.rollback.checkRevision(before, reply.Header.Revision)
	})
}

func (s *Store) txn(ctx context.Context, guards []clientv3.Cmp, writes []clientv3.Op) (*clientv3.TxnResponse, error) {
	if err := s.rollback.err(); err != nil {
		return nil, err
	}
	before, heartbeat := s.rollback.revision.Load(), s.rollback.heartbeat.Load()
	var otherwise []clientv3.Op
	if heartbeat != nil {
		key := s.root + heartbeat.Key
		guards = append([]clientv3.Cmp{clientv3.Compare(clientv3.ModRevision(key), ">", heartbeat.Revision-1)}, guards...)
		otherwise = []clientv3.Op{clientv3.OpGet(key)}
	}
	reply, err := s.client.Txn(ctx).If(guards...).Then(writes...).Else(otherwise...).Commit()
	if err != nil {
		return nil, err
	}
	if reply.Succeeded && len(writes) > 0 && writes[0].IsPut() {
		before++ // a put has a revision that nothing had before
	}
	if err := s.rollback.checkRevision(before, reply.Header.Revision); err != nil || reply.Succeeded || heartbeat == nil {
		return reply, err
	}
	var revision int64
	for _, kv := range reply.Responses[0].GetResponseRange().GetKvs() {
		revision = kv.ModRevision
	}
	return reply, s.rollback.checkHeartbeat(heartbeat, revision)
}

// NextRevision returns a number greater than any that it has returned on any node of the region.
func (s *Store) NextRevision(ctx context.Context) (int64, error) {
	return s.Commit(ctx, Change{Puts: []Record{{Key: "sequence"}}})
}

// Watch applies every record under a prefix, returns, and then applies each
// change from one goroutine until stop. A deleted record has a nil Value.
func (s *Store) Watch(ctx context.Context, prefix string, apply func(Record)) (stop func(), err error) {
	w := watcher{store: s, prefix: prefix, apply: apply, known: map[string]int64{}}
	if err := w.reload(ctx); err != nil {
		return nil, err
	}
	group := tasks.NewGroup()
	group.NowAndEvery(4*retryPause, func(ctx context.Context) {
		if compacted := w.watch(ctx); compacted {
			_ = w.reload(ctx) // after a failure, the next watch asks for this again
		}
	})
	return group.Stop, nil
}

type watcher struct {
	store    *Store
	prefix   string
	apply    func(Record)
	known    map[string]int64 // revisions by key, to work out what a reload changes
	revision int64
}

func (w *watcher) reload(ctx context.Context) error {
	records, revision, err := w.store.list(ctx, w.prefix)
	if err != nil {
		return err
	}
	before := w.known
	w.known, w.revision = make(map[string]int64, len(records)), revision
	for _, record := range records {
		w.known[record.Key] = record.Revision
		if before[record.Key] != record.Revision {
			w.apply(record)
		}
		delete(before, record.Key)
	}
	for key := range before {
		w.apply(Record{Key: key, Revision: revision})
	}
	return nil
}

func (w *watcher) watch(ctx context.Context) (compacted bool) {
	// Without a leader, a member that is cut off would let the watch fall silent.
	ctx, cancel := context.WithCancel(clientv3.WithRequireLeader(ctx))
	defer cancel()
	for reply := range w.store.client.Watch(ctx, w.store.root+w.prefix, clientv3.WithPrefix(), clientv3.WithRev(w.revision+1)) {
		if reply.Err() != nil {
			return reply.CompactRevision != 0
		}
		for _, event := range reply.Events {
			record := w.store.record(event.Kv)
			w.known[record.Key], w.revision = record.Revision, record.Revision
			if event.Type == clientv3.EventTypeDelete {
				record.Value = nil
				delete(w.known, record.Key)
			}
			w.apply(record)
		}
	}
	return false
}

func (s *Store) record(kv *mvccpb.KeyValue) Record {
	record := Record{Key: strings.TrimPrefix(string(kv.Key), s.root), Value: kv.Value, Revision: kv.ModRevision}
	if record.Value == nil {
		record.Value = []byte{} // nil means deleted
	}
	return record
}

type startingKey struct{}

// Starting marks the calls of a node that is starting. No client waits for them and a failure ends the
// process, so they sit out a longer silence, as when a whole region boots on busy disks.
func Starting(ctx context.Context) context.Context {
	return context.WithValue(ctx, startingKey{}, true)
}

// retry gives the first attempt attemptTimeout.
func retry[T any](ctx context.Context, s *Store, attemptTimeout time.Duration, call func(context.Context) (T, error)) (reply T, err error) {
	limit, cutOff := callTimeout, s.cutOff
	if ctx.Value(startingKey{}) != nil {
		limit, cutOff = startTimeout, func() bool { return false }
	}
	from, end, err := s.limiter.acquire(ctx, limit, cutOff)
	if err != nil {
		return reply, notAnswering(err)
	}
	defer end()
	ctx, cancel := context.WithDeadline(ctx, from.Add(limit))
	defer cancel()
	attempts, noSpace := 0, false
	temporary := func(err error) bool { return !isPermanent(err) && (attempts == 1 || !cutOff()) }
	err = tasks.RetryIf(ctx, tasks.Backoff{Min: retryPause, Max: 2 * retryPause}, temporary, func() error {
		attempts++
		attempt, cancel := context.WithTimeout(ctx, attemptTimeout)
		defer cancel()
		reply, err = call(attempt)
		if attempt.Err() != nil {
			attemptTimeout += attemptTimeout / 2
		}
		noSpace = noSpace || errors.Is(err, rpctypes.ErrNoSpace)
		return err
	})
	switch {
	case err == nil:
		s.limiter.lastAnswer.Store(new(time.Now()))
	case errors.Is(err, ErrRolledBack):
	case noSpace:
		err = fmt.Errorf("%w: %w", ErrFull, rpctypes.ErrNoSpace)
	default:
		err = notAnswering(err)
	}
	return reply, err
}

func notAnswering(err error) error {
	return fmt.Errorf("the region's metadata store is not answering: %w", err)
}

func isPermanent(err error) bool {
	return slices.ContainsFunc(
		[]error{rpctypes.ErrRequestTooLarge, rpctypes.ErrTooManyOps, rpctypes.ErrDuplicateKey, rpctypes.ErrCompacted, ErrRolledBack},
		func(kind error) bool { return errors.Is(err, kind) })
}

const regionsPrefix = "/geminga/"

func rootOf(region string) string { return regionsPrefix + region + "/" }

// ReadStopped is Store.List for the folder of a metadata member that is not running, which it leaves as it is.
// It returns what the member last heard, or nothing if the folder has no member.
func ReadStopped(dir, region, prefix string) (records []Record, err error) {
	keys, err := etcd.ReadStopped(dir)
	store := Store{root: rootOf(region)}
	for key, kv := range keys {
		if strings.HasPrefix(key, store.root+prefix) {
			records = append(records, store.record(kv))
		}
	}
	slices.SortFunc(records, func(a, b Record) int { return strings.Compare(a.Key, b.Key) })
	return records, err
}

// maxConcurrentCalls is enough to fill the store's batches, and few enough for each call to be answered at its first attempt.
const maxConcurrentCalls = 128

var errStoreSilent = errors.New("it has answered none of the calls before this one")

type urgentKey struct{}

// Urgent marks calls that bypass the limit on concurrent calls. The caller must bound their number.
func Urgent(ctx context.Context) context.Context { return context.WithValue(ctx, urgentKey{}, true) }

// callLimiter bounds a node's concurrent calls to the store. Thousands of topics may want it at once. Together they
// would all time out and try again, and the node would take the store for lost and close every topic.
type callLimiter struct {
	free       *semaphore.Weighted
	lastAnswer atomic.Pointer[time.Time] // when the store last did
}

func newCallLimiter() *callLimiter {
	return &callLimiter{free: semaphore.NewWeighted(maxConcurrentCalls)}
}

// acquire waits for a free slot, and returns the time from which the call's timeout counts. Time spent waiting while
// the store answers other calls does not count. Time spent waiting on a silent store does, so that no call outlasts its
// timeout then.
func (t *callLimiter) acquire(ctx context.Context, limit time.Duration, cutOff func() bool) (from time.Time, end func(), err error) {
	from, end = time.Now(), func() { t.free.Release(1) }
	if ctx.Value(urgentKey{}) != nil {
		return from, func() {}, nil
	}
	if t.free.TryAcquire(1) {
		return from, end, nil
	}
	if err := t.free.Acquire(ctx, 1); err != nil {
		return from, nil, err
	}
	if answered := t.lastAnswer.Load(); answered != nil && answered.After(from) {
		from = *answered
	}
	if silence := time.Since(from); silence >= limit || (silence >= firstAttemptTimeout && cutOff()) {
		end()
		return from, nil, errStoreSilent
	}
	return from, end, nil
}
