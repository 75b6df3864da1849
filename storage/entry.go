package storage

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"fmt"
	"math"
	"time"

	"github.com/geminga-mq/geminga/internal/sequence"
	"github.com/geminga-mq/geminga/internal/stored"
	"github.com/geminga-mq/geminga/storage/internal/ledger"
)

// Kind says what an entry is for. Only a Message is delivered: to a cursor, the others are acked already.
type Kind byte

const (
	// Message holds a producer's bytes.
	Message Kind = iota
	// Placeholder stands for a message whose replication list leaves this region out. It has the message's sequence
	// number and no payload, so that the origin's numbers have no hole.
	Placeholder
	// Gap stands for a range of sequence numbers whose messages were dropped before they could be copied here.
	Gap
	// ControlEntry holds data of the broker's own. It is copied to peers as it is, unless it is local.
	ControlEntry
	// DuplicateCopy holds messages that earlier entries of the log have too, because their producer sent them to two
	// regions. Peers get it as a Message. Only the log makes one, and only in a region of version 2.
	DuplicateCopy
)

// Position is an entry's place in its ledger, which clients know as a message id.
type Position struct{ Ledger, Entry int64 }

// Origin is the log that gave an entry its sequence number: one incarnation of a topic in one region. The incarnation
// is a random number, drawn again whenever the region cannot be sure to go on where it left off.
type Origin struct {
	Region      string
	Incarnation uint64
}

// Entry is one record of a log.
type Entry struct {
	// Index counts the log's entries from zero, across ledgers. The log sets it and Position.
	Index    int64
	Position Position

	Kind Kind
	// Time is when the origin took the entry, in Unix milliseconds. The log sets it if it is zero.
	Time int64
	// Stamp, unless zero, is what Rank goes by in place of Time. The log sets it, in a region of version 2.
	Stamp int64
	// Late says that an earlier entry of this log ranks higher. The log sets it.
	Late bool
	// Seen has those of its writer's marks of other origins that have changed since the origin's
	// entry before it, and now and then all. The log sets it along with Stamp. See SeenBy.
	Seen Marks
	// Count is the number of messages in Data.
	Count int32
	// Due, if above zero, is when a delayed message is to be delivered, in Unix milliseconds.
	Due int64

	// Origin and Sequence are zero in what a producer appends, and the log numbers the entry.
	// With them set, the entry is a copy from another region.
	Origin   Origin
	Sequence uint64
	// GapStart is the first number that a Gap stands for; Sequence is the last.
	GapStart uint64
	// Local keeps the entry in its region. It takes no number.
	Local bool
	// ReplicateTo names the regions that the entry is for; nil means all.
	ReplicateTo []string

	// Producer, if set, has the log refuse the entry as a duplicate unless
	// ProducerFirst is above the last ProducerLast under that name. A copy only keeps them.
	Producer                    string
	ProducerFirst, ProducerLast int64
	// Resent says that the producer may have sent the entry before. It needs a region of version 2.
	Resent bool
	// ExplicitIDs says that the application chooses the sequence ids. It needs the same.
	ExplicitIDs bool
	// DuplicateOf names the earlier entries that have the messages of a DuplicateCopy, or some of those of a Message.
	DuplicateOf []OriginalRef
	// The next three are not stored. SequenceIDs, if set, are those of the entry's messages, which the log would otherwise
	// have to work out. InOrder says that they follow on from the producer's earlier ones, which it need then not tell apart.
	SequenceIDs *sequence.Set
	InOrder     bool
	// ProducerRevision, unless zero, has the append fail if StoredIDs would give another by now.
	ProducerRevision int64

	// Surviving is set in a batch of which only some messages are delivered, and has a 1 for each of those. The others
	// are duplicates, or compaction has dropped them.
	Surviving []uint64
	// EarlierChunks is set by a compacted view in a message's last chunk, if the others have to be delivered before it.
	EarlierChunks [][]byte

	// Data must not be changed once a log has returned it.
	Data []byte
}

// HasMessages reports whether Data is a producer's, whether or not this log delivers it.
func (e *Entry) HasMessages() bool { return e.Kind == Message || e.Kind == DuplicateCopy }

// ForPeers makes all of an entry's messages new again, for sending. The two copies may reach a peer in the other order,
// so each region decides for itself which is the duplicate.
func (e *Entry) ForPeers() {
	if e.DuplicateOf != nil {
		e.Kind, e.DuplicateOf, e.Surviving = Message, nil, nil
	}
}

