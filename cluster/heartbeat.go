package cluster

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"maps"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/geminga-mq/geminga/cluster/internal/etcd"
	"github.com/geminga-mq/geminga/internal/stored"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/internal/version"
)

// A node counts its heartbeats, first in the store and then in a file. So the store's count is the file's or one more,
// unless one of the two was restored from an older copy, and which one shows from which way they differ.
// Nobody else writes a node's count, so no other node's work can cover a difference up.

const (
	heartbeatsPrefix  = "heartbeats/"
	heartbeatInterval = 2 * time.Second
	// lastBeatsTimeout bounds the wait of a stopping node for a store that may be stopping too.
	lastBeatsTimeout = 500 * time.Millisecond
	// revisionMargin allows for what other nodes saw of a store after this one last did.
	revisionMargin = 1000
	// maxAdvance is more revisions than could be written in a day.
	maxAdvance = 1 << 30
	// maxFormerRegions bounds how many stores a folder remembers besides the present one.
	maxFormerRegions = 8
)

var (
	heartbeatFormat     = stored.Format{Name: "heartbeat record", Version: 1}
	heartbeatFileFormat = stored.Format{Name: "heartbeat file", Version: 1}
)

type heartbeatRecord struct {
	Count int64 `json:"count"`
}

// heartbeatFile is what a node's folder remembers of the store.
type heartbeatFile struct {
	RegionID string `json:"regionId"`
	Node     string `json:"node,omitempty"`
	Count    int64  `json:"count"`
	// Revision is the highest that the node has seen.
	Revision int64 `json:"revision"`
	// Others has the other nodes' counts, if this node is a metadata member.
	Others map[string]int64 `json:"others,omitempty"`
	// RestoredAt is the store's revision when this folder was last found to be an older copy.
	RestoredAt int64 `json:"restoredAt,omitempty"`
	// LogLost and RolledBack are findings that the counts do not show: that this node's metadata member
	// lacks entries which it acknowledged, and that the store is older than this node's ledgers.
	LogLost    bool `json:"logLost,omitempty"`
	RolledBack bool `json:"rolledBack,omitempty"`
	// TLS says that the node's port had it.
	TLS bool `json:"tls,omitempty"`
	// Accepted is the value of Metadata.AcceptRestore that has been used.
	Accepted string `json:"accepted,omitempty"`
	// Former is what the folder remembered of other regions' stores, the latest first. A node founds a region
	// in a store that has been emptied, and must still know the backup for an older store when that is restored.
	Former []heartbeatFile `json:"former,omitempty"`
}

// forRegion returns what the folder remembers of one node in one region's store. Count is that node's there.
func (f heartbeatFile) forRegion(regionID, node string, count int64) heartbeatFile {
	if f.RegionID != "" && f.RegionID != regionID {
		// The counts of two regions say nothing of each other. A bookie refuses to start here, unless it is empty.
		left := f
		left.Others, left.LogLost, left.TLS, left.Accepted, left.Former = nil, false, false, "", nil
		next, former := heartbeatFile{Count: count}, []heartbeatFile{left}
		for _, other := range f.Former {
			if other.RegionID == regionID {
				next = other
			} else if len(former) < maxFormerRegions {
				former = append(former, other)
			}
		}
		next.Former, next.Accepted = former, f.Accepted
		f = next
	}
	if f.Node != "" && f.Node != node {
		f.Count = 0 // it was another name's
	}
	return f
}

// olderThan reports whether the folder lacks a heartbeat that no crash could have kept from it.
func (f heartbeatFile) olderThan(count int64) bool { return count > f.Count+1 }

// heartbeat tells a node that its folder, or its store, has gone back in time.
type heartbeat struct {
	node, path string
	tls        bool
	logger     *slog.Logger
	// accept is Metadata.AcceptRestore, and accepting says that this start is the one that it is for.
	accept    string
	accepting bool

	store         *Store
	startRevision int64 // before this node wrote anything
	issuedChecked atomic.Bool

	saving sync.Mutex
	mu     sync.Mutex
	file   heartbeatFile
	saved  atomic.Int64 // the count that is on disk
}

