package replicator

import (
	"encoding/binary"
	"fmt"
	"slices"

	"github.com/geminga-mq/geminga/geo"
	"github.com/geminga-mq/geminga/internal/stored"
	"github.com/geminga-mq/geminga/internal/version"
	"github.com/geminga-mq/geminga/storage"
)

// There are two frames, each one datagram. Numbers are varints, and texts and
// lists have their length before them.
//
//	offer:     header | region | node | generation | origin | its only | schemas | in version 2, dependencies | entries | trailer
//	report:    header | refusal | redundant origin | u8 withheld | in version 2, taken marks | trailer
//	trailer:   nothing, or with its size before it: holdings | earlier origins, as marks | lists (origin, regions) | u8 shared list
//	header:    u8 version | topic | serial | sent marks | standing
//	standing:  life | marks | passed marks | only | u8 sends | holes (origin, after, through, u8 expected) | wanted origins
//	entry:     u8 kind and flags | sequence | time | count | audience | stamp less time | marks seen | producer, first, last | data
//	dependency: first number that it binds | origin | mark
//	marks:     list of (origin, number)
//	origin:    region | life
const (
	appendRequestService  = "offer"
	appendResponseService = "report"
)

var frameFormat = stored.Format{Name: "replication frame", Version: 2}

// In version 2, these flags share a byte with an entry's kind.
const (
	flagSeen = 0x04 << iota
	flagExplicitIDs
	flagStamped
	flagStampedAhead
	flagProducer
	flagResent

	kindBits = flagSeen - 1
)

// logState is what one region tells another of its log, in every frame.
type logState struct {
	// incarnation is zero in a refusal from a region that has not loaded the topic.
	incarnation uint64
	// marks are durable, and passed is where each origin's last gap ends.
	marks, passed storage.Marks
	// localList is the region's own replication list for the topic, if it has one.
	localList []string
	// isSender says that it counts the other region among its peers.
	isSender bool
	// unavailable are the next numbers that the other region needs and this one cannot give it.
	unavailable []unavailableRange
	// wants are the origins on which this region is held up by someone's hole, or for which the other's entries wait.
	wants []storage.Origin
	// acked has the highest numbers of the other region's origins that acks have named, where they are beyond
	// the marks. Each travels as an empty hole, which blocks nothing.
	acked storage.Marks
	// holdings is nil in the word of a node of version 1, which passes over the trailer with this and the rest.
	holdings *storage.Holdings
	// earlierOrigins has the last number that the region's log has given out under each origin but its present one.
	earlierOrigins storage.Marks
	// lists are those that bind origins there.
	lists storage.OriginLists
	// hasGlobalList, in an offer, says that the topic has a replication list for all regions.
	hasGlobalList bool
}

func (st *logState) appendTrailer(dst []byte) []byte {
	if st.holdings == nil {
		return dst
	}
	trailer := stored.AppendInt(appendMarks(st.holdings.Append(nil), st.earlierOrigins), int64(len(st.lists)))
	for origin, only := range st.lists {
		trailer = appendList(appendOrigin(trailer, origin), only, stored.AppendBytes)
	}
	return stored.AppendBytes(dst, appendFlag(trailer, st.hasGlobalList))
}

// readTrailer returns the frame's error, or else the trailer's.
func (st *logState) readTrailer(frame *stored.Fields) error {
	if len(frame.Rest()) == 0 {
		return frame.Err()
	}
	f := stored.Read(frame.Bytes())
	st.holdings, st.earlierOrigins, st.lists = storage.ReadHoldings(&f), readMarks(&f), storage.OriginLists{}
	for left := f.Count(); left > 0 && f.Err() == nil; left-- {
		origin := readOrigin(&f)
		st.lists[origin] = readList(&f, (*stored.Fields).Text)
	}
	st.hasGlobalList = f.Byte() == 1
	return f.Err()
}

// unavailableRange is the numbers of an origin above after, up to and including through.
type unavailableRange struct {
	origin         storage.Origin
	after, through uint64
	// originExpected says that the origin's region is a peer of the one with the hole: it has not been given up.
	originExpected bool
}

// blocks reports whether the number that follows a mark is in the hole.
func (h unavailableRange) blocks(mark uint64) bool { return h.after <= mark && mark < h.through }

// frameHeader starts both frames. A report repeats its offer's, but for the standing.
type frameHeader struct {
	// isV2 says that the frame is of version 2. Version 1 leaves out what it has no place for.
	isV2  bool
	topic string
	// serial grows with each offer of a stream.
	serial uint64
	// sent has the highest number sent so far of each origin that is in flight.
	sent storage.Marks
	logState
}

// appendRequest carries entries of one origin. With none, it only asks for a report.
type appendRequest struct {
	frameHeader
	// from is where the report goes, even if another node passes the offer on.
	from geo.Address
	// generation is that of the sender's log.
	generation string
	origin     storage.Origin
	// originLocalList is the own replication list of the origin's region, as far as the sender knows.
	originLocalList []string
	// schemas says which of them the entries need.
	schemas []byte
	// dependencies are in the order of the entries that they bind.
	dependencies []dependency
	entries      []storage.Entry
}

