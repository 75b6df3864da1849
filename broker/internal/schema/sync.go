package schema

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/geminga-mq/geminga/geo"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/stored"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/internal/wire"
	"github.com/geminga-mq/geminga/policy"
	"github.com/geminga-mq/geminga/storage"
)

// A region sends a peer the state of all of a topic's versions, whichever region added them. The peer merges what it
// can, and answers with the digests of the schemas that it lacks. Those come with the next request. Requests may be
// lost, repeated and crossed, since the merge does not depend on their order.
const (
	syncSubject = "schemas"
	syncTimeout = 15 * time.Second

	maxSyncSchemas, maxSyncBytes = 16, 2 << 20
)

var errGeneration = errors.New("the topic has been deleted in one of the two regions, and the other has yet to act on it")

type syncRequest struct {
	Topic      string            `json:"topic"`
	Generation policy.Generation `json:"generation"`
	Versions   []syncVersion     `json:"versions"`
}

type syncVersion struct {
	versionState
	Schema *Schema `json:"schema,omitempty"`
}

type syncResponse struct {
	Digests [][]byte `json:"digests"`
}

// send returns once a peer has all of a view's versions.
func (r *Registry) send(ctx context.Context, peer string, v view) error {
	var lacking syncResponse
	for range len(v.current) + 1 {
		o := syncRequest{Topic: v.topic.String(), Generation: v.generation}
		count, size := 0, int64(0)
		for _, version := range v.current {
			item := syncVersion{versionState: version.versionState}
			isWanted := slices.ContainsFunc(lacking.Digests, func(digest []byte) bool { return bytes.Equal(digest, version.Digest) })
			if isWanted && version.live() && count < maxSyncSchemas && size < maxSyncBytes {
				s, err := r.load(ctx, version)
				if err != nil {
					return err
				}
				item.Schema, count, size = &s, count+1, size+version.Size
			}
			o.Versions = append(o.Versions, item)
		}
		asking, cancel := context.WithTimeout(ctx, syncTimeout)
		var err error
		lacking, err = geo.Call[syncResponse](asking, r.Links, geo.Address{Region: peer}, syncSubject, o)
		cancel()
		if err != nil || len(lacking.Digests) == 0 {
			return err
		}
	}
	return fmt.Errorf("region %s keeps asking for schemas that it was sent", peer)
}

// receive takes another region's versions whatever the topic's policies say: its messages are written already.
func (r *Registry) receive(ctx context.Context, o syncRequest) (lacking syncResponse, err error) {
	topic, err := names.ParseTopic(o.Topic)
	if err != nil {
		return lacking, err
	}
	if slices.ContainsFunc(o.Versions, func(v syncVersion) bool { return !v.valid() }) {
		return lacking, errors.New("the offer is damaged")
	}
	rules, err := r.Rules(ctx, topic)
	if err != nil {
		return lacking, err
	}
	err = r.update(ctx, topic, func(e *edit) error {
		if e.generation != o.Generation {
			return errGeneration
		}
		lacking = syncResponse{}
		for _, item := range o.Versions {
			v, changed := e.current.mergeRemote(item.versionState)
			needed := v.live() && v.Ledger == 0
			switch {
			case !changed:
			case needed && (item.Schema == nil || len(e.pendingBlobs) == maxSyncSchemas):
				lacking.Digests = append(lacking.Digests, v.Digest)
			default:
				if err := r.put(ctx, e, v, item.Schema, rules); err != nil {
					return err
				}
			}
		}
		return r.noteConflicts(ctx, e, rules)
	})
	return lacking, err
}

// noteConflicts lists the versions that this region would have refused in the order that they now have.
// It does so before they are saved, so that no crash comes between taking one and saying so.
func (r *Registry) noteConflicts(ctx context.Context, e *edit, rules Rules) error {
	live, d := e.current.live(), requirementOf(rules.Strategy)
	isNew := func(v version) bool {
		return slices.ContainsFunc(e.pendingBlobs, func(d storage.PendingBlob) bool { return d.Ledger() == v.Ledger })
	}
	for i, v := range live {
		earlier := d.versionsToCheck(live[:i])
		if !isNew(v) {
			earlier = earlier.where(isNew)
		}
		if len(earlier) == 0 {
			continue
		}
		s, err := r.load(ctx, v)
		if err != nil {
			return err
		}
		p, err := r.parse(ctx, s)
		if err == nil {
			err = r.check(ctx, p, earlier, d, rules)
		}
		if errors.Is(err, ErrIncompatible) || errors.Is(err, ErrInvalid) {
			err = r.Catalog.Conflicts.Record(ctx, policy.Conflict{
				Kind: policy.Impossible, Subject: e.topic.String(), Field: "schema",
				Lost: policy.ConflictValue{Value: strconv.FormatInt(v.id(), 10), Region: v.Region, Time: time.UnixMilli(v.Time).UTC()},
				Reason: fmt.Sprintf("version %d from %s is kept so that its messages decode, though %s would have refused it: %v",
					v.id(), v.Region, r.Node.Region(), err),
			})
		}
		if err != nil {
			return err
		}
	}
	return nil
}

