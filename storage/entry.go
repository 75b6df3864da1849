package storage

import (
	"bytes"
	"encoding/binary"
	"fmt"

	"github.com/geminga-mq/geminga/internal/sequence"
	"github.com/geminga-mq/geminga/internal/stored"
)

// Kind says what an entry is for. Only a Message is delivered: to a cursor, the others are acked already.
type Kind byte

const (
	// Message holds a producer's bytes.
	Message Kind = iota
	// Stub takes up the number of a message that was meant for other regions.
	Stub
	// Gap takes up numbers whose messages were dropped before they could be copied here.
	Gap
	// Note holds something of the broker's own. It is copied to peers as it is, unless it is local.
	Note
)

// Position is an entry's place in its ledger, which clients know as a message id.
type Position struct{ Ledger, Entry int64 }

// Origin is one life of one topic in one region.
type Origin struct {
	Region string
	Life   uint64
}

// Marks holds the highest sequence number of each origin that a log has.
type Marks map[Origin]uint64

// Entry is one record of a log.
type Entry struct {
	// Index counts the log's entries from zero, across ledgers. The log sets it and Position.
	Index    int64
	Position Position

	Kind Kind
	// Time is when the origin took the entry, in Unix milliseconds. The log sets it if it is zero.
	Time int64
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
	// Audience names the regions that the entry is for; nil means all.
	Audience []string

	// Producer, if set, has the log refuse the entry as a duplicate unless
	// ProducerFirst is above the last ProducerLast under that name.
	Producer                    string
	ProducerFirst, ProducerLast int64
	// The next three are not stored. SequenceIDs, if set, are those of the entry's messages, which the log would otherwise
	// have to work out. InOrder says that they follow on from the producer's earlier ones, which it need then not tell apart.
	SequenceIDs *sequence.Set
	InOrder     bool
	// ProducerRevision, unless zero, has the append fail if StoredIDs would give another by now.
	ProducerRevision int64

	// Surviving is set in a batch that compaction has thinned: a 1 for each message that is left.
	Surviving []uint64

	// Data must not be changed once a log has returned it.
	Data []byte
}

var entryFormat = stored.Format{Name: "log entry", Version: 1}

const (
	numbered = 1 << iota
	addressed
	deduplicated
	delayed

	knownEntryFlags = numbered | addressed | deduplicated | delayed
)

// encode returns an entry as it is stored. Numbers are varints and texts have
// their size before them, unless a width is given.
//
//	u8 version | u8 kind | u8 flags | time | count
//	if numbered:      region | u64 life | sequence | for a gap, its start
//	if addressed:     number of regions | regions
//	if deduplicated:  producer | first | last
//	if delayed:       due
//	data
func (e *Entry) encode() []byte {
	var scratch [128]byte
	header := append(scratch[:0], byte(entryFormat.Version), byte(e.Kind), 0)
	header = stored.AppendInt(stored.AppendInt(header, e.Time), int64(e.Count))
	if !e.Local {
		header[2] |= numbered
		header = binary.AppendUvarint(e.Origin.append(header), e.Sequence)
		if e.Kind == Gap {
			header = binary.AppendUvarint(header, e.GapStart)
		}
	}
	if e.Audience != nil {
		header[2] |= addressed
		header = stored.AppendInt(header, int64(len(e.Audience)))
		for _, region := range e.Audience {
			header = stored.AppendBytes(header, region)
		}
	}
	if e.Producer != "" {
		header[2] |= deduplicated
		header = stored.AppendBytes(header, e.Producer)
		header = stored.AppendInt(stored.AppendInt(header, e.ProducerFirst), e.ProducerLast)
	}
	if e.Due > 0 {
		header[2] |= delayed
		header = stored.AppendInt(header, e.Due)
	}
	return bytes.Join([][]byte{header, e.Data}, nil) // allocates without zeroing
}

// decodeEntry returns an entry whose Data shares raw.
func decodeEntry(raw []byte) (Entry, error) {
	fields := stored.Read(raw)
	if err := entryFormat.Check(int(fields.Byte())); err != nil {
		return Entry{}, err
	}
	kind, flags := Kind(fields.Byte()), fields.Byte()
	if kind > Note || flags&^knownEntryFlags != 0 {
		return Entry{}, fmt.Errorf("the %s has the kind %d and the flags %#x, which this binary does not know", entryFormat.Name, kind, flags)
	}
	e := Entry{Kind: kind, Time: fields.Int(), Count: int32(fields.Int()), Local: flags&numbered == 0}
	if !e.Local {
		e.Origin, e.Sequence = readOrigin(&fields), fields.Uint()
		if e.Kind == Gap {
			e.GapStart = fields.Uint()
		}
	}
	if flags&addressed != 0 {
		e.Audience = make([]string, fields.Count())
		for i := range e.Audience {
			e.Audience[i] = fields.Text()
		}
	}
	if flags&deduplicated != 0 {
		e.Producer, e.ProducerFirst, e.ProducerLast = fields.Text(), fields.Int(), fields.Int()
	}
	if flags&delayed != 0 {
		e.Due = fields.Int()
	}
	e.Data = fields.Rest()
	if fields.Err() != nil {
		return Entry{}, fmt.Errorf("the %s is damaged: %w", entryFormat.Name, fields.Err())
	}
	return e, nil
}

func (o Origin) append(dst []byte) []byte {
	return binary.BigEndian.AppendUint64(stored.AppendBytes(dst, o.Region), o.Life)
}

func readOrigin(fields *stored.Fields) Origin {
	o := Origin{Region: fields.Text()}
	if life := fields.Take(8); life != nil {
		o.Life = binary.BigEndian.Uint64(life)
	}
	return o
}
