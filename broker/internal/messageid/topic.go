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

	"github.com/geminga-mq/geminga/storage"
)

const (
	// property holds the record, with the log.
	property = "messageIds"
	// maxSlots bounds the record, which every write of the log's metadata repeats. Further subscriptions share one slot.
	maxSlots   = 32
	sharedSlot = "*"
)

// record is what a topic must remember for its ids never to go down.
type record struct {
	// Portable stays set once the topic has had peers that all understand such ids.
	Portable bool     `json:"portable,omitempty"`
	Peers    []string `json:"peers,omitempty"`
	// Departed is the epoch at which a region last ceased to be a peer. Nobody can ask it what it gave out.
	Departed int64 `json:"departed,omitempty"`
	// Epochs has a slot for each durable subscription that has had a consumer here, by a hash of its name.
	Epochs map[string]int64 `json:"epochs,omitempty"`
}

// Topic is the ids of one loaded topic.
type Topic struct {
	codec
	name    string
	regions *Regions
	// portableFrom is the log's end when the topic came to have portable ids, or math.MaxInt64.
	portableFrom atomic.Int64

	saving sync.Mutex

	mu      sync.Mutex
	record  record
	unsaved bool
	// highest has, for each slot, an order that none of its consumers' ids is above.
	highest map[string]*atomic.Int64
}

// Open returns the ids of a topic. It does no I/O.
func (r *Regions) Open(name string, log *storage.Log) *Topic {
	t := &Topic{name: name, regions: r, highest: map[string]*atomic.Int64{}}
	t.open(log, r.own)
	t.portableFrom.Store(math.MaxInt64)
	if text := log.Property(property); text != "" && json.Unmarshal([]byte(text), &t.record) != nil {
		t.record, t.unsaved = record{Portable: true, Departed: t.clockEpoch()}, true
	}
	if t.record.Portable {
		t.portableFrom.Store(0)
	}
	// What was sent before the topic was loaded is not known, but it was behind the clock.
	for slot, epoch := range t.record.Epochs {
		_, end := log.Bounds()
		t.highest[slot] = new(atomic.Int64)
		t.highest[slot].Store(orderOf(max(epoch, r.clock.now(), log.PositionOf(end).LedgerNumber()), end))
	}
	return t
}

// Portable reports whether clients that attach now are given portable ids.
func (t *Topic) Portable() bool { return t.portableFrom.Load() != math.MaxInt64 }

// SetPeers says which regions the topic is copied to now.
func (t *Topic) SetPeers(peers []string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if !slices.Equal(peers, t.record.Peers) {
		if t.record.Portable && slices.ContainsFunc(t.record.Peers, func(region string) bool { return !slices.Contains(peers, region) }) {
			t.record.Departed = t.clockEpoch()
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

// NeedsSave reports whether Save has anything to write.
func (t *Topic) NeedsSave() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.becomePortable()
	return t.unsaved
}

// Save makes the record durable.
func (t *Topic) Save(ctx context.Context) error {
	t.saving.Lock()
	defer t.saving.Unlock()
	t.mu.Lock()
	if !t.unsaved {
		t.mu.Unlock()
		return nil
	}
	text, err := json.Marshal(t.record)
	t.unsaved = false
	t.mu.Unlock()
	if err == nil {
		err = t.log.SetProperty(context.WithoutCancel(ctx), property, string(text))
	}
	if err != nil {
		t.mu.Lock()
		defer t.mu.Unlock()
		t.unsaved = true
		return fmt.Errorf("saving the epochs of message ids: %w", err)
	}
	return nil
}

// slotOf returns the slot that a subscription has, or would get. t.mu is held.
func (t *Topic) slotOf(subscription string) string {
	slot := fmt.Sprintf("%08x", crc32.ChecksumIEEE([]byte(subscription)))
	if t.highest[slot] == nil && len(t.highest) >= maxSlots {
		return sharedSlot
	}
	return slot
}

// raise gives a durable subscription a slot, and at least an epoch. Neither may be acted on before Save.
func (t *Topic) raise(subscription string, least int64) (epoch int64, highest *atomic.Int64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if least <= t.log.WithTrimmedSurvivors().PositionOf(t.firstHeld()).LedgerNumber() {
		least = 0 // every entry's ledger gives it that much
	}
	slot := t.slotOf(subscription)
	epoch, known := t.record.Epochs[slot]
	if !known {
		t.highest[slot] = new(atomic.Int64)
	}
	if !known || least > epoch {
		if t.record.Epochs == nil {
			t.record.Epochs = map[string]int64{}
		}
		epoch = max(epoch, least)
		t.record.Epochs[slot], t.unsaved = epoch, t.unsaved || t.record.Portable || epoch > 0
	}
	return epoch, t.highest[slot]
}

func (t *Topic) firstHeld() int64 {
	first, _ := t.log.WithTrimmedSurvivors().Bounds()
	return first
}

// Highest returns an order that no id is above which a subscription's consumers have had here, or 0 if they have had none.
func (t *Topic) Highest(subscription string) int64 {
	t.mu.Lock()
	defer t.mu.Unlock()
	if highest := t.highest[t.slotOf(subscription)]; highest != nil {
		return highest.Load()
	}
	return 0
}

// clockEpoch returns an epoch above what any region has given out so far. A region that has held the topic for longer than this one has higher indexes.
func (t *Topic) clockEpoch() int64 {
	var numbered int64
	for _, mark := range t.log.Marks() {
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
	peers, epoch := t.record.Peers, t.record.Departed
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

// Of returns the id that a receipt gives for an entry that the log holds. One that is not portable has no failover
// epoch yet.
func (t *Topic) Of(p storage.Position) storage.Position {
	if !t.Portable() || p.Entry < 0 {
		return p
	}
	index, match := t.log.WithTrimmedSurvivors().IndexOf(p)
	if match != storage.Exact {
		return p
	}
	return t.idOf(index, p, t.nameAt(index), 0).encode()
}
