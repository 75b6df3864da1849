package messageid

import (
	"context"
	"encoding/json"
	"fmt"
	"hash/crc32"
	"math"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/storage"
)

const (
	// property holds the record, with the log.
	property = "messageIds"
	// maxSavedEpochs bounds the record, which every write of the log's metadata repeats. Further subscriptions share one epoch.
	maxSavedEpochs = 32
	sharedEpochKey = "*"
)

// topicRecord is what a topic must remember for its ids never to go down.
type topicRecord struct {
	// Portable stays set once the topic has had peers that all understand such ids.
	Portable bool     `json:"portable,omitempty"`
	Peers    []string `json:"peers,omitempty"`
	// PeerLeftEpoch is the epoch at which a region last ceased to be a peer. Nobody can ask it what it gave out.
	PeerLeftEpoch int64 `json:"departed,omitempty"`
	// Epochs has that of each durable subscription that has had a consumer here, by its epochKey.
	Epochs map[string]int64 `json:"epochs,omitempty"`
}

// Topic is the ids of one loaded topic.
type Topic struct {
	log     *storage.Log
	codec   *codec
	name    string
	regions *Regions
	// portableFrom is the log's end when the topic came to have portable ids, or math.MaxInt64.
	portableFrom atomic.Int64

	saving sync.Mutex

	mu      sync.Mutex
	record  topicRecord
	unsaved bool
	// highestOrders has, by epochKey, an order that none of its consumers' ids is above.
	highestOrders map[string]*atomic.Int64
}

// Open returns the ids of a topic. It does no I/O.
func (r *Regions) Open(name string, log *storage.Log) *Topic {
	t := &Topic{log: log, codec: newCodec(log, r.region), name: name, regions: r}
	t.portableFrom.Store(math.MaxInt64)
	if text := log.Properties.Get(property); text != "" && json.Unmarshal([]byte(text), &t.record) != nil {
		t.record, t.unsaved = topicRecord{Portable: true, PeerLeftEpoch: t.clockEpoch()}, true
	}
	if t.record.Portable {
		t.portableFrom.Store(0)
	}
	// What was sent before the topic was loaded is not known, but it was behind the clock.
	for key, epoch := range t.record.Epochs {
		_, end := log.Bounds()
		t.trackOrder(key).Store(orderOf(max(epoch, r.clock.now(), log.PositionOf(end).LedgerNumber()), end))
	}
	return t
}

// trackOrder adds a key to highestOrders. Most topics never need that map.
func (t *Topic) trackOrder(key string) *atomic.Int64 {
	if t.highestOrders == nil {
		t.highestOrders = map[string]*atomic.Int64{}
	}
	t.highestOrders[key] = new(atomic.Int64)
	return t.highestOrders[key]
}

// Portable reports whether clients that attach now are given portable ids.
func (t *Topic) Portable() bool { return t.portableFrom.Load() != math.MaxInt64 }

// SetPeers says which regions the topic is copied to now.
func (t *Topic) SetPeers(peers []string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if !slices.Equal(peers, t.record.Peers) {
		if t.record.Portable && slices.ContainsFunc(t.record.Peers, func(region string) bool { return !slices.Contains(peers, region) }) {
			t.record.PeerLeftEpoch = t.clockEpoch()
		}
		t.record.Peers, t.unsaved = peers, t.unsaved || t.record.Portable
	}
	t.becomePortable()
}

// becomePortable waits for every peer, since a consumer that went to one of version 1 would get lower ids there. t.mu is held.
func (t *Topic) becomePortable() {
	if !t.record.Portable && len(t.record.Peers) > 0 && t.regions.upgraded(t.record.Peers) {
		_, end := t.log.Bounds()
		t.portableFrom.Store(end)
		t.record.Portable, t.unsaved = true, true
	}
}

func (t *Topic) NeedsSave() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.becomePortable()
	return t.unsaved
}

func (t *Topic) Save(ctx context.Context) error {
	t.saving.Lock()
	defer t.saving.Unlock()
	t.mu.Lock()
	if !t.unsaved {
		t.mu.Unlock()
		return nil
	}
	text, _ := json.Marshal(t.record) // numbers and strings always encode
	t.unsaved = false
	t.mu.Unlock()
	if err := t.log.Properties.Set(context.WithoutCancel(ctx), property, string(text)); err != nil {
		t.mu.Lock()
		defer t.mu.Unlock()
		t.unsaved = true
		return fmt.Errorf("saving the epochs of message ids: %w", err)
	}
	return nil
}

// epochKey returns what a subscription's epoch is saved under: a hash of its name. t.mu is held.
func (t *Topic) epochKey(subscription string) string {
	key := fmt.Sprintf("%08x", crc32.ChecksumIEEE([]byte(subscription)))
	if t.highestOrders[key] == nil && len(t.highestOrders) >= maxSavedEpochs {
		return sharedEpochKey
	}
	return key
}

