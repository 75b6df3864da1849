package replicator

import (
	"encoding/binary"
	"fmt"
	"slices"

	"github.com/geminga-mq/geminga/geo"
	"github.com/geminga-mq/geminga/internal/stored"
	"github.com/geminga-mq/geminga/internal/version"
	"github.com/geminga-mq/geminga/replicator/internal/codec"
	"github.com/geminga-mq/geminga/storage"
)

// Entries are replicated with two frames, each one datagram. Numbers are varints, and texts and lists have their length
// before them.
//
//	request:     header | region | node | generation | origin | origin's local list | schemas |
//	             in version 2, dependencies | entries | trailer
//	response:    header | refusal | redundant origin | u8 paused | in version 2, received marks | trailer
//	trailer:     nothing, or with its size before it:
//	             retention report | earlier origins, as marks | lists (origin, regions) | u8 has global list
//	header:      u8 version | topic | serial | sent marks | log state
//	log state:   incarnation | marks | gap ends | local list | u8 is sender | unavailable ranges | wanted origins
//	unavailable: origin | after | through | u8 origin expected
//	entry:       u8 kind and flags | sequence | time | count | replicateTo | stamp less time | marks seen |
//	             producer, first, last | data
//	dependency:  first sequence number that it applies to | origin | mark
//	marks:       list of (origin, sequence number)
//	origin:      region | incarnation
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
	// marks cover only what is durable. gapEnds has the end of each origin's last gap.
	marks, gapEnds storage.Marks
	// localList is the replication list that the region has set for itself alone, if any.
	localList []string
	// isSender says that this region has the other among its peers, and so sends it entries.
	isSender bool
	// unavailable are the sequence numbers that the other region needs next and this one cannot supply.
	unavailable []unavailableRange
	// wants are origins whose entries this region lacks, and asks the other to relay at once: either some peer can no
	// longer supply them, or held-back entries depend on them.
	wants []storage.Origin
	// acked has the highest sequence numbers of the other region's origins that acks have named, where they are beyond
	// the marks. Each is encoded as an empty unavailableRange, which blocks nothing.
	acked storage.Marks
	// retentionReport is nil in a frame from a node of version 1. Such a node neither writes nor reads the trailer, which has
	// this field and those below.
	retentionReport *storage.RetentionReport
	// earlierOrigins has the last number that the region's log has given out under each origin but its present one.
	earlierOrigins storage.Marks
	// lists are the replication lists that restrict origins in the sending region.
	lists storage.OriginLists
	// hasGlobalList, in a request, says that the topic has a replication list that applies in all regions.
	hasGlobalList bool
}

func (st *logState) appendTrailer(dst []byte) []byte {
	if st.retentionReport == nil {
		return dst
	}
	trailer := stored.AppendInt(codec.AppendMarks(st.retentionReport.Append(make([]byte, 0, 64)), st.earlierOrigins), int64(len(st.lists)))
	for origin, localList := range st.lists {
		trailer = stored.AppendList(codec.AppendOrigin(trailer, origin), localList, stored.AppendBytes)
	}
	return stored.AppendBytes(dst, stored.AppendBool(trailer, st.hasGlobalList))
}

// readTrailer returns the frame's error, or else the trailer's.
func (st *logState) readTrailer(frame *stored.Fields) error {
	if len(frame.Rest()) == 0 {
		return frame.Err()
	}
	f := stored.Read(frame.Bytes())
	st.retentionReport = storage.ReadRetentionReport(&f)
	st.earlierOrigins = codec.ReadMarks(&f)
	for left := f.Count(); left > 0 && f.Err() == nil; left-- {
		if st.lists == nil {
			st.lists = storage.OriginLists{}
		}
		origin := codec.ReadOrigin(&f)
		st.lists[origin] = stored.ReadList(&f, f.Text)
	}
	st.hasGlobalList = f.Bool()
	return f.Err()
}

// unavailableRange is a run of an origin's sequence numbers that a region cannot supply: it has trimmed or skipped
// them, or has only placeholders. They are above after, up to and including through.
type unavailableRange struct {
	origin         storage.Origin
	after, through uint64
	// originExpected says that the reporting region still has the origin's region as a peer, so the entries may yet
	// come from there.
	originExpected bool
}

// blocks reports whether the sequence number that follows a mark is in the range.
func (h unavailableRange) blocks(mark uint64) bool { return h.after <= mark && mark < h.through }

// frameHeader starts both frames. A response repeats its request's header, with the responder's own logState.
type frameHeader struct {
	// isV2 says that the frame is of version 2. Version 1 leaves out what it has no place for.
	isV2  bool
	topic string
	// serial grows with each request of a stream.
	serial uint64
	// sent has the highest number sent so far of each origin that is in flight.
	sent storage.Marks
	logState
}

// appendRequest carries entries of one origin. With none it is a probe, which only asks for a response.
type appendRequest struct {
	frameHeader
	// from is where the response goes, even if another node forwards the request.
	from       geo.Address
	generation string
	origin     storage.Origin
	// originLocalList is the local replication list of the origin's region, as far as the sender knows.
	originLocalList []string
	// schemas names the schema versions that the entries need.
	schemas []byte
	// dependencies are in the order of the entries that they apply to.
	dependencies []dependency
	entries      []storage.Entry
}

