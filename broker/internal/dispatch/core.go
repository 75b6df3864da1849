package dispatch

import (
	"cmp"
	"iter"
	"maps"
	"slices"
	"sort"
)

// Mode says how a subscription spreads its messages over its consumers, by its number in the protocol.
type Mode uint8

const (
	// Exclusive admits one consumer.
	Exclusive Mode = iota
	// Shared deals entries out among all consumers.
	Shared
	// Failover sends everything to one consumer while the others stand by.
	Failover
	// KeyShared sends all entries of a key to one consumer.
	KeyShared
)

func (m Mode) String() string { return [...]string{"Exclusive", "Shared", "Failover", "Key_Shared"}[m] }

// IsShared reports whether several consumers are sent entries at a time.
func (m Mode) IsShared() bool { return m == Shared || m == KeyShared }

// acks is the core's view of a cursor. That also saves how often each entry has been sent again, of which the core has a copy.
type acks interface {
	NextUnacked(from int64) int64
	Redeliveries() map[int64]uint32
	SetRedeliveries(index int64, count uint32)
	ForgetRedeliveries()
}

// member is a consumer as the core sees it.
type member struct {
	name     string
	priority int32 // lower goes first
	permits  int64 // in messages; a large batch takes it below zero
	backedUp bool  // its connection takes nothing for now

	keys Keys

	index        int    // in core.members
	heapIndex    int    // 1 + its index in readyConsumers.withQueued, or 0
	lowestQueued uint64 // a lower bound on the entries that it could take from its own queues

	// Only in the shared modes.
	unacked         int64     // messages
	entries         int       // that those are in
	blocked         bool      // it reached the limit, and is not yet back at half of it
	partialMessages int       // chunked messages that it has a part of
	chunks          waitQueue // further chunks of those, which wait until it has permits
	queue           waitQueue // entries of its keys, which wait until it is ready
	drainedSlots    int64     // slots that it has finished with after they had moved

	consumer *Consumer // the core never looks at it
}

func (m *member) hasPermits() bool { return m.permits > 0 && !m.backedUp }

func (m *member) ready() bool { return m.hasPermits() && !m.blocked }

// entryInfo is an entry as the core sees it.
type entryInfo struct {
	index    int64
	messages int64 // that are not acked
	slot     int32 // of its key, if the subscription looks at keys

	// The chunks of a message must all reach one consumer. chunkOf identifies the message.
	chunkOf     string
	first, last bool
}

type pendingAck struct {
	consumer *member
	messages int64
	slot     int32
}

// core decides which entry goes to which consumer. It has no lock, clock or I/O.
//
// At any moment there is one current entry, which nextToDispatch returns, and only that one can be sent. So a read that
// was overtaken by a rewind or an ack is harmless: each of its entries is either still current or is ignored.
type core struct {
	coreConfig
	members        []*member // by priority, and then by arrival
	active         *member   // nil in the shared modes
	ready          readyConsumers
	memoryPressure int // the last result of trackingMemory.memoryPressure
	ranges         hashRanges
	redeliveries   map[int64]uint32
	deliveryState
}

// coreConfig is the part of a core that is kept when the cursor moves.
type coreConfig struct {
	acks      acks
	schedule  Schedule // nil if nothing is ever delayed
	partition int      // the topic's index in a partitioned topic, or -1
	mode      Mode
	modeKnown bool // a consumer has said what the mode is
	// Per consumer, and for all together. Zero is no limit.
	maxUnacked, maxUnackedInAll int64
	ignoreDelays, paused        bool
	lease                       Lease
}

// deliveryState is what has become of the entries since delivery last started from the first unacked one.
type deliveryState struct {
	first int64 // the entries before it are acked or trimmed
	next  int64 // no entry from here on has been sent or postponed
	sent  int64 // no entry from here on has been sent

	// Only in the shared modes. Every unacked entry before next is pending an ack, delayed, or in one wait queue.
	pendingAcks      map[int64]pendingAck
	replay           waitQueue  // can be sent as soon as it is the lowest
	awaitingConsumer waitQueue  // waits for any Shared member to be ready
	unowned          waitQueue  // waits for a sticky member with its slot
	currentQueue     *waitQueue // of the current entry
	slotHolders      map[int32]slotHolder
	chunked          chunkedMessages
	delayed          delayedEntries
	roundRobin       int
	unacked          int64 // messages, of all members
	blocked          bool  // by the limit on all unacked messages

	peakPendingAcks int
	queueBytes      int64 // as last measured
	queueMoves      int   // since then
}