const (
	// syncRequestService carries the name of a topic whose schemas the sender lacks.
	syncRequestService = "schemas-wanted"

	maxSyncWorkers = 16
	tick           = 500 * time.Millisecond
	// These count ticks. A round looks at every topic, and what peers were told is forgotten now and then.
	roundEvery, forgetEvery = 30, 1200
)

// syncTask is to bring a peer up to date on a topic or, with no peer, to sweep the topic.
type syncTask struct {
	topic names.Topic
	peer  string
}

// syncer decides when schemas are sent to peers. A node sends what it changes, and what a peer asks for. The region's
// first broker also goes through all topics periodically, for what a crash, an outage or a new peer has left undone.
type syncer struct {
	registry *Registry
	tasks    *tasks.Group
	roundDue atomic.Bool

	mu sync.Mutex
	// Each of these holds a task at most once.
	due, running, failed map[syncTask]bool
	// confirmed holds the revision that each peer has confirmed.
	confirmed map[syncTask]int64
}

// Serve starts the exchange with other regions. It is called once, when Options.Rules can answer.
func (r *Registry) Serve() {
	s := r.syncer
	s.tasks.OnStop(
		geo.HandleRPC(r.Links, syncSubject, r.receive),
		r.Links.Handle(syncRequestService, s.handleSyncRequest),
		// The region may have been rebuilt while it was out of sight.
		r.Links.OnUp(func(region string) { s.forget(func(e syncTask) bool { return e.peer == region }) }),
		r.Catalog.Watch(func(policy.Change) { s.roundDue.Store(true) }),
	)
	s.roundDue.Store(true)
	ticks := 0
	s.tasks.Every(tick, func(ctx context.Context) {
		ticks++
		if ticks%forgetEvery == 0 {
			s.forget(func(syncTask) bool { return true })
		}
		s.onTick(ctx, ticks%roundEvery == 0)
	})
}

func (s *syncer) forget(which func(syncTask) bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	maps.DeleteFunc(s.confirmed, func(e syncTask, _ int64) bool { return which(e) })
	s.roundDue.Store(true)
}

func (s *syncer) onTick(ctx context.Context, regular bool) {
	r := s.registry
	s.mu.Lock()
	maps.Copy(s.due, s.failed)
	clear(s.failed)
	s.startDue()
	s.mu.Unlock()
	round := s.roundDue.Swap(false) || regular
	if !round || !r.Node.IsFirstBroker() {
		return
	}
	r.mu.RLock()
	records := slices.Collect(maps.Values(r.cache))
	r.mu.RUnlock()
	for _, rec := range records {
		s.schedule(rec)
	}
	if regular {
		if err := r.Storage.SweepBlobSets(ctx, time.Now()); err != nil && ctx.Err() == nil {
			r.Logger.Warn("unused schema ledgers cannot be deleted yet", "error", err)
		}
	}
}

// schedule starts whatever a topic's record calls for.
func (s *syncer) schedule(rec record) {
	v, regions := s.registry.viewOf(rec), s.registry.Catalog.Namespaces.OtherServingRegions(rec.topic.Namespace)
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(v.deletedTopic) > 0 {
		s.add(syncTask{topic: rec.topic})
	}
	for _, region := range regions {
		if e := (syncTask{rec.topic, region}); len(v.current) > 0 && s.confirmed[e] < rec.blobSet.Revision {
			s.add(e)
		}
	}
}

func (s *syncer) handleSyncRequest(from geo.Address, payload []byte) {
	topic, err := names.ParseTopic(string(payload))
	if _, known := s.registry.cached(topic); err == nil && known {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.add(syncTask{topic, from.Region})
	}
}

