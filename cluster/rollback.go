package cluster

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/geminga-mq/geminga/internal/tasks"
)

// ErrRolledBack reports a store that lacks what this node has seen in it. Such a store would give out
// ledger ids again, and every ledger made since would look deleted.
var ErrRolledBack = errors.New("the region's metadata store has gone back in time")

// errLedgerAhead is found with no heartbeat to go by, so the node cannot tell when the newer store is back.
var errLedgerAhead = fmt.Errorf("%w: this node holds a ledger whose id the store has yet to give out. It was emptied, replaced or "+
	"restored from a backup. Bring the newer store back, or else follow docs/operations.md to give up what was stored since. "+
	"Either way, then set metadata.acceptRestore", ErrRolledBack)

func rolledBack(evidence string, args ...any) error {
	return fmt.Errorf("%w: %s. It was emptied, replaced or restored from a backup. Bring the newer store back; "+
		"or, to go on with this one and give up what was stored since, follow docs/operations.md and set metadata.acceptRestore",
		ErrRolledBack, fmt.Sprintf(evidence, args...))
}

// rollbackGuard checks the store's answers against what it has answered before. The revision alone would miss
// a restore that raises it, as etcd advises, or other users' writes. So each change also rests on this node's last heartbeat.
type rollbackGuard struct {
	revision  atomic.Int64 // the highest in any answer
	heartbeat atomic.Pointer[Guard]
	found     atomic.Pointer[error] // once set, the store is asked nothing more
	onFound   func(error)
}

func (g *rollbackGuard) err() error {
	if err := g.found.Load(); err != nil {
		return *err
	}
	return nil
}

func (g *rollbackGuard) fail(err error) error {
	if g.found.CompareAndSwap(nil, &err) && g.onFound != nil {
		g.onFound(err)
	}
	return g.err()
}

// checkRevision takes the revision of a linearizable answer, and the highest that was known before the call.
func (g *rollbackGuard) checkRevision(before, answered int64) error {
	if answered < before {
		return g.fail(rolledBack("it is at revision %d, and this node has seen %d", answered, before))
	}
	for {
		if known := g.revision.Load(); answered <= known || g.revision.CompareAndSwap(known, answered) {
			return nil
		}
	}
}

// checkHeartbeat takes the revision at which the store has a heartbeat that was written before the call.
func (g *rollbackGuard) checkHeartbeat(written *Guard, revision int64) error {
	if revision < written.Revision {
		return g.fail(rolledBack("it lacks what this node wrote at revision %d", written.Revision))
	}
	return nil
}

// get is one attempt at a linearizable read.
func (s *Store) get(ctx context.Context, key string, opts ...clientv3.OpOption) (*clientv3.GetResponse, error) {
	if err := s.rollback.err(); err != nil {
		return nil, err
	}
	before := s.rollback.revision.Load()
	reply, err := s.client.Get(ctx, key, opts...)
	if err != nil {
		return nil, err
	}
	return reply, s.rollback.checkRevision(before, reply.Header.Revision)
}

// txn is one attempt at a change.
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

// CheckNotRolledBack is for a caller that has found a record absent, and is about to destroy what it stood for.
func (s *Store) CheckNotRolledBack(ctx context.Context) error {
	heartbeat := s.rollback.heartbeat.Load()
	if heartbeat == nil {
		return s.rollback.err()
	}
	found, err := s.Get(ctx, heartbeat.Key)
	if err != nil {
		return err
	}
	return s.rollback.checkHeartbeat(heartbeat, found.Revision)
}

// advancePast writes until NextRevision can only return more than a revision. etcd has no other way to raise it while
// it runs.
func (s *Store) advancePast(ctx context.Context, revision int64) error {
	for {
		now, err := s.NextRevision(ctx)
		if err != nil || now > revision {
			return err
		}
		tasks.Each(make([]struct{}, min(revision-now, 8*maxConcurrentCalls)), maxConcurrentCalls, func(struct{}) {
			_, _ = s.NextRevision(ctx) // the loop's own call tells of a lasting failure
		})
	}
}