// Duplicate returns an entry that every log answers with ErrDuplicate, in its turn.
func Duplicate() Entry { return Entry{Origin: Origin{Incarnation: 1}} }

var entryFormat = stored.Format{Name: "log entry", Version: 2}

const (
	numbered = 1 << iota
	hasReplicateTo
	deduplicated
	delayed
	// These need version 2.
	stamped
	stampedAhead
	late
	seen
	resent
	explicitIDs
	hasOriginals

	firstEntryFlags = stamped - 1
	knownEntryFlags = firstEntryFlags | stamped | stampedAhead | late | seen | resent | explicitIDs | hasOriginals
)

func (e *Entry) flags() uint64 {
	return flagIf(!e.Local, numbered) |
		flagIf(e.ReplicateTo != nil, hasReplicateTo) |
		flagIf(e.Producer != "", deduplicated) |
		flagIf(e.Due > 0, delayed) |
		flagIf(e.Stamp != 0, stamped) |
		flagIf(e.Stamp != 0 && e.Stamp != e.Time, stampedAhead) |
		flagIf(e.Late, late) |
		flagIf(len(e.Seen) > 0, seen) |
		flagIf(e.Resent, resent) |
		flagIf(e.ExplicitIDs, explicitIDs) |
		flagIf(e.DuplicateOf != nil, hasOriginals)
}

// encode returns an entry as it is stored. Numbers are varints and texts have
// their size before them, unless a width is given.
//
//	u8 version | u8 kind | flags | time | count
//	if numbered:      region | u64 incarnation | sequence | for a gap, its start
//	if replicateTo:   number of regions | regions
//	if deduplicated:  producer | first | last
//	if delayed:       due
//	if stampedAhead:  stamp, less the time
//	if seen:          marks
//	if hasOriginals:  list of (index | at | original's at | length | original's count)
//	data
func (e *Entry) encode() []byte {
	var scratch [128]byte
	version, flags := byte(1), e.flags()
	if flags > firstEntryFlags || e.Kind == DuplicateCopy {
		version = 2
	}
	header := binary.AppendUvarint(append(scratch[:0], version, byte(e.Kind)), flags)
	header = stored.AppendInt(stored.AppendInt(header, e.Time), int64(e.Count))
	if !e.Local {
		header = binary.AppendUvarint(e.Origin.append(header), e.Sequence)
		if e.Kind == Gap {
			header = binary.AppendUvarint(header, e.GapStart)
		}
	}
	if e.ReplicateTo != nil {
		header = stored.AppendInt(header, int64(len(e.ReplicateTo)))
		for _, region := range e.ReplicateTo {
			header = stored.AppendBytes(header, region)
		}
	}
	if e.Producer != "" {
		header = stored.AppendBytes(header, e.Producer)
		header = stored.AppendInt(stored.AppendInt(header, e.ProducerFirst), e.ProducerLast)
	}
	if e.Due > 0 {
		header = stored.AppendInt(header, e.Due)
	}
	if flags&stampedAhead != 0 {
		header = stored.AppendInt(header, e.Stamp-e.Time)
	}
	if flags&seen != 0 {
		header = e.Seen.append(header)
	}
	if e.DuplicateOf != nil {
		header = appendOriginalRefs(header, e.DuplicateOf)
	}
	return bytes.Join([][]byte{header, e.Data}, nil) // allocates without zeroing
}