// dependency says that a request's entries, from a sequence number on, must be stored after another origin's entries up
// to a mark.
type dependency struct {
	from   uint64
	origin storage.Origin
	mark   uint64
}

// appendResponse answers a request once the receiver has done all it can with it and with those before it. So if both
// the mark and received are below what was sent, something was lost.
type appendResponse struct {
	frameHeader
	refusal string
	// paused says that the receiver is alive, but leaves out its logState until the sender has confirmed a replicated
	// subscription.
	paused bool
	// redundant is the request's origin, if the receiver had all of its entries already.
	redundant storage.Origin
	// received says how far the receiver has what was sent, for the origins where held-back entries put that beyond its
	// marks.
	received storage.Marks
}

func appendUnavailable(dst []byte, h unavailableRange) []byte {
	return stored.AppendBool(binary.AppendUvarint(binary.AppendUvarint(codec.AppendOrigin(dst, h.origin), h.after), h.through), h.originExpected)
}

func (h *frameHeader) append(dst []byte) []byte {
	format := byte(version.V1)
	if h.isV2 {
		format = version.V2
	}
	dst = binary.AppendUvarint(stored.AppendBytes(append(dst, format), h.topic), h.serial)
	dst = binary.AppendUvarint(codec.AppendMarks(dst, h.sent), h.incarnation)
	dst = stored.AppendList(codec.AppendMarks(codec.AppendMarks(dst, h.marks), h.gapEnds), h.localList, stored.AppendBytes)
	ranges := slices.Clip(h.unavailable)
	for origin, number := range h.acked.All() {
		ranges = append(ranges, unavailableRange{origin: origin, after: number, through: number})
	}
	return stored.AppendList(stored.AppendList(stored.AppendBool(dst, h.isSender), ranges, appendUnavailable), h.wants, codec.AppendOrigin)
}

func readHeader(f *stored.Fields) (frameHeader, error) {
	format := int(f.Byte())
	if err := frameFormat.Check(format); err != nil {
		return frameHeader{}, err
	}
	h := frameHeader{isV2: format >= version.V2, topic: f.Text(), serial: f.Uint(), sent: codec.ReadMarks(f), logState: logState{
		incarnation: f.Uint(), marks: codec.ReadMarks(f), gapEnds: codec.ReadMarks(f), localList: stored.ReadList(f, f.Text),
		isSender: f.Bool(),
	}}
	for left := f.Count(); left > 0 && f.Err() == nil; left-- {
		r := unavailableRange{origin: codec.ReadOrigin(f), after: f.Uint(), through: f.Uint(), originExpected: f.Bool()}
		if r.after == r.through {
			h.acked.Raise(r.origin, r.through)
		} else {
			h.unavailable = append(h.unavailable, r)
		}
	}
	h.wants = stored.ReadList(f, func() storage.Origin { return codec.ReadOrigin(f) })
	return h, nil
}

// zeroCopyFrom is the size from which an entry's data is sent from where it lies, and not copied into its request.
const zeroCopyFrom = 256

// encode returns the parts of the frame, which share the data of its large entries.
func (req *appendRequest) encode() (parts [][]byte) {
	size, count := 160+len(req.topic)+len(req.schemas), 1
	for i := range req.entries {
		size += entrySize(&req.entries[i])
		if len(req.entries[i].Data) >= zeroCopyFrom {
			size, count = size-len(req.entries[i].Data), count+2
		}
	}
	parts = make([][]byte, 0, count)
	data := stored.AppendBytes(stored.AppendBytes(req.append(make([]byte, 0, size)), req.from.Region), req.from.Node)
	data = stored.AppendList(codec.AppendOrigin(stored.AppendBytes(data, req.generation), req.origin), req.originLocalList, stored.AppendBytes)
	data = stored.AppendBytes(data, req.schemas)
	if req.isV2 {
		data = stored.AppendList(data, req.dependencies, appendDependency)
	}
	data = stored.AppendInt(data, int64(len(req.entries)))
	for i := range req.entries {
		e := &req.entries[i]
		data = stored.AppendInt(req.appendEntryHeader(data, e), int64(len(e.Data)))
		if len(e.Data) < zeroCopyFrom {
			data = append(data, e.Data...)
		} else {
			parts, data = append(parts, data, e.Data), data[len(data):]
		}
	}
	return append(parts, req.appendTrailer(data))
}

func appendDependency(dst []byte, d dependency) []byte {
	return binary.AppendUvarint(codec.AppendOrigin(binary.AppendUvarint(dst, d.from), d.origin), d.mark)
}

