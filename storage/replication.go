package storage

import (
	"cmp"
	"context"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"slices"
	"sort"
	"sync/atomic"
	"time"

	"github.com/geminga-mq/geminga/internal/stored"
)

// Peer is what another region last reported of its copy of a log. It is all the state that replication needs: it says
// what to send next and what may be trimmed.
type Peer struct {
	// Incarnation is that of the region's origin, or zero if the region has never reported.
	Incarnation uint64
	Marks       Marks
	// LocalReplicationList is the replication list that the region has set for its own copy of the topic, or nil.
	// Entries that start in that region may go only to the regions on it, whoever forwards them.
	LocalReplicationList []string
	// RetentionReport is nil unless the region has sent one, which version 1 does not.
	RetentionReport *RetentionReport
}

// retentionReport returns an empty one for a region that has sent none.
func (p Peer) retentionReport() RetentionReport {
	return *cmp.Or(p.RetentionReport, &RetentionReport{})
}

// Peers is what is known of other regions, by name.
type Peers map[string]Peer

// ShouldReplicate reports whether a region is to be given the entries of an origin.
func (ps Peers) ShouldReplicate(region string, origin Origin) bool {
	if origin.Region == region {
		return origin.Incarnation != ps[region].Incarnation
	}
	only := ps[origin.Region].LocalReplicationList
	return only == nil || slices.Contains(only, region)
}

func (ps Peers) RegionsHolding(origin Origin) (regions []string) {
	for region, p := range ps {
		if p.Marks.Of(origin) > 0 {
			regions = append(regions, region)
		}
	}
	return regions
}

// Holds reports whether a region is known to hold all that should be replicated to it, up to some marks.
func (ps Peers) Holds(region string, marks Marks) bool {
	for origin, mark := range marks.All() {
		if ps[region].Marks.Of(origin) < mark && ps.ShouldReplicate(region, origin) {
			return false
		}
	}
	return true
}

func (ps Peers) append(dst []byte) []byte {
	dst = stored.AppendInt(dst, int64(len(ps)))
	for region, p := range ps {
		dst = p.Marks.append(binary.AppendUvarint(stored.AppendBytes(dst, region), p.Incarnation))
		dst = stored.AppendList(dst, p.LocalReplicationList, stored.AppendBytes)
	}
	return dst
}

func readPeers(fields *stored.Fields) Peers {
	ps := Peers{}
	for range fields.Count() {
		region := fields.Text()
		ps[region] = Peer{Incarnation: fields.Uint(), Marks: readMarks(fields), LocalReplicationList: stored.ReadList(fields, fields.Text)}
	}
	return ps
}

// Replication keeps what a log knows of its peers, and so says what is still to be copied to each. mu guards it.
type Replication struct {
	*logEnv
	properties *Properties
	origins    *Origins

	// regions names the peers, once regionsSet. reports may have other regions too.
	regions    []string
	regionsSet bool
	reports    Peers
	// unsaved has the regions whose report has changed since the snapshot, and when each was first seen to stay behind
	// with that report, or zero. listUnsaved says that a local replication list is among the changes.
	unsaved      map[string]time.Time
	listUnsaved  bool
	skippedBelow int64
	lists        atomic.Pointer[OriginLists]
}

// view is valid while mu is held.
func (rp *Replication) view() PeerView {
	return PeerView{
		Self: rp.origins.current().Region, Regions: rp.regions, Reports: rp.reports, Lists: rp.OriginLists(), Marks: rp.summary.marks,
		Known: rp.regionsSet, SkippedBelow: rp.skippedBelow, NumbersReused: rp.origins.OriginState().Reused.Pending(),
	}
}

// SetPeers names the regions that must have this log's entries, of every origin, before they are trimmed.
func (rp *Replication) SetPeers(regions []string) {
	rp.mu.Lock()
	defer rp.mu.Unlock()
	rp.regions, rp.regionsSet = slices.Clone(regions), true
	rp.summary.runs.off = rp.summary.runs.off && len(regions) == 0
	for region, p := range rp.reports {
		switch {
		case slices.Contains(regions, region):
		case p.LocalReplicationList == nil:
			delete(rp.reports, region)
		default:
			rp.reports[region] = Peer{LocalReplicationList: p.LocalReplicationList} // its entries are still here, and still bound by it
		}
	}
}

// SetPeer records what a region says it holds durably, even if that is less than
// it said before. The marks must not be changed afterwards.
func (rp *Replication) SetPeer(region string, p Peer) {
	rp.mu.Lock()
	defer rp.mu.Unlock()
	before := rp.reports[region]
	sameList := slices.Equal(before.LocalReplicationList, p.LocalReplicationList)
	if sameList && before.Incarnation == p.Incarnation && before.Marks.Equal(p.Marks) && before.RetentionReport.Equal(p.RetentionReport) {
		return
	}
	setKey(&rp.reports, region, p)
	rp.scanHandle.MarkActive()
	setKey(&rp.unsaved, region, time.Time{})
	rp.listUnsaved = rp.listUnsaved || !sameList
}