// decodeEntry returns an entry whose Data shares raw.
func decodeEntry(raw []byte) (Entry, error) {
	fields := stored.Read(raw)
	version := int(fields.Byte())
	if err := entryFormat.Check(version); err != nil {
		return Entry{}, err
	}
	kind, flags := Kind(fields.Byte()), fields.Uint()
	if kind > DuplicateCopy || flags&^knownEntryFlags != 0 || version == 1 && (flags > firstEntryFlags || kind == DuplicateCopy) {
		return Entry{}, fmt.Errorf("the %s has the kind %d and the flags %#x, which this binary does not know", entryFormat.Name, kind, flags)
	}
	e := Entry{Kind: kind, Time: fields.Int(), Count: int32(fields.Int()), Local: flags&numbered == 0, Resent: flags&resent != 0, ExplicitIDs: flags&explicitIDs != 0}
	if !e.Local {
		e.Origin, e.Sequence = readOrigin(&fields), fields.Uint()
		if e.Kind == Gap {
			e.GapStart = fields.Uint()
		}
	}
	if flags&hasReplicateTo != 0 {
		e.ReplicateTo = make([]string, fields.Count())
		for i := range e.ReplicateTo {
			e.ReplicateTo[i] = fields.Text()
		}
	}
	if flags&deduplicated != 0 {
		e.Producer, e.ProducerFirst, e.ProducerLast = fields.Text(), fields.Int(), fields.Int()
	}
	if flags&delayed != 0 {
		e.Due = fields.Int()
	}
	if flags&stamped != 0 {
		e.Stamp = e.Time
	}
	if flags&stampedAhead != 0 {
		e.Stamp = e.Time + fields.Int()
	}
	e.Late = flags&late != 0
	if flags&seen != 0 {
		if marks := readMarks(&fields); len(marks) > 0 {
			e.Seen = marks
		}
	}
	var err error
	if flags&hasOriginals != 0 {
		e.DuplicateOf, err = readOriginalRefs(&fields, e.Count)
	}
	if kind == Message && e.DuplicateOf != nil {
		e.Surviving = newMessages(e.DuplicateOf, e.Count)
	}
	e.Data = fields.Rest()
	if err := cmp.Or(fields.Err(), err); err != nil {
		return Entry{}, fmt.Errorf("the %s is damaged: %w", entryFormat.Name, err)
	}
	return e, nil
}

func (o Origin) append(dst []byte) []byte {
	return binary.BigEndian.AppendUint64(stored.AppendBytes(dst, o.Region), o.Incarnation)
}

func readOrigin(fields *stored.Fields) Origin {
	o := Origin{Region: fields.Name()}
	if incarnation := fields.Take(8); incarnation != nil {
		o.Incarnation = binary.BigEndian.Uint64(incarnation)
	}
	return o
}

func (e *Entry) setTime() {
	if e.Time == 0 {
		e.Time = time.Now().UnixMilli()
	}
}

// encodeInPlace returns the entry as it is stored, and has Data share that.
func (e *Entry) encodeInPlace() []byte {
	raw := e.encode()
	e.Data = raw[len(raw)-len(e.Data):]
	return raw
}

// Stock consumers drop a message whose id is lower than one they have acked or sought, and two regions' positions have
// no order. So where clients are shown positions, the bits above a ledger's id hold an epoch, which counts failovers.
const epochShift = 53

// PortableBit is set in both halves of a portable message id, which is no position: only the broker can read it.
const PortableBit = 1 << 62

// Portable reports whether what a client has named is a portable id.
func (p Position) Portable() bool {
	return p.Ledger >= PortableBit && p.Entry >= PortableBit && p.Ledger != math.MaxInt64
}

// WithFailoverEpoch returns the position as a client is to see it in a failover epoch.
func (p Position) WithFailoverEpoch(epoch int) Position {
	if p.Ledger >= 0 && !p.Portable() {
		p.Ledger |= int64(epoch) << epochShift
	}
	return p
}

// SplitFailoverEpoch undoes WithFailoverEpoch for a position that a client has sent. The two ends of a log and portable ids have no
// epoch.
func (p Position) SplitFailoverEpoch() (plain Position, epoch int) {
	if p.Ledger < 0 || p.Ledger == math.MaxInt64 || p.Portable() {
		return p, 0
	}
	return Position{Ledger: p.Ledger & (1<<epochShift - 1), Entry: p.Entry}, int(p.Ledger >> epochShift)
}

// LedgerTick is the time for which a ledger's number stands. A region's numbers only grow, and catch up with its clock at each start.
const LedgerTick = ledger.ClockTick

// LedgerNumberAt returns the number that stands for a time.
func LedgerNumberAt(t time.Time) int64 { return ledger.ClockNumber(t) }

// LedgerNumber returns the number of a position's ledger, or 0 if it has none.
func (p Position) LedgerNumber() int64 { return ledger.NumberOf(max(p.Ledger, 0)) }

// StartOfLedgerNumber returns a position before the ledgers that have a number or a higher one, and after all others.
func StartOfLedgerNumber(number int64) Position {
	return Position{Ledger: ledger.FirstID(number), Entry: -1}
}