// admits reports whether a consumer of this kind may join the present ones.
func (c *core) admits(mode Mode, keys Keys) bool {
	if len(c.members) == 0 {
		return true
	}
	present := c.members[0].keys
	return mode == c.mode && mode != Exclusive && keys.Sticky == present.Sticky && keys.OutOfOrder == present.OutOfOrder
}

func (c *core) join(m *member, mode Mode) {
	c.modeKnown, c.mode = true, mode
	if len(c.members) == 0 {
		// The cursor may have been moved.
		c.restart()
		c.redeliveries = c.acks.Redeliveries()
	}
	if !mode.IsShared() {
		c.forgetRedeliveries()
	}
	c.assignRanges(m)
	at := sort.Search(len(c.members), func(i int) bool { return c.members[i].priority > m.priority })
	c.members = slices.Insert(c.members, at, m)
	c.markAllReady()
	c.elect()
}

func (c *core) leave(m *member) {
	c.members = slices.DeleteFunc(c.members, func(other *member) bool { return other == m })
	for index, pending := range c.pendingAcks {
		if pending.consumer == m {
			c.takeBack(index)
		}
	}
	for _, message := range c.chunked.byFirst {
		if message.consumer == m {
			c.endChunkedMessage(message)
		}
	}
	c.requeue(&m.queue)
	c.releaseRanges(m)
	c.markAllReady()
	c.elect()
}

// restart forgets what was handed out, so that delivery starts again from the
// first unacked entry. No member may be holding entries.
func (c *core) restart() { c.deliveryState = deliveryState{} }

// elect picks the active consumer. Partitions pick by name, so that each of the
// consumers gets a share whichever nodes serve them. On a plain topic the first
// to come keeps its place, which spares a rewind.
func (c *core) elect() {
	var chosen *member
	if !c.mode.IsShared() && len(c.members) > 0 {
		chosen = c.members[0]
		if c.partition >= 0 {
			best := slices.DeleteFunc(slices.Clone(c.members), func(m *member) bool { return m.priority > chosen.priority })
			slices.SortStableFunc(best, func(a, b *member) int { return cmp.Compare(a.name, b.name) })
			chosen = best[c.partition%len(best)]
		}
	}
	if chosen != c.active {
		c.active = chosen
		c.restart()
	}
}

// demand returns how many messages the consumers would take now, counting no further than it needs to reach enough.
func (c *core) demand(enough int64) (messages int64) {
	switch {
	case c.paused, c.blocked && len(c.chunked.byFirst) == 0:
		return 0
	case c.active != nil && c.active.ready():
		return c.active.permits
	case !c.mode.IsShared():
		return 0
	}
	for m := range c.receiversFrom(0) {
		if m.ready() && !c.blocked {
			messages += m.permits
		} else if m.partialMessages > 0 {
			messages++ // its next chunk
		}
		if messages >= enough {
			break
		}
	}
	return messages
}

func (c *core) noDemand() bool { return c.demand(1) == 0 }

// pick returns who should get the current entry. Failing that, it returns the wait queue
// in which the entry can wait while later ones go ahead, if they may.
func (c *core) pick(info entryInfo) (*member, *waitQueue) {
	if !c.mode.IsShared() {
		if c.active != nil && c.active.ready() {
			return c.active, nil
		}
		return nil, nil
	}
	if message := c.chunkedMessageOf(info); message != nil {
		return message.pick()
	}
	if c.mode == KeyShared {
		return c.pickByKey(info)
	}
	best := c.readyFrom(0)
	if best == nil {
		return nil, &c.awaitingConsumer
	}
	if next := c.readyFrom(c.roundRobin); next != nil && next.priority == best.priority {
		best = next
	}
	c.roundRobin = best.index + 1
	return best, nil
}

// markSent records that m was sent the current entry.
func (c *core) markSent(m *member, info entryInfo) {
	m.permits -= info.messages
	c.advancePast(info.index)
	c.sent = max(c.sent, info.index+1)
	if !c.mode.IsShared() {
		return
	}
	put(&c.pendingAcks, info.index, pendingAck{m, info.messages, info.slot})
	m.entries++
	c.countUnacked(m, info.messages)
	c.holdSlot(m, info.slot)
	if info.chunkOf != "" {
		c.noteChunk(m, info)
	}
}

// outstanding reports whether a member was sent an entry that is not acked.
func (c *core) outstanding() bool {
	return len(c.pendingAcks) > 0 || c.active != nil && c.acks.NextUnacked(0) < c.sent
}