func openHeartbeat(opts Options) (*heartbeat, error) {
	h := &heartbeat{
		node: opts.Self.Name, path: cmp.Or(opts.Metadata.HeartbeatFile, filepath.Join(opts.Dir, "heartbeat.json")),
		tls: opts.Identity != nil, logger: opts.Logger, accept: opts.Metadata.AcceptRestore,
	}
	data, err := os.ReadFile(h.path)
	if err == nil && json.Valid(data) {
		err = heartbeatFileFormat.Unmarshal(data, &h.file)
	} else if err == nil {
		h.logger.Warn("the heartbeat file is damaged, so this node takes its folder for an older copy", "path", h.path)
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("reading %s: %w", h.path, err)
	}
	h.saved.Store(h.file.Count)
	h.accepting = h.accept != "" && h.accept != h.file.Accepted
	return h, nil
}

// current returns what the next save writes.
func (h *heartbeat) current() heartbeatFile {
	h.mu.Lock()
	defer h.mu.Unlock()
	file := h.file
	file.Others = maps.Clone(file.Others)
	return file
}

func (h *heartbeat) save(change func(*heartbeatFile)) error {
	h.saving.Lock()
	defer h.saving.Unlock()
	h.mu.Lock()
	change(&h.file)
	h.mu.Unlock()
	file := h.current()
	err := os.MkdirAll(filepath.Dir(h.path), 0o700)
	if err == nil {
		err = heartbeatFileFormat.WriteFile(h.path, file)
	}
	if err != nil {
		h.logger.Warn("this node cannot record its heartbeat, and would not notice an older copy of its folder", "error", err)
		return err
	}
	h.saved.Store(file.Count)
	return nil
}

// noteLostLog returns the failure of this node's metadata member, and remembers it if it is a lost log.
func (h *heartbeat) noteLostLog(failure error) error {
	if !errors.Is(failure, etcd.ErrLogLost) {
		return failure
	}
	return errors.Join(failure, h.save(func(f *heartbeatFile) { f.LogLost = true }))
}

func (h *heartbeat) key() string { return heartbeatsPrefix + h.node }

func (h *heartbeat) read(ctx context.Context) (count, revision int64, err error) {
	var record heartbeatRecord
	revision, err = h.store.Read(ctx, h.key(), heartbeatFormat, &record)
	return record.Count, revision, err
}

// checkAgainstStore judges the folder and the store by each other, before the node writes to the store.
// A node that is the only metadata member has the store in its folder, which therefore cannot be the older.
func (h *heartbeat) checkAgainstStore(ctx context.Context, store *Store, regionID string, onlyMember bool) error {
	h.store = store
	count, written, err := h.read(ctx)
	if err != nil {
		return err
	}
	h.startRevision = store.rollback.revision.Load()
	file := h.current().forRegion(regionID, h.node, count)

	switch storeIsOlder := count < file.Count || h.startRevision < file.Revision || file.RolledBack; {
	case storeIsOlder && h.accepting:
		if err := h.acceptRollback(ctx, file.Revision); err != nil {
			return err
		}
	case file.RolledBack:
		return errLedgerAhead
	case storeIsOlder:
		return rolledBack("it has heartbeat %d of node %s at revision %d, and the node's folder has heartbeat %d at revision %d",
			count, h.node, h.startRevision, file.Count, file.Revision)
	}
	if (file.olderThan(count) || file.LogLost) && !onlyMember {
		// An emptied folder has nothing that could mislead.
		file.RestoredAt = h.startRevision
		if file.RegionID != "" {
			h.logger.Warn("this node's folder is an older copy; its bookie keeps what it has, and fetches the rest",
				"heartbeat", file.Count, "heartbeat_in_store", count)
		}
	}
	// No count is used twice: the other members remember the highest.
	if count < file.Count {
		if written, err = h.write(ctx, file.Count, written); err != nil {
			return err
		}
	}
	if written != 0 {
		store.rollback.heartbeat.Store(&Guard{Key: h.key(), Revision: written})
	}
	next := heartbeatFile{
		RegionID: regionID, Node: h.node, Count: max(count, file.Count), Revision: store.rollback.revision.Load(),
		Others: file.Others, RestoredAt: file.RestoredAt, TLS: h.tls, Accepted: cmp.Or(h.accept, file.Accepted), Former: file.Former,
	}
	// A node must start on a full disk. Its folder then stays as it was, and is judged the same next time.
	if h.save(func(f *heartbeatFile) { *f = next }) != nil {
		h.saved.Store(-1)
	}
	return nil
}