// dependency says that an offer's entries, from a number on, are to be stored after another origin's up to a mark.
type dependency struct {
	from   uint64
	origin storage.Origin
	mark   uint64
}

// appendResponse answers an offer once the receiver has done all it can with it and with
// those before it. So a mark below what was sent means that something was lost, unless it is taken.
type appendResponse struct {
	frameHeader
	// refusal says why the receiver takes nothing now.
	refusal string
	// paused says that the receiver is there, but keeps its standing to itself for now.
	paused bool
	// redundant is the offer's origin, if the receiver had all of its entries already.
	redundant storage.Origin
	// received says how far the receiver has what was sent, where that is beyond its marks since it holds entries back.
	received storage.Marks
}

func appendList[T any](dst []byte, list []T, appendItem func([]byte, T) []byte) []byte {
	dst = stored.AppendInt(dst, int64(len(list)))
	for _, item := range list {
		dst = appendItem(dst, item)
	}
	return dst
}

// readList returns nil for an empty list.
func readList[T any](f *stored.Fields, readItem func(*stored.Fields) T) (list []T) {
	for left := f.Count(); left > 0 && f.Err() == nil; left-- {
		list = append(list, readItem(f))
	}
	return list
}

func appendFlag(dst []byte, set bool) []byte {
	if set {
		return append(dst, 1)
	}
	return append(dst, 0)
}

func appendOrigin(dst []byte, o storage.Origin) []byte {
	return binary.AppendUvarint(stored.AppendBytes(dst, o.Region), o.Incarnation)
}

func readOrigin(f *stored.Fields) storage.Origin {
	return storage.Origin{Region: f.Text(), Incarnation: f.Uint()}
}

func appendMarks(dst []byte, marks storage.Marks) []byte {
	dst = stored.AppendInt(dst, int64(len(marks)))
	for origin, mark := range marks {
		dst = binary.AppendUvarint(appendOrigin(dst, origin), mark)
	}
	return dst
}

func readMarks(f *stored.Fields) storage.Marks {
	marks := storage.Marks{}
	for range f.Count() {
		origin := readOrigin(f)
		marks[origin] = f.Uint()
	}
	return marks
}

func appendUnavailable(dst []byte, h unavailableRange) []byte {
	return appendFlag(binary.AppendUvarint(binary.AppendUvarint(appendOrigin(dst, h.origin), h.after), h.through), h.originExpected)
}

func readUnavailable(f *stored.Fields) unavailableRange {
	return unavailableRange{origin: readOrigin(f), after: f.Uint(), through: f.Uint(), originExpected: f.Byte() == 1}
}

func (h *frameHeader) append(dst []byte) []byte {
	format := byte(version.V1)
	if h.isV2 {
		format = version.V2
	}
	dst = binary.AppendUvarint(stored.AppendBytes(append(dst, format), h.topic), h.serial)
	dst = binary.AppendUvarint(appendMarks(dst, h.sent), h.incarnation)
	dst = appendList(appendMarks(appendMarks(dst, h.marks), h.passed), h.localList, stored.AppendBytes)
	holes := slices.Clip(h.unavailable)
	for origin, number := range h.acked {
		holes = append(holes, unavailableRange{origin: origin, after: number, through: number})
	}
	return appendList(appendList(appendFlag(dst, h.isSender), holes, appendUnavailable), h.wants, appendOrigin)
}

func readHeader(f *stored.Fields) (frameHeader, error) {
	format := int(f.Byte())
	if err := frameFormat.Check(format); err != nil {
		return frameHeader{}, err
	}
	h := frameHeader{isV2: format >= version.V2, topic: f.Text(), serial: f.Uint(), sent: readMarks(f), logState: logState{
		incarnation: f.Uint(), marks: readMarks(f), passed: readMarks(f), localList: readList(f, (*stored.Fields).Text),
		isSender: f.Byte() == 1, unavailable: readList(f, readUnavailable), wants: readList(f, readOrigin),
	}}
	h.unavailable = slices.DeleteFunc(h.unavailable, func(empty unavailableRange) bool {
		if empty.after == empty.through {
			if h.acked == nil {
				h.acked = storage.Marks{}
			}
			h.acked[empty.origin] = empty.through
		}
		return empty.after == empty.through
	})
	return h, nil
}

// zeroCopyFrom is the size from which an entry's data is sent from where it lies, and not copied into its offer.
const zeroCopyFrom = 8 << 10

// encode returns the parts of the frame, which share the data of its large entries.
func (o *appendRequest) encode() (parts [][]byte) {
	size := 512 + len(o.topic) + len(o.schemas)
	for i := range o.entries {
		size += entrySize(&o.entries[i])
		if len(o.entries[i].Data) >= zeroCopyFrom {
			size -= len(o.entries[i].Data)
		}
	}
	data := stored.AppendBytes(stored.AppendBytes(o.append(make([]byte, 0, size)), o.from.Region), o.from.Node)
	data = appendList(appendOrigin(stored.AppendBytes(data, o.generation), o.origin), o.originLocalList, stored.AppendBytes)
	data = stored.AppendBytes(data, o.schemas)
	if o.isV2 {
		data = appendList(data, o.dependencies, appendDependency)
	}
	data = stored.AppendInt(data, int64(len(o.entries)))
	for i := range o.entries {
		e := &o.entries[i]
		data = stored.AppendInt(o.appendEntryHeader(data, e), int64(len(e.Data)))
		if len(e.Data) < zeroCopyFrom {
			data = append(data, e.Data...)
		} else {
			parts, data = append(parts, data, e.Data), data[len(data):]
		}
	}
	return append(parts, o.appendTrailer(data))
}