// raiseEpoch gives a durable subscription at least an epoch, which may not be acted on before Save.
func (t *Topic) raiseEpoch(subscription string, least int64) (epoch int64, highest *atomic.Int64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if least <= t.log.WithTrimmedSurvivors().PositionOf(t.firstHeld()).LedgerNumber() {
		least = 0 // every entry's ledger gives it that much
	}
	key := t.epochKey(subscription)
	epoch, known := t.record.Epochs[key]
	if !known {
		t.trackOrder(key)
	}
	if !known || least > epoch {
		if t.record.Epochs == nil {
			t.record.Epochs = map[string]int64{}
		}
		epoch = max(epoch, least)
		t.record.Epochs[key], t.unsaved = epoch, t.unsaved || t.record.Portable || epoch > 0
	}
	return epoch, t.highestOrders[key]
}

func (t *Topic) firstHeld() int64 {
	first, _ := t.log.WithTrimmedSurvivors().Bounds()
	return first
}

// HighestOrder returns an order that no id is above which a subscription's consumers have had here, or 0 if they have had none.
func (t *Topic) HighestOrder(subscription string) int64 {
	t.mu.Lock()
	defer t.mu.Unlock()
	if highest := t.highestOrders[t.epochKey(subscription)]; highest != nil {
		return highest.Load()
	}
	return 0
}

// clockEpoch returns an epoch above what any region has given out so far. A region that has held the topic for longer than this one has higher indexes.
func (t *Topic) clockEpoch() int64 {
	var numbered int64
	for _, mark := range t.log.Sequences.Marks().All() {
		numbered += int64(mark)
	}
	_, end := t.log.Bounds()
	return t.regions.clock.now() + max(numbered-end, 0)>>epochShift + 1
}

// EpochNeeded returns the epoch that a consumer needs if it has come from another region. It asks the peers what they
// have sent the subscription, and goes by the clock for those that do not answer.
func (t *Topic) EpochNeeded(ctx context.Context, subscription string, durable bool) int64 {
	if !t.Portable() {
		return 0
	}
	if !durable {
		return t.clockEpoch() // no region keeps track of those
	}
	t.mu.Lock()
	peers, epoch := t.record.Peers, t.record.PeerLeftEpoch
	t.mu.Unlock()
	highest, all := t.regions.askHighest(ctx, peers, t.name, subscription)
	if highest > 0 {
		epoch = max(epoch, epochAbove(highest, t.firstHeld()))
	}
	if !all {
		epoch = max(epoch, t.clockEpoch())
	}
	return max(epoch, t.regions.rebuiltSince(t.log.Created()))
}

// IDOf returns the id that a receipt gives for an entry that the log holds. One that is not portable has no failover
// epoch yet.
func (t *Topic) IDOf(p storage.Position) storage.Position {
	if !t.Portable() || p.Entry < 0 {
		return p
	}
	index, match := t.log.WithTrimmedSurvivors().IndexOf(p)
	if match != storage.Exact {
		return p
	}
	return t.codec.idOf(index, p, t.codec.keyAt(index), 0).encode()
}

// Log is a topic's entries as a consumer sees them: the whole log, or its compacted view.
type Log interface {
	Bounds() (first, end int64)
	IndexOf(storage.Position) (int64, storage.Match)
}

// Start is where delivery begins for an id that a client names.
type Start struct {
	// Index is that of the first entry to deliver.
	Index int64
	// Exact says that the id is that of the entry at Index.
	Exact bool

	requested storage.Position // zero for a start that is no id
	id        portableID       // if that is portable
	// seenMarks is what the id's owner has had of each origin. In another region's order, some of it may lie beyond Index, or be yet to arrive.
	seenMarks storage.Marks
	// entryIndex is the index that the id's entry has or will have, or -1.
	entryIndex int64
	// epoch puts what follows above the id.
	epoch int64
}