// acceptRollback takes an older store for the region's own, and sees to it that no id is given out again.
func (h *heartbeat) acceptRollback(ctx context.Context, seen int64) error {
	h.logger.Warn("going on with an older metadata store, as metadata.acceptRestore says; what was stored since its backup is given up",
		"revision", h.startRevision, "revision_seen", seen)
	return h.store.advancePast(ctx, seen+revisionMargin)
}

func (h *heartbeat) write(ctx context.Context, count, over int64) (revision int64, err error) {
	return h.store.replace(ctx, h.key(), over, heartbeatFormat.Marshal(heartbeatRecord{Count: count}))
}

// beat raises the count by one. A file that cannot be written holds it back, and is no error.
func (h *heartbeat) beat(ctx context.Context) error {
	count, written, err := h.read(ctx)
	if err != nil {
		return err
	}
	if last := h.store.rollback.heartbeat.Load(); last != nil {
		if err := h.store.rollback.checkHeartbeat(last, written); err != nil {
			return err
		}
	}
	record := func(f *heartbeatFile) { f.Count, f.Revision = count, h.store.rollback.revision.Load() }
	if h.saved.Load() != count && h.save(record) != nil {
		return nil
	}
	count++
	if written, err = h.write(ctx, count, written); err != nil {
		return err
	}
	h.store.rollback.heartbeat.Store(&Guard{Key: h.key(), Revision: written})
	_ = h.save(record) // the next beat tries again
	return nil
}

// beatTwice sets the folder apart from every copy that was made of it before.
func (h *heartbeat) beatTwice(ctx context.Context) error {
	for beats := 0; beats < 2; {
		// A conflict is a beat of the last process that has arrived late.
		if err := h.beat(ctx); err == nil {
			beats++
		} else if !errors.Is(err, ErrConflict) {
			return err
		}
	}
	return nil
}

func (h *heartbeat) observe(record Record) {
	var beat heartbeatRecord
	if name := strings.TrimPrefix(record.Key, heartbeatsPrefix); name != h.node && heartbeatFormat.Unmarshal(record.Value, &beat) == nil {
		h.mu.Lock()
		defer h.mu.Unlock()
		if h.file.Others == nil {
			h.file.Others = map[string]int64{}
		}
		h.file.Others[name] = beat.Count
	}
}

// startHeartbeat refuses a store that has gone back in time, and from then on watches for that.
func (n *Node) startHeartbeat(ctx context.Context, m Metadata) error {
	ctx, h := Starting(ctx), n.heartbeat
	member := m.embeddedIn(n.self.Name)
	if err := h.checkAgainstStore(ctx, n.store, n.regionID, member && len(m.Members) <= 1); err != nil {
		return err
	}
	if member {
		stop, err := n.store.Watch(ctx, heartbeatsPrefix, h.observe)
		if err != nil {
			return err
		}
		n.closers = append(n.closers, stop)
	}
	if err := h.beatTwice(ctx); err != nil {
		return err
	}
	n.tasks.Every(heartbeatInterval, func(ctx context.Context) {
		// A node that is its whole region has nobody to fall behind, and leaves an idle disk alone.
		if !member || len(n.RegisteredNodes()) > 1 {
			_ = h.beat(ctx) // Ownership.checkStore notices a silent store, and a rollback stops the node
		}
	})
	n.closers = append(n.closers, func() {
		ctx, cancel := context.WithTimeout(context.Background(), lastBeatsTimeout)
		defer cancel()
		if h.beatTwice(ctx) != nil {
			_ = h.save(func(f *heartbeatFile) { f.Revision = n.store.rollback.revision.Load() }) // it has logged why
		}
	})
	return nil
}