func appendDependency(dst []byte, d dependency) []byte {
	return binary.AppendUvarint(appendOrigin(binary.AppendUvarint(dst, d.from), d.origin), d.mark)
}

func readDependency(f *stored.Fields) dependency {
	return dependency{from: f.Uint(), origin: readOrigin(f), mark: f.Uint()}
}

func (o *appendRequest) appendEntryHeader(dst []byte, e *storage.Entry) []byte {
	kind := len(dst)
	dst = binary.AppendUvarint(append(dst, byte(e.Kind)), e.Sequence)
	dst = stored.AppendInt(stored.AppendInt(dst, e.Time), int64(e.Count))
	dst = appendList(dst, e.ReplicateTo, stored.AppendBytes)
	if !o.isV2 {
		return dst
	}
	if e.Stamp != 0 {
		dst[kind] |= flagStamped
		if e.Stamp != e.Time {
			dst[kind] |= flagStampedAhead
			dst = stored.AppendInt(dst, e.Stamp-e.Time)
		}
	}
	if len(e.Seen) > 0 {
		dst[kind] |= flagSeen
		dst = appendMarks(dst, e.Seen)
	}
	if e.Producer != "" {
		dst[kind] |= flagProducer
		dst = stored.AppendInt(stored.AppendInt(stored.AppendBytes(dst, e.Producer), e.ProducerFirst), e.ProducerLast)
	}
	if e.Resent {
		dst[kind] |= flagResent
	}
	if e.ExplicitIDs {
		dst[kind] |= flagExplicitIDs
	}
	return dst
}

func (o *appendRequest) readEntry(f *stored.Fields) storage.Entry {
	kind, flags := f.Byte(), byte(0)
	if o.isV2 {
		kind, flags = kind&kindBits, kind&^kindBits
	}
	e := storage.Entry{
		Origin: o.origin, Kind: storage.Kind(kind), Sequence: f.Uint(), Time: f.Int(), Count: int32(f.Int()),
		ReplicateTo: readList(f, (*stored.Fields).Text), Resent: flags&flagResent != 0, ExplicitIDs: flags&flagExplicitIDs != 0,
	}
	if flags&flagStamped != 0 {
		e.Stamp = e.Time
	}
	if flags&flagStampedAhead != 0 {
		e.Stamp = e.Time + f.Int()
	}
	if flags&flagSeen != 0 {
		if marks := readMarks(f); len(marks) > 0 {
			e.Seen = marks
		}
	}
	if flags&flagProducer != 0 {
		if name, first, last := f.Text(), f.Int(), f.Int(); name != "" {
			e.Producer, e.ProducerFirst, e.ProducerLast = name, first, last
		}
	}
	e.Data = f.Bytes()
	return e
}

const entryHeaderSize = 32

// entrySize is about what an entry takes in an offer.
func entrySize(e *storage.Entry) int {
	return entryHeaderSize + 16*len(e.ReplicateTo) + 32*len(e.Seen) + len(e.Producer) + len(e.Data)
}

// decodeAppendRequest returns an offer whose entries share data.
func decodeAppendRequest(data []byte) (*appendRequest, error) {
	f := stored.Read(data)
	h, err := readHeader(&f)
	if err != nil {
		return nil, err
	}
	o := &appendRequest{frameHeader: h, from: geo.Address{Region: f.Text(), Node: f.Text()}, generation: f.Text(), origin: readOrigin(&f)}
	o.originLocalList, o.schemas = readList(&f, (*stored.Fields).Text), f.Bytes()
	if o.isV2 {
		o.dependencies = readList(&f, readDependency)
	}
	o.entries = readList(&f, o.readEntry)
	return o, wrapDamaged(o.readTrailer(&f))
}

func (r *appendResponse) encode() []byte {
	data := appendOrigin(stored.AppendBytes(r.append(make([]byte, 0, 256)), r.refusal), r.redundant)
	data = appendFlag(data, r.paused)
	if r.isV2 {
		data = appendMarks(data, r.received)
	}
	return r.appendTrailer(data)
}

func decodeAppendResponse(data []byte) (*appendResponse, error) {
	f := stored.Read(data)
	h, err := readHeader(&f)
	if err != nil {
		return nil, err
	}
	r := &appendResponse{frameHeader: h, refusal: f.Text(), redundant: readOrigin(&f), paused: f.Byte() != 0}
	if r.isV2 {
		r.received = readMarks(&f)
	}
	return r, wrapDamaged(r.readTrailer(&f))
}

func wrapDamaged(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("the %s is damaged: %w", frameFormat.Name, err)
}