// acked records that a whole entry was acked, by whichever consumer. If it waits
// in a wait queue, it leaves that when its turn comes.
func (c *core) acked(index int64) {
	if c.redeliveries[index] > 0 {
		c.setRedeliveries(index, 0)
	}
	if c.mode.IsShared() && !c.release(index) {
		c.delayed.waiting.Remove(uint64(index))
	}
}

// reconcile takes in the acks that the core was not told of one by one.
func (c *core) reconcile() {
	for _, indexes := range []iter.Seq[int64]{maps.Keys(c.pendingAcks), maps.Keys(c.redeliveries), maps.Keys(c.chunked.byFirst)} {
		for index := range indexes {
			if c.acks.NextUnacked(index) != index {
				c.acked(index)
			}
		}
	}
	if !c.delayed.waiting.IsEmpty() {
		c.schedule.KeepUnacked(&c.delayed.waiting)
	}
	c.trimmed(c.acks.NextUnacked(0))
}

// partlyAcked records that only so many messages of a batch are left.
func (c *core) partlyAcked(index, left int64) {
	if pending, ok := c.pendingAcks[index]; ok && left < pending.messages {
		c.countUnacked(pending.consumer, left-pending.messages)
		c.pendingAcks[index] = pendingAck{pending.consumer, left, pending.slot}
	}
}

// redeliver takes one entry back from m, and returns how many messages that was.
// It is for the shared modes: the others keep order, so they can only rewind.
func (c *core) redeliver(m *member, index int64) (messages int64) {
	pending := c.pendingAcks[index]
	if pending.consumer != m {
		return 0
	}
	c.takeBack(index)
	c.setRedeliveries(index, c.redeliveries[index]+1)
	return pending.messages
}

// redeliverAll takes back everything that m has not acked.
func (c *core) redeliverAll(m *member) (messages int64) {
	if m == c.active {
		c.restart()
	}
	for index := range c.pendingAcks {
		messages += c.redeliver(m, index)
	}
	return messages
}

func (c *core) takeBack(index int64) {
	c.release(index)
	c.replay.Add(uint64(index))
}

func (c *core) release(index int64) bool {
	c.endChunkedMessage(c.chunked.byFirst[index])
	return c.removePendingAck(index)
}

func (c *core) removePendingAck(index int64) bool {
	pending, ok := c.pendingAcks[index]
	if ok {
		delete(c.pendingAcks, index)
		pending.consumer.entries--
		c.countUnacked(pending.consumer, -pending.messages)
		c.releaseSlot(pending.slot)
	}
	return ok
}

// put makes the map on first use: most subscriptions never need theirs.
func put[K comparable, V any](m *map[K]V, key K, value V) {
	if *m == nil {
		*m = map[K]V{}
	}
	(*m)[key] = value
}

func (c *core) countUnacked(m *member, messages int64) {
	m.unacked += messages
	c.unacked += messages
	was, allWere := m.blocked, c.blocked
	m.blocked = blocks(c.maxUnacked, m.unacked, was) || c.atPendingLimit(m)
	c.blocked = blocks(c.maxUnackedInAll, c.unacked, allWere)
	if allWere && !c.blocked {
		c.markAllReady()
	} else if was && !m.blocked {
		c.markReady(m)
	}
}

// limitUnacked changes the limits, and works out again who is blocked.
func (c *core) limitUnacked(each, inAll int64) {
	if each == c.maxUnacked && inAll == c.maxUnackedInAll {
		return
	}
	c.maxUnacked, c.maxUnackedInAll = each, inAll
	c.blocked = blocks(inAll, c.unacked, false)
	for _, m := range c.members {
		m.blocked = blocks(each, m.unacked, false) || c.atPendingLimit(m)
	}
	c.markAllReady()
}

// blocks reports whether a limit holds delivery back: from reaching it until being back at half of it.
func blocks(limit, unacked int64, blocked bool) bool {
	return limit > 0 && (unacked >= limit || blocked && unacked > limit/2)
}

func (c *core) setRedeliveries(index int64, count uint32) {
	if count == 0 {
		delete(c.redeliveries, index)
	} else {
		put(&c.redeliveries, index, count)
	}
	c.acks.SetRedeliveries(index, count)
}

func (c *core) forgetRedeliveries() {
	if len(c.redeliveries) > 0 {
		c.acks.ForgetRedeliveries()
	}
	c.redeliveries = nil
}