// Resolve finds where delivery begins for an id, or for one of the two ends.
//
// For an id of this log, that is its entry. Another region's log has its own order, of which this is certain: it had that
// origin's earlier entries before the entry, and whatever the origin had held when it wrote them. Everything else is delivered.
func (t *Topic) Resolve(ctx context.Context, log Log, p storage.Position) (Start, error) {
	if p.Ledger < -1 || p.Entry < -1 {
		return Start{}, errInvalid(p, "neither part can be below -1")
	}
	if !p.Portable() {
		index, match := log.IndexOf(p)
		if match == storage.Foreign {
			return Start{}, t.errForeign(p)
		}
		return Start{Index: index, Exact: match == storage.Exact, requested: p}, nil
	}
	i, err := decode(p)
	if err != nil {
		return Start{}, err
	}
	if i.order>>epochShift > maxEpoch() {
		return Start{}, errInvalid(p, "it is years ahead of the clock")
	}
	s, f := Start{requested: p, id: i, entryIndex: -1}, t.codec.find(i)
	switch {
	case f.issuedHere:
		s.Index, s.entryIndex = f.Next, f.Next
		if i.adjust == plusOne {
			s.Index++
		}
	case f.number == 0 && !t.Portable():
		return Start{}, t.errForeign(p)
	case f.number == 0:
	case t.codec.mayBeReused(&f, i):
		s.Index, _ = log.IndexOf(storage.StartOfLedgerNumber(i.order>>epochShift + 1))
		s.Index = min(s.Index, f.Next)
	case i.logTag == t.codec.logTag && !f.Exact && f.number <= f.Mark:
		s.Index = f.Previous + 1 // it is trimmed and forgotten
	default:
		if err := t.translate(ctx, &s, &f); err != nil {
			return Start{}, errcode.Unavailable.Errorf("reading %s: %v", t.name, err)
		}
	}
	first, _ := log.Bounds()
	s.Index = max(s.Index, first)
	s.Exact = f.Held && s.Index == s.entryIndex && i.adjust == unadjusted
	s.epoch = epochAbove(i.order, s.Index)
	if f.issuedHere {
		s.epoch = (i.order - f.Next) >> epochShift
	}
	return s, nil
}

// ForTableView returns a start for a consumer that keeps the latest value of each key. If that is due messages
// from before ones that it has had elsewhere, it gets those again: it would otherwise end on older values.
func (t *Topic) ForTableView(s Start) Start {
	if _, end := t.log.Bounds(); len(t.log.Sequences.Marks()) > 1 && t.nextMessage(s.Index) < end {
		s.seenMarks = nil
	}
	return s
}

func (t *Topic) errForeign(p storage.Position) error {
	return errcode.NotAllowed.Errorf("message id %d:%d is not from region %s, and an id from another region works only if its topic was replicated, among regions that were all finalized, when it was given out",
		p.Ledger, p.Entry, t.regions.region)
}

// translate places an id that another log gave out, of an origin that this one knows.
func (t *Topic) translate(ctx context.Context, s *Start, f *lookupResult) error {
	nearest, passed := f.Previous, s.id.adjust == plusOne || s.id.unnumbered
	if f.Exact {
		nearest = f.Next
	}
	s.seenMarks = storage.Marks{}
	if nearest >= 0 {
		seen, err := t.log.SeenBy(ctx, nearest)
		if err != nil {
			return err
		}
		s.seenMarks = seen
	}
	s.seenMarks.Set(f.origin, f.number-1)
	if passed {
		s.seenMarks.Set(f.origin, f.number)
	}

	// Local entries count as passed if they lie before the nearest entry.
	s.Index = nearest + 1
	if f.Exact && !passed {
		s.Index = nearest
	}
	for origin := range t.log.Sequences.Marks().All() {
		s.Index = min(s.Index, t.firstMessageAbove(origin, s.seenMarks.Of(origin)))
	}
	_, end := t.log.Bounds()
	switch next := t.nextMessage(s.Index); {
	case s.id.unnumbered:
	case f.Exact && next == f.Next:
		s.Index, s.entryIndex = next, next
	case f.number > f.Mark && next == end:
		s.entryIndex = end + int64(f.number-f.Mark-1)
	}
	return nil
}

// firstMessageAbove returns an index before which an origin has no message with a number above a mark.
func (t *Topic) firstMessageAbove(origin storage.Origin, mark uint64) int64 {
	for {
		at := t.log.Sequences.FindNumber(origin, mark+1)
		if !at.Exact || t.nextMessage(at.Next) == at.Next {
			return at.Next
		}
		mark++
	}
}

// nextMessage passes over the entries that are never delivered.
func (t *Topic) nextMessage(index int64) int64 {
	first, end := t.log.Bounds()
	if index < first {
		return index
	}
	if next, found := t.log.NthMessage(index, 1); found {
		return next
	}
	return end
}

// Excluding returns the id after a portable one, which stands for what follows its entry. It returns any other as it is.
func Excluding(p storage.Position) storage.Position {
	if p.Portable() && adjustment(p.Entry&adjustmentMask) == unadjusted {
		p.Entry++
	}
	return p
}

// PositionOf returns the position of the entry that an id names, if the log holds it. An id that is not portable is its own position.
func (t *Topic) PositionOf(p storage.Position) (position storage.Position, held bool) {
	if !p.Portable() {
		p, _ = p.SplitFailoverEpoch()
		return p, true
	}
	i, err := decode(p)
	if err != nil || i.adjust != unadjusted {
		return p, false
	}
	f := t.codec.find(i)
	return f.Position, t.codec.holds(&f, i)
}
