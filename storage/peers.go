package storage

import (
	"encoding/binary"
	"maps"
	"slices"
	"sort"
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
	// Holdings is nil unless the region has told them, which version 1 does not.
	Holdings *Holdings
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

// RegionsHolding returns the regions that are known to hold any entry of an origin.
func (ps Peers) RegionsHolding(origin Origin) (regions []string) {
	for region, p := range ps {
		if p.Marks[origin] > 0 {
			regions = append(regions, region)
		}
	}
	return regions
}

// Holds reports whether a region is known to hold all that should be replicated to it, up to some marks.
func (ps Peers) Holds(region string, marks Marks) bool {
	for origin, mark := range marks {
		if ps[region].Marks[origin] < mark && ps.ShouldReplicate(region, origin) {
			return false
		}
	}
	return true
}

func (ps Peers) append(dst []byte) []byte {
	dst = stored.AppendInt(dst, int64(len(ps)))
	for region, p := range ps {
		dst = stored.AppendInt(p.Marks.append(binary.AppendUvarint(stored.AppendBytes(dst, region), p.Incarnation)), int64(len(p.LocalReplicationList)))
		for _, name := range p.LocalReplicationList {
			dst = stored.AppendBytes(dst, name)
		}
	}
	return dst
}

func readPeers(fields *stored.Fields) Peers {
	ps := Peers{}
	for range fields.Count() {
		region, p := fields.Text(), Peer{Incarnation: fields.Uint(), Marks: readMarks(fields)}
		for range fields.Count() {
			p.LocalReplicationList = append(p.LocalReplicationList, fields.Text())
		}
		ps[region] = p
	}
	return ps
}

// peerState is the part of a Log that knows of other regions.
type peerState struct {
	// peerRegions names the peers. peerReports may have other regions too.
	peerRegions []string
	peerReports Peers
	// unsavedPeers has the regions whose report has changed since the snapshot, and when it last did.
	unsavedPeers map[string]time.Time
	// replicationSkippedBelow is the index below which entries are not kept or sent for peers.
	replicationSkippedBelow int64
}

// SetPeers names the regions that must have this log's entries, of every origin, before they are trimmed.
func (l *Log) SetPeers(regions []string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.peerRegions, l.peersSet = slices.Clone(regions), true
	l.summary.runs.off = l.summary.runs.off && len(regions) == 0
	for region, p := range l.peerReports {
		switch {
		case slices.Contains(regions, region):
		case p.LocalReplicationList == nil:
			delete(l.peerReports, region)
		default:
			l.peerReports[region] = Peer{LocalReplicationList: p.LocalReplicationList} // its entries are still here, and still bound by it
		}
	}
}

// SetPeer records what a region says it holds durably, even if that is less than
// it said before. The marks must not be changed afterwards.
func (l *Log) SetPeer(region string, p Peer) {
	l.mu.Lock()
	defer l.mu.Unlock()
	before := l.peerReports[region]
	sameList := slices.Equal(before.LocalReplicationList, p.LocalReplicationList)
	if sameList && before.Incarnation == p.Incarnation && maps.Equal(before.Marks, p.Marks) && before.Holdings.Equal(p.Holdings) {
		return
	}
	if l.peerReports == nil {
		l.peerReports = Peers{}
	}
	if l.unsavedPeers == nil {
		l.unsavedPeers = map[string]time.Time{}
	}
	l.peerReports[region] = p
	l.scanHandle.MarkActive()
	if changed, waiting := l.unsavedPeers[region]; !sameList || (waiting && changed.IsZero()) {
		l.unsavedPeers[region] = time.Time{} // a list is saved without delay
	} else {
		l.unsavedPeers[region] = time.Now()
	}
}

// Peer returns what a region last said. After a crash it may be older than that.
func (l *Log) Peer(region string) Peer {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.peerReports[region]
}

// ShouldReplicate reports whether a region is to be given the entries of an origin.
func (l *Log) ShouldReplicate(region string, origin Origin) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.shouldReplicate(region, origin)
}

func (l *Log) shouldReplicate(region string, origin Origin) bool {
	return l.peerReports.ShouldReplicate(region, origin) && l.OriginLists().Allow(region, origin)
}