// Peer returns what a region last said. After a crash it may be older than that.
func (rp *Replication) Peer(region string) Peer {
	rp.mu.Lock()
	defer rp.mu.Unlock()
	return rp.reports[region]
}

func (rp *Replication) ShouldReplicate(region string, origin Origin) bool {
	rp.mu.Lock()
	defer rp.mu.Unlock()
	return rp.shouldReplicate(region, origin)
}

func (rp *Replication) shouldReplicate(region string, origin Origin) bool {
	return rp.reports.ShouldReplicate(region, origin) && rp.OriginLists().Allow(region, origin)
}

// RegionsHolding returns the regions that are known to hold any entry of an origin. SetPeers forgets those that it leaves out.
func (rp *Replication) RegionsHolding(origin Origin) []string {
	rp.mu.Lock()
	defer rp.mu.Unlock()
	return rp.reports.RegionsHolding(origin)
}

// SkipBelow gives up copying the entries below an index, which a policy has dropped.
// A peer that had not got them counts them as skipped. It is not saved: the policy says so again.
func (rp *Replication) SkipBelow(below int64) {
	rp.mu.Lock()
	defer rp.mu.Unlock()
	rp.skippedBelow = max(rp.skippedBelow, min(below, rp.chain.end))
}

// Skipped returns how many of each region's entries were dropped before they could be copied here.
func (rp *Replication) Skipped() map[string]uint64 {
	rp.mu.Lock()
	defer rp.mu.Unlock()
	counts := map[string]uint64{}
	for origin, skipped := range rp.summary.skipped.All() {
		counts[origin.Region] += skipped
	}
	if missing := rp.origins.OriginState().Reused.Missing(); missing > 0 {
		counts[rp.origins.current().Region] += missing
	}
	return counts
}

// ReadStartAfter returns an index to read from, so as to miss no entry of an origin above
// a mark that is still to be copied. It is within one ledger of the first of them.
func (rp *Replication) ReadStartAfter(origin Origin, mark uint64) int64 {
	rp.mu.Lock()
	defer rp.mu.Unlock()
	return rp.readStartAfter(origin, mark)
}

func (rp *Replication) readStartAfter(origin Origin, mark uint64) int64 {
	if rp.summary.marks.Of(origin) <= mark {
		return rp.chain.end
	}
	segments := rp.chain.segments
	i := sort.Search(len(segments), func(i int) bool { return !segments[i].Sealed || segments[i].marks().Of(origin) > mark })
	if i == len(segments) {
		return rp.chain.end
	}
	return max(segments[i].Start, rp.skippedBelow)
}

// FirstUnreplicated returns an index at or before every entry that some peer is not known to hold.
func (rp *Replication) FirstUnreplicated() int64 {
	rp.mu.Lock()
	defer rp.mu.Unlock()
	return rp.firstUnreplicated()
}

func (rp *Replication) firstUnreplicated() int64 {
	index := rp.chain.end
	for _, region := range rp.regions {
		for origin := range rp.summary.marks.All() {
			if rp.shouldReplicate(region, origin) {
				index = min(index, rp.readStartAfter(origin, rp.reports[region].Marks.Of(origin)))
			}
		}
	}
	return index
}

// wantsSaving reports whether a crash now would forget something of use. mu is held.
func (rp *Replication) wantsSaving(now time.Time, idle bool) bool {
	if rp.listUnsaved || idle && len(rp.unsaved) > 0 {
		return true
	}
	// Otherwise a crash during an outage would count as backlog what the peer had before it.
	for region, behindSince := range rp.unsaved {
		if rp.reports.Holds(region, rp.OriginLists().Narrow(region, rp.summary.marks)) {
			continue
		}
		if behindSince.IsZero() {
			behindSince, rp.unsaved[region] = now, now
		}
		patience, own := rp.service.timing.peerStall, rp.origins.Own()
		if own.Held(rp.reports[region].Marks) >= own.Held(rp.summary.marks) {
			patience *= relayStallFactor
		}
		if now.Sub(behindSince) >= patience {
			return true
		}
		rp.scanHandle.MarkActive()
	}
	return false
}

// relayStallFactor is for a peer that lacks only other regions' entries. It is asked about those every few seconds, so
// its report stands still that long when all is well.
const relayStallFactor = 4

// takeUnsaved returns the reports for a snapshot, and whether any has changed since the last. mu is held.
func (rp *Replication) takeUnsaved() (reports Peers, changed bool) {
	changed, rp.unsaved, rp.listUnsaved = len(rp.unsaved) > 0, nil, false
	return rp.reports, changed
}

// HeldByPeers returns how far every region that has reported holds each origin. It is empty if none has.
func (rp *Replication) HeldByPeers() Marks {
	rp.mu.Lock()
	defer rp.mu.Unlock()
	held := Marks{}
	for origin := range rp.summary.marks.All() {
		for _, p := range rp.reports {
			if least, known := held.Lookup(origin); p.Incarnation != 0 && (!known || p.Marks.Of(origin) < least) {
				held.Set(origin, p.Marks.Of(origin))
			}
		}
	}
	return held
}