func (req *appendRequest) appendEntryHeader(dst []byte, e *storage.Entry) []byte {
	kind := len(dst)
	dst = binary.AppendUvarint(append(dst, byte(e.Kind)), e.Sequence)
	dst = stored.AppendInts(dst, e.Time, int64(e.Count))
	dst = stored.AppendList(dst, e.ReplicateTo, stored.AppendBytes)
	if !req.isV2 {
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
		dst = codec.AppendMarks(dst, e.Seen)
	}
	if e.Producer != "" {
		dst[kind] |= flagProducer
		dst = stored.AppendInts(stored.AppendBytes(dst, e.Producer), e.ProducerFirst, e.ProducerLast)
	}
	if e.Resent {
		dst[kind] |= flagResent
	}
	if e.ExplicitIDs {
		dst[kind] |= flagExplicitIDs
	}
	return dst
}

func (req *appendRequest) readEntry(f *stored.Fields) storage.Entry {
	kind, flags := f.Byte(), byte(0)
	if req.isV2 {
		kind, flags = kind&kindBits, kind&^kindBits
	}
	e := storage.Entry{
		Origin: req.origin, Kind: storage.Kind(kind), Sequence: f.Uint(), Time: f.Int(), Count: int32(f.Int()),
		ReplicateTo: stored.ReadList(f, f.Text), Resent: flags&flagResent != 0, ExplicitIDs: flags&flagExplicitIDs != 0,
	}
	if flags&flagStamped != 0 {
		e.Stamp = e.Time
	}
	if flags&flagStampedAhead != 0 {
		e.Stamp = e.Time + f.Int()
	}
	if flags&flagSeen != 0 {
		if marks := codec.ReadMarks(f); len(marks) > 0 {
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

// entrySize is about what an entry takes in a request.
func entrySize(e *storage.Entry) int {
	return entryHeaderSize + 16*len(e.ReplicateTo) + 32*len(e.Seen) + len(e.Producer) + len(e.Data)
}

// decodeAppendRequest returns a request whose entries share data.
func decodeAppendRequest(data []byte) (*appendRequest, error) {
	f := stored.Read(data)
	h, err := readHeader(&f)
	if err != nil {
		return nil, err
	}
	req := &appendRequest{
		frameHeader: h,
		from:        geo.Address{Region: f.Name(), Node: f.Name()},
		generation:  f.Name(),
		origin:      codec.ReadOrigin(&f),
	}
	req.originLocalList, req.schemas = stored.ReadList(&f, f.Text), f.Bytes()
	if req.isV2 {
		req.dependencies = stored.ReadList(&f, func() dependency {
			return dependency{from: f.Uint(), origin: codec.ReadOrigin(&f), mark: f.Uint()}
		})
	}
	req.entries = stored.ReadList(&f, func() storage.Entry { return req.readEntry(&f) })
	return req, wrapDamaged(req.readTrailer(&f))
}

func (resp *appendResponse) encode() []byte {
	data := codec.AppendOrigin(stored.AppendBytes(resp.append(make([]byte, 0, 128+len(resp.topic))), resp.refusal), resp.redundant)
	data = stored.AppendBool(data, resp.paused)
	if resp.isV2 {
		data = codec.AppendMarks(data, resp.received)
	}
	return resp.appendTrailer(data)
}

func decodeAppendResponse(data []byte) (*appendResponse, error) {
	f := stored.Read(data)
	h, err := readHeader(&f)
	if err != nil {
		return nil, err
	}
	resp := &appendResponse{frameHeader: h, refusal: f.Text(), redundant: codec.ReadOrigin(&f), paused: f.Byte() != 0}
	if resp.isV2 {
		resp.received = codec.ReadMarks(&f)
	}
	return resp, wrapDamaged(resp.readTrailer(&f))
}

func wrapDamaged(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("the %s is damaged: %w", frameFormat.Name, err)
}

// Acks travel apart from entries, so that neither waits for the other's window. There are two frames, which differ in
// their body: an update has a subscription's state, and a response says what became of the update.
//
//	u8 version | topic | subscription | generation | region | node | update id | u8 has local list | body
const (
	ackUpdateService   = "acks"
	ackResponseService = "acks-receipt"
)

type ackFrame struct {
	service                         string
	topic, subscription, generation string
	from                            geo.Address
	updateID                        uint64
	hasLocalList                    bool
	body                            []byte
}

func (frame *ackFrame) size() int64 { return int64(len(frame.body)) }

func (frame *ackFrame) appendHeader(dst []byte) []byte {
	dst = append(dst, version.V1)
	for _, text := range [...]string{frame.topic, frame.subscription, frame.generation, frame.from.Region, frame.from.Node} {
		dst = stored.AppendBytes(dst, text)
	}
	return stored.AppendBool(binary.AppendUvarint(dst, frame.updateID), frame.hasLocalList)
}

func decodeAckFrame(payload []byte) (*ackFrame, error) {
	f := stored.Read(payload)
	if err := frameFormat.Check(int(f.Byte())); err != nil {
		return nil, err
	}
	frame := &ackFrame{
		topic: f.Text(), subscription: f.Text(), generation: f.Text(),
		from: geo.Address{Region: f.Text(), Node: f.Text()}, updateID: f.Uint(), hasLocalList: f.Bool(), body: f.Rest(),
	}
	return frame, wrapDamaged(f.Err())
}