// peerHolds is Peers.Holds, within the log's OriginLists. l.mu is held.
func (l *Log) peerHolds(region string, marks Marks) bool {
	return l.peerReports.Holds(region, l.OriginLists().Narrow(region, marks))
}

// RegionsHolding returns the regions that are known to hold any entry of an origin. SetPeers forgets those that it leaves out.
func (l *Log) RegionsHolding(origin Origin) []string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.peerReports.RegionsHolding(origin)
}

// SkipReplicationBelow gives up copying the entries below an index, which a policy has dropped.
// A peer that had not got them counts them as skipped. It is not saved: the policy says so again.
func (l *Log) SkipReplicationBelow(below int64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.replicationSkippedBelow = max(l.replicationSkippedBelow, min(below, l.chain.end))
}

// Mark returns the highest sequence number of an origin that is durable in this log.
func (l *Log) Mark(origin Origin) uint64 {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.summary.marks[origin]
}

// Marks returns the mark of every origin.
func (l *Log) Marks() Marks {
	l.mu.Lock()
	defer l.mu.Unlock()
	return maps.Clone(l.summary.marks)
}

// GapEnds returns the last sequence number of each origin's last gap.
func (l *Log) GapEnds() Marks {
	l.mu.Lock()
	defer l.mu.Unlock()
	return maps.Clone(l.summary.gapEnds)
}

// Skipped returns how many of each region's entries were dropped before they could be copied here.
func (l *Log) Skipped() map[string]uint64 {
	l.mu.Lock()
	defer l.mu.Unlock()
	counts := map[string]uint64{}
	for origin, skipped := range l.summary.skipped {
		counts[origin.Region] += skipped
	}
	if missing := l.OriginState().Reused.Missing(); missing > 0 {
		counts[l.origin.Region] += missing
	}
	return counts
}

// ReadStartAfter returns an index to read from, so as to miss no entry of an origin above
// a mark that is still to be copied. It is within one ledger of the first of them.
func (l *Log) ReadStartAfter(origin Origin, mark uint64) int64 {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.readStartAfter(origin, mark)
}

func (l *Log) readStartAfter(origin Origin, mark uint64) int64 {
	if l.summary.marks[origin] <= mark {
		return l.chain.end
	}
	segments := l.chain.segments
	i := sort.Search(len(segments), func(i int) bool { return !segments[i].Sealed || segments[i].marks()[origin] > mark })
	if i == len(segments) {
		return l.chain.end
	}
	return max(segments[i].Start, l.replicationSkippedBelow)
}

// FirstUnreplicated returns an index at or before every entry that some peer is not known to hold.
func (l *Log) FirstUnreplicated() int64 {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.firstUnreplicated()
}

func (l *Log) firstUnreplicated() int64 {
	index := l.chain.end
	for _, region := range l.peerRegions {
		for origin := range l.summary.marks {
			if l.shouldReplicate(region, origin) {
				index = min(index, l.readStartAfter(origin, l.peerReports[region].Marks[origin]))
			}
		}
	}
	return index
}

// peersHave reports whether no peer still needs an entry of a segment. l.mu is held.
func (l *Log) peersHave(s *segment) bool {
	if l.OriginState().Reused.Pending() {
		return false // their marks stand for other messages
	}
	if len(l.peerRegions) == 0 || s.end() <= l.replicationSkippedBelow {
		return true
	}
	marks := l.summary.marks
	if s.Sealed {
		marks = s.marks()
	}
	return !slices.ContainsFunc(l.peerRegions, func(region string) bool { return !l.peerHolds(region, marks) })
}

// peersWantSaving reports whether a crash now would forget something of use. l.mu is held.
func (l *Log) peersWantSaving(now time.Time) bool {
	for region, changed := range l.unsavedPeers {
		// Otherwise a crash during an outage would count as backlog what the peer had before it.
		stalled := now.Sub(changed) > l.service.timing.peerStall && !l.peerHolds(region, l.summary.marks)
		if stalled || changed.IsZero() || l.open == nil {
			return true
		}
	}
	return false
}