// originListsProperty keeps a log's OriginLists, as a JSON list of originList.
const originListsProperty = "originLists"

// OriginLists names, for each origin whose region had a replication list of its own for the topic, all the regions
// that may get its entries. It outlasts that region's disks. It is never changed.
type OriginLists map[Origin][]string

type originList struct {
	Region      string   `json:"region"`
	Incarnation uint64   `json:"life,string"`
	Only        []string `json:"only"`
}

// Allow reports whether a region may get an origin's entries.
func (lists OriginLists) Allow(region string, origin Origin) bool {
	only, bound := lists[origin]
	return !bound || origin.Region == region || slices.Contains(only, region)
}

// Narrow returns those of some marks whose entries a region may get.
func (lists OriginLists) Narrow(region string, marks Marks) Marks {
	if len(lists) > 0 {
		return marks.Without(func(origin Origin, _ uint64) bool { return !lists.Allow(region, origin) })
	}
	return marks
}

// OriginLists returns the lists as they are stored. It does not block.
func (rp *Replication) OriginLists() OriginLists { return *cmp.Or(rp.lists.Load(), new(OriginLists)) }

// SetOriginLists stores the lists, durably. One call may run at a time.
func (rp *Replication) SetOriginLists(ctx context.Context, lists OriginLists) error {
	var records []originList
	for origin, only := range lists {
		records = append(records, originList{origin.Region, origin.Incarnation, only})
	}
	var encoded []byte
	if len(records) > 0 {
		encoded, _ = json.Marshal(records) // fails only for other types
	}
	if err := rp.properties.Set(ctx, originListsProperty, string(encoded)); err != nil {
		return err
	}
	rp.lists.Store(&lists)
	rp.scanHandle.MarkActive()
	return nil
}

func (rp *Replication) loadOriginLists() error {
	encoded := rp.properties.Get(originListsProperty)
	if encoded == "" {
		return nil
	}
	var records []originList
	if err := json.Unmarshal([]byte(encoded), &records); err != nil {
		return fmt.Errorf("its origins' replication lists are damaged: %w", err)
	}
	lists := OriginLists{}
	for _, r := range records {
		lists[Origin{r.Region, r.Incarnation}] = r.Only
	}
	rp.lists.Store(&lists)
	return nil
}

// MessageCount counts the messages in some entries, and their bytes.
type MessageCount struct {
	Messages int64 `json:"messages"`
	Bytes    int64 `json:"bytes"`
}

func (t *MessageCount) Add(e *Entry) {
	if e.HasMessages() {
		t.Messages, t.Bytes = t.Messages+int64(e.Count), t.Bytes+int64(len(e.Data))
	}
}

func (t MessageCount) plus(more MessageCount) MessageCount {
	return MessageCount{t.Messages + more.Messages, t.Bytes + more.Bytes}
}

// LocalOriginOffset is a place among the entries that a log has numbered itself. The difference
// between two counts is exactly what lies between their offsets.
type LocalOriginOffset struct {
	// Sequence counts those entries before the offset, across its origins, and MessageCount their messages.
	Sequence uint64
	MessageCount
	// Index is at or before the next such entry, and Time is that entry's, or zero if there is none.
	Index, Time int64
}

// End returns the offset after the last entry.
func (rp *Replication) End() LocalOriginOffset {
	rp.mu.Lock()
	defer rp.mu.Unlock()
	return rp.endOffset()
}

func (rp *Replication) endOffset() LocalOriginOffset {
	return LocalOriginOffset{Sequence: rp.origins.Own().Held(rp.summary.marks), MessageCount: rp.summary.ownCount, Index: rp.chain.end}
}

// Locate returns the offset before the first of the log's own entries above a count
// that is still to be copied. It reads about a ledger at most, and less from an earlier offset nearby.
func (rp *Replication) Locate(ctx context.Context, mark uint64, earlier LocalOriginOffset) (LocalOriginOffset, error) {
	const scanBytes = 1 << 20
	own := rp.origins.Own()
	for at, count := earlier, 1; ; count = min(4*count, 4096) {
		rp.mu.Lock()
		from, end := rp.readStartAfter(own.after(mark)), rp.endOffset()
		if from < end.Index {
			if s := rp.chain.segmentOf(from); at.Index <= s.Start || at.Sequence > mark && at.Index > from {
				at = LocalOriginOffset{Index: s.Start, MessageCount: s.Before}
			}
		}
		rp.mu.Unlock()
		if from == end.Index || at.Index >= end.Index {
			return end, nil
		}
		entries, err := rp.reader.Read(ctx, at.Index, count, scanBytes)
		if err != nil {
			return LocalOriginOffset{}, err
		}
		for i := range entries {
			e := &entries[i]
			if e.Index != at.Index {
				break // they were trimmed meanwhile
			}
			if sequence, is := own.Count(e.Origin, e.Sequence); is {
				if sequence > mark && e.Index >= from {
					at.Sequence, at.Time = sequence-1, e.Time
					return at, nil
				}
				at.Sequence = sequence
				at.Add(e)
			}
			at.Index++
		}
	}
}