// RestoredAt changes at each start that finds this node's folder to be an older copy, or empty: the node may have lost
// writes that it acknowledged. It is the store's revision at the last such start, or zero.
func (n *Node) RestoredAt() int64 { return n.heartbeat.current().RestoredAt }

// CheckIssuedRevision takes a revision that this node's folder has an id from, and refuses a store that has yet to reach it.
// That finds a rollback where the folder has no heartbeat to show it. Only the first call counts: later the folder has ids of this run.
func (n *Node) CheckIssuedRevision(ctx context.Context, revision int64) error {
	h := n.heartbeat
	switch {
	case h.issuedChecked.Swap(true), revision <= h.startRevision:
		return nil
	case h.accepting && (n.RegionVersion() >= version.V2 || revision-h.startRevision > maxAdvance):
		return nil // such ids follow the clock, which has moved on
	case h.accepting:
		return h.acceptRollback(ctx, revision)
	}
	// Each start adds a few revisions, so the finding would not last by itself.
	saving := h.save(func(f *heartbeatFile) { f.RolledBack = true })
	return errors.Join(n.store.rollback.fail(errLedgerAhead), saving)
}

// A metadata member whose folder is an older copy has forgotten votes and entries, and must not return to Raft.
// It has to know that before its member starts, and so before it can read the store. So it asks the
// other members for the last heartbeat that they saw of it, which they answer from the moment that they start.

const (
	heartbeatService = "heartbeats"
	askTimeout       = 2 * time.Second
	maxAnswer        = 1 << 20
)

// serveHeartbeats sends each caller what this node's heartbeat file holds.
func (n *Node) serveHeartbeats() {
	answering := tasks.NewGroup()
	answering.Accept(n.port.Listen(heartbeatService), func(_ context.Context, conn net.Conn) {
		defer conn.Close()
		_ = conn.SetDeadline(time.Now().Add(askTimeout))
		_, _ = conn.Write(heartbeatFileFormat.Marshal(n.heartbeat.current())) // if it does not hear, it asks again
	})
	n.closers = append(n.closers, answering.Stop)
}

// memberOutdated reports whether this node's folder is older than another member knows it to have been.
// It waits to hear from as many as it would need for a majority.
func (n *Node) memberOutdated(ctx context.Context, peers []etcd.Peer) (outdated bool, err error) {
	h, own := n.heartbeat, n.heartbeat.current()
	if len(peers) == 0 {
		return false, nil
	}
	if own.LogLost && !h.accepting {
		return true, nil
	}
	// The others may be configured, and yet never have joined.
	members := 1
	for _, peer := range peers {
		if _, known := own.Others[peer.Name]; known {
			members++
		}
	}
	err = tasks.Until(ctx, 2*retryPause, n.logger, "waiting for a majority of the region's metadata members", func() (bool, error) {
		ctx, cancel := context.WithTimeout(ctx, askTimeout)
		defer cancel()
		answers, _ := tasks.Gather(peers, len(peers), func(peer etcd.Peer) (heartbeatFile, error) { return n.askMember(ctx, peer) })
		for _, other := range answers {
			sameRegion := own.RegionID == "" || other.RegionID == own.RegionID
			// A value that another member has used already was meant for an earlier restore.
			accepted := h.accepting && other.Accepted != h.accept
			outdated = outdated || sameRegion && !accepted && own.olderThan(other.Others[h.node])
		}
		// A node that has turned TLS on or off can reach nobody. Its member refuses to start, and says why.
		return outdated || 2*(len(answers)+1) > members || own.TLS != h.tls, nil
	})
	return outdated, err
}

func (n *Node) askMember(ctx context.Context, peer etcd.Peer) (answer heartbeatFile, err error) {
	conn, err := n.port.Dial(ctx, peer.Address, peer.Name, heartbeatService)
	if err != nil {
		// A node whose member is up, and that has no such service, keeps no heartbeats and so has none to tell.
		if !etcd.IsServing(ctx, n.port, peer) {
			return answer, err
		}
		if conn, err = n.port.Dial(ctx, peer.Address, peer.Name, heartbeatService); err != nil {
			return answer, ctx.Err()
		}
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	err = json.NewDecoder(io.LimitReader(conn, maxAnswer)).Decode(&answer)
	return answer, err
}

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
