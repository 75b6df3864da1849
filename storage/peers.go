package storage

import (
	"encoding/binary"
	"maps"
	"slices"
	"sort"
	"time"

	"github.com/geminga-mq/geminga/internal/stored"
)

// Peer is what another region last said of its copy of a log. It is all the state
// that replication needs: it says what to send next and what may be trimmed.
type Peer struct {
	// Life is that of the region's origin, or zero if the region has never been heard.
	Life  uint64
	Marks Marks
	// Only, unless nil, names all the regions that may get the entries which start in this one.
	Only []string
	// Holdings is nil unless the region has told them, which version 1 does not.
	Holdings *Holdings
}

// Peers is what is known of other regions, by name.
type Peers map[string]Peer

// Owed reports whether a region is to be given the entries of an origin.
func (ps Peers) Owed(region string, origin Origin) bool {
	if origin.Region == region {
		return origin.Life != ps[region].Life
	}
	only := ps[origin.Region].Only
	return only == nil || slices.Contains(only, region)
}

// Holding returns the regions that are known to hold any entry of an origin.
func (ps Peers) Holding(origin Origin) (regions []string) {
	for region, p := range ps {
		if p.Marks[origin] > 0 {
			regions = append(regions, region)
		}
	}
	return regions
}

// Holds reports whether a region is known to hold all that it is owed up to some marks.
func (ps Peers) Holds(region string, marks Marks) bool {
	for origin, mark := range marks {
		if ps[region].Marks[origin] < mark && ps.Owed(region, origin) {
			return false
		}
	}
	return true
}

func (ps Peers) append(dst []byte) []byte {
	dst = stored.AppendInt(dst, int64(len(ps)))
	for region, p := range ps {
		dst = stored.AppendInt(p.Marks.append(binary.AppendUvarint(stored.AppendBytes(dst, region), p.Life)), int64(len(p.Only)))
		for _, name := range p.Only {
			dst = stored.AppendBytes(dst, name)
		}
	}
	return dst
}

func readPeers(fields *stored.Fields) Peers {
	ps := Peers{}
	for range fields.Count() {
		region, p := fields.Text(), Peer{Life: fields.Uint(), Marks: readMarks(fields)}
		for range fields.Count() {
			p.Only = append(p.Only, fields.Text())
		}
		ps[region] = p
	}
	return ps
}

// peering is the part of a Log that knows of other regions.
type peering struct {
	// keptFor names the peers. heard may have other regions too.
	keptFor []string
	heard   Peers
	// unsaved has the regions whose word has changed since the snapshot, and when it last did.
	unsaved map[string]time.Time
	// forfeited is the index below which peers have no claim.
	forfeited int64
}

// SetPeers names the regions that must have this log's entries, of every origin, before they are trimmed.
func (l *Log) SetPeers(regions []string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.keptFor, l.peersSet = slices.Clone(regions), true
	l.summary.runs.off = l.summary.runs.off && len(regions) == 0
	for region, p := range l.heard {
		switch {
		case slices.Contains(regions, region):
		case p.Only == nil:
			delete(l.heard, region)
		default:
			l.heard[region] = Peer{Only: p.Only} // its entries are still here, and still bound by it
		}
	}
}

// SetPeer records what a region says it holds durably, even if that is less than
// it said before. The marks must not be changed afterwards.
func (l *Log) SetPeer(region string, p Peer) {
	l.mu.Lock()
	defer l.mu.Unlock()
	before := l.heard[region]
	sameList := slices.Equal(before.Only, p.Only)
	if sameList && before.Life == p.Life && maps.Equal(before.Marks, p.Marks) && before.Holdings.Equal(p.Holdings) {
		return
	}
	if l.heard == nil {
		l.heard = Peers{}
	}
	if l.unsaved == nil {
		l.unsaved = map[string]time.Time{}
	}
	l.heard[region] = p
	l.seat.Stir()
	if changed, waiting := l.unsaved[region]; !sameList || (waiting && changed.IsZero()) {
		l.unsaved[region] = time.Time{} // a list is saved without delay
	} else {
		l.unsaved[region] = time.Now()
	}
}

// Peer returns what a region last said. After a crash it may be older than that.
func (l *Log) Peer(region string) Peer {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.heard[region]
}

// Owed reports whether a region is to be given the entries of an origin.
func (l *Log) Owed(region string, origin Origin) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.owed(region, origin)
}

func (l *Log) owed(region string, origin Origin) bool {
	return l.heard.Owed(region, origin) && l.OriginLists().Allow(region, origin)
}

// holds reports whether a region is known to hold all that it is owed up to some marks. l.mu is held.
func (l *Log) holds(region string, marks Marks) bool {
	return l.heard.Holds(region, l.OriginLists().Narrow(region, marks))
}

// Holding returns the regions that are known to hold any entry of an origin. SetPeers forgets those that it leaves out.
func (l *Log) Holding(origin Origin) []string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.heard.Holding(origin)
}

// Forfeit gives up copying the entries below an index, which a policy has dropped.
// A peer that had not got them counts them as skipped. It is not saved: the policy says so again.
func (l *Log) Forfeit(below int64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.forfeited = max(l.forfeited, min(below, l.chain.end))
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

// Passed returns the end of each origin's last gap. The log has passed over no number above it.
func (l *Log) Passed() Marks {
	l.mu.Lock()
	defer l.mu.Unlock()
	return maps.Clone(l.summary.passed)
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

// After returns an index to read from, so as to miss no entry of an origin above
// a mark that is still to be copied. It is within one ledger of the first of them.
func (l *Log) After(origin Origin, mark uint64) int64 {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.after(origin, mark)
}

func (l *Log) after(origin Origin, mark uint64) int64 {
	if l.summary.marks[origin] <= mark {
		return l.chain.end
	}
	segments := l.chain.segments
	i := sort.Search(len(segments), func(i int) bool { return !segments[i].Sealed || segments[i].marks()[origin] > mark })
	if i == len(segments) {
		return l.chain.end
	}
	return max(segments[i].Start, l.forfeited)
}

// FirstOwed returns an index at or before every entry that some peer is not known to hold.
func (l *Log) FirstOwed() int64 {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.firstOwed()
}

func (l *Log) firstOwed() int64 {
	index := l.chain.end
	for _, region := range l.keptFor {
		for origin := range l.summary.marks {
			if l.owed(region, origin) {
				index = min(index, l.after(origin, l.heard[region].Marks[origin]))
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
	if len(l.keptFor) == 0 || s.end() <= l.forfeited {
		return true
	}
	marks := l.summary.marks
	if s.Sealed {
		marks = s.marks()
	}
	return !slices.ContainsFunc(l.keptFor, func(region string) bool { return !l.holds(region, marks) })
}

// peersWantSaving reports whether a crash now would forget something of use. l.mu is held.
func (l *Log) peersWantSaving(now time.Time) bool {
	for region, changed := range l.unsaved {
		// Otherwise a crash during an outage would count as backlog what the peer had before it.
		stalled := now.Sub(changed) > l.service.timing.peerStall && !l.holds(region, l.summary.marks)
		if stalled || changed.IsZero() || l.open == nil {
			return true
		}
	}
	return false
}