// add queues a task. s.mu is held.
func (s *syncer) add(e syncTask) {
	s.due[e] = true
	s.startDue()
}

// startDue starts as many tasks as there is room for. s.mu is held.
func (s *syncer) startDue() {
	for e := range s.due {
		if s.running[e] {
			continue
		}
		if len(s.running) == maxSyncWorkers || !s.tasks.Go(func(ctx context.Context) { s.work(ctx, e) }) {
			return
		}
		delete(s.due, e)
		s.running[e] = true
	}
}

func (s *syncer) work(ctx context.Context, e syncTask) {
	revision, err := s.run(ctx, e)
	s.mu.Lock()
	defer s.mu.Unlock()
	if err != nil {
		s.registry.Logger.Debug("a topic's schemas have yet to be sent or swept", "topic", e.topic.String(), "peer", e.peer, "error", err)
		s.failed[e] = true
	} else if revision > 0 {
		s.confirmed[e] = revision
	}
	delete(s.running, e)
	s.startDue()
}

// run returns the revision that the peer has confirmed, if it was sent one.
func (s *syncer) run(ctx context.Context, e syncTask) (revision int64, err error) {
	r := s.registry
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	if e.peer == "" {
		return 0, r.Sweep(ctx, e.topic)
	}
	// Either of these changing brings a round.
	if namespace, _ := r.Catalog.Namespaces.Get(e.topic.Namespace); !r.Links.Up(e.peer) || !namespace.ServedIn(r.Node.Region()) {
		return 0, nil
	}
	rules, err := r.Rules(ctx, e.topic)
	if err != nil || !slices.Contains(rules.Peers, e.peer) {
		return 0, err
	}
	v, err := r.read(ctx, e.topic)
	if err != nil || len(v.current) == 0 {
		return 0, err
	}
	return v.blobSet.Revision, r.send(ctx, e.peer, v)
}

// ReplicationGate keeps a topic's entries from reaching another region ahead of their schemas. Entries travel with a
// list of the versions that they need, and a region that lacks one refuses them and asks for it. The list
// names only what the sender has, so the wait always ends. Neither side keeps any state, or blocks.
//
//	needs: for each version, varint id | varint turns
type ReplicationGate struct {
	registry *Registry
	subject  names.Topic
}

// Gate returns the gate of a topic or a partition.
func (r *Registry) Gate(topic names.Topic) ReplicationGate {
	return ReplicationGate{r, subjectOf(topic)}
}

// Outgoing replaces the numbers of this region with ids in entries that are about to leave it, and returns
// what they need. It looks at no entry of a topic that has no schema.
func (g ReplicationGate) Outgoing(entries []storage.Entry) (needs []byte) {
	rec, ok := g.registry.cached(g.subject)
	if !ok {
		return nil
	}
	current, ids := g.registry.viewOf(rec).current, map[int64]int64{}
	for i := range entries {
		e := &entries[i]
		if e.Kind != storage.Message {
			continue
		}
		number, ok := wire.SchemaVersion(e.Data)
		if !ok {
			continue
		}
		id, met := ids[number]
		if !met {
			v, found := current.byNumber(number)
			id = number
			switch {
			case found:
				id = v.id()
			case number < rawVersion:
				id = lostVersion
			}
			ids[number] = id
			if found && v.live() {
				needs = binary.AppendUvarint(binary.AppendUvarint(needs, uint64(id)), v.Revision)
			}
		}
		if id != number {
			e.Data = wire.WithSchemaVersion(e.Data, id)
		}
	}
	return needs
}

// Incoming returns an error while this region lacks something that entries need, and reminds their sender of it.
func (g ReplicationGate) Incoming(from geo.Address, needs []byte) error {
	rec, _ := g.registry.cached(g.subject)
	rec.topic = g.subject
	current := g.registry.viewOf(rec).current
	for fields := stored.Read(needs); len(fields.Rest()) > 0; {
		id, revision := int64(fields.Uint()), fields.Uint()
		if fields.Err() != nil {
			return fmt.Errorf("the list of their schemas is damaged: %w", fields.Err())
		}
		if !slices.ContainsFunc(current, func(v version) bool { return v.id() == id && v.Revision >= revision }) {
			g.registry.Links.Send(from, syncRequestService, []byte(g.subject.String()))
			return fmt.Errorf("it is waiting for schema version %d", id)
		}
	}
	return nil
}
