package storage

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"net/url"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/internal/words"
	"github.com/geminga-mq/geminga/storage/internal/ledger"
	"github.com/geminga-mq/geminga/storage/internal/volume"
)

type LedgerInfo struct {
	ID int64 `json:"id"`
	// State is OPEN, IN_RECOVERY or CLOSED.
	State string `json:"state"`
	// Members are the names of the nodes that keep it.
	Members     []string `json:"members"`
	WriteQuorum int      `json:"writeQuorum"`
	AckQuorum   int      `json:"ackQuorum"`
	Entries     int64    `json:"entries"`
	Bytes       int64    `json:"bytes"`
	// WantedCopies is how many the region's setting or the topic's policy asks for now. A stopped node does not say.
	WantedCopies int `json:"wantedCopies,omitempty"`
	// UnderReplicated is true unless it has that many members, and every one answers that it has every entry.
	UnderReplicated bool              `json:"underReplicated"`
	Metadata        map[string]string `json:"metadata"`
}

// Ledgers lists, in order of id, the region's ledgers whose metadata passes every filter, asking their members what they hold.
func (s *Service) Ledgers(ctx context.Context, filters ...func(metadata map[string]string) bool) ([]LedgerInfo, error) {
	records, err := s.ledgers.List(ctx)
	if err != nil {
		return nil, err
	}
	for _, passes := range filters {
		records = slices.DeleteFunc(records, func(record ledger.Ledger) bool { return !passes(record.Metadata) })
	}
	var mu sync.Mutex
	statuses := make(map[int64]ledger.CopyStatus, len(records))
	tasks.Each(records, 64, func(record ledger.Ledger) {
		status := s.ledgers.CopyStatus(ctx, record)
		mu.Lock()
		defer mu.Unlock()
		statuses[record.ID] = status
	})

	written := s.openLedgers()
	infos := make([]LedgerInfo, len(records))
	for i, record := range records {
		status := statuses[record.ID]
		size := status.Size
		if exact, ok := written[record.ID]; ok && record.State != ledger.Closed {
			size = exact
		}
		infos[i] = describeLedger(record, size, status.Complete)
		infos[i].setWantedCopies(s.bookieWatcher.WantedCopies(record))
	}
	return infos, ctx.Err()
}

func describeLedger(record ledger.Ledger, size ledger.Point, complete bool) LedgerInfo {
	info := LedgerInfo{
		ID: record.ID, State: string(record.State), WriteQuorum: len(record.Members), AckQuorum: record.AckQuorum,
		Entries: size.Entries, Bytes: size.Bytes, UnderReplicated: !complete, Metadata: record.Metadata,
	}
	for _, member := range record.Members {
		info.Members = append(info.Members, member.Node())
	}
	return info
}

// openLedgers returns the sizes of the ledgers that this node's logs are writing.
func (s *Service) openLedgers() map[int64]ledger.Point {
	sizes := map[int64]ledger.Point{}
	for _, l := range s.openLogs.All() {
		l.writer.addOpenLedger(sizes)
	}
	return sizes
}

// ExtendLedgers gives more members to the ledgers that have fewer copies than are now wanted, until stop.
// placementOf says what a topic's policies ask, and whether this node is the one to see to its ledgers.
func (s *Service) ExtendLedgers(placementOf ledger.Placements) (stop func()) {
	return s.ledgers.Extend(placementOf, s.logger)
}

func (info *LedgerInfo) setWantedCopies(copies int) {
	info.WantedCopies = copies
	info.UnderReplicated = info.UnderReplicated || len(info.Members) < copies
}

// ErrNoLedger reports a ledger that has no record.
var ErrNoLedger = ledger.ErrDeleted

var ErrOlderBookie = ledger.ErrOlderBookie

// EntryRange is the ids of the first and the last of a run of entries.
type EntryRange [2]int64

// RangesText lists the first few runs, such as "3,7-9".
func RangesText(ranges []EntryRange) string {
	const most = 5
	var parts []string
	for _, r := range ranges[:min(len(ranges), most)] {
		if r[0] == r[1] {
			parts = append(parts, fmt.Sprint(r[0]))
		} else {
			parts = append(parts, fmt.Sprintf("%d-%d", r[0], r[1]))
		}
	}
	if len(ranges) > most {
		parts = append(parts, "...")
	}
	return strings.Join(parts, ",")
}

// LedgerCopy is what one node has of a ledger.
type LedgerCopy struct {
	Node string `json:"node"`
	// Entries counts those that are not known to be damaged.
	Entries int64        `json:"entries"`
	Missing []EntryRange `json:"missing,omitempty"`
	Damaged []EntryRange `json:"damaged,omitempty"`
	// Error says why nothing is known of the copy.
	Error string `json:"error,omitempty"`
}

// LedgerDetail describes a ledger with its copies, at one moment: that of a ledger being written may be a little behind.
type LedgerDetail struct {
	LedgerInfo
	Copies []LedgerCopy `json:"copies"`
	// Lost are the entries that no member has intact. It is empty unless all of them answered.
	Lost []EntryRange `json:"lost,omitempty"`
	// Resume is the entry from which VerifyLedger has yet to read, or 0.
	Resume int64 `json:"resume,omitempty"`
}

// Ledger asks a ledger's members what they hold of it.
func (s *Service) Ledger(ctx context.Context, id int64) (LedgerDetail, error) {
	return s.askMembers(ctx, id, false, 0)
}

// VerifyLedger is Ledger, once the members have read their copies from an entry on, or as far as they got in a second each.
func (s *Service) VerifyLedger(ctx context.Context, id, from int64) (LedgerDetail, error) {
	return s.askMembers(ctx, id, true, from)
}

func (s *Service) askMembers(ctx context.Context, id int64, read bool, from int64) (LedgerDetail, error) {
	record, err := s.ledgers.Get(ctx, id)
	if err != nil {
		return LedgerDetail{}, err
	}
	// An open ledger may be growing, so members are held only to what was there before they were asked.
	var before []ledger.Copy
	if record.State != ledger.Closed {
		before, _ = s.ledgers.Copies(ctx, record, false, 0)
	}
	copies, resume := s.ledgers.Copies(ctx, record, read, from)
	size := record.Extent(before)
	for _, c := range copies {
		if n := len(c.Damaged); n > 0 && record.State != ledger.Closed {
			size.Entries = max(size.Entries, c.Damaged[n-1].End)
		}
	}
	detail := detailOf(record, size, copies)
	detail.Resume = resume
	detail.setWantedCopies(s.bookieWatcher.WantedCopies(record))
	if exact, ok := s.openLedgers()[id]; ok && record.State != ledger.Closed {
		detail.Bytes = exact.Bytes
	}
	if !slices.ContainsFunc(copies, func(c ledger.Copy) bool { return c.Err != nil }) {
		var intact [][]volume.Range
		for _, c := range copies {
			intact = append(intact, c.Intact)
		}
		detail.Lost = entryRanges(volume.Lacking(detail.Entries, intact...), detail.Entries)
	}
	return detail, ctx.Err()
}

func detailOf(record ledger.Ledger, size ledger.Point, copies []ledger.Copy) LedgerDetail {
	complete, shown := true, []LedgerCopy{}
	for _, c := range copies {
		held := LedgerCopy{Node: c.Node}
		if c.Err != nil {
			held.Error = c.Err.Error()
		} else {
			held.Damaged = entryRanges(c.Damaged, size.Entries)
			held.Missing = entryRanges(volume.Lacking(size.Entries, c.Intact, c.Damaged), size.Entries)
			for _, r := range entryRanges(c.Intact, size.Entries) {
				held.Entries += r[1] - r[0] + 1
			}
		}
		shown, complete = append(shown, held), complete && c.Err == nil && held.Entries == size.Entries
	}
	return LedgerDetail{LedgerInfo: describeLedger(record, size, complete), Copies: shown}
}

// entryRanges leaves out what lies beyond a ledger's end, which a writer may have sent in vain.
func entryRanges(ranges []volume.Range, end int64) (shown []EntryRange) {
	for _, r := range ranges {
		if r.First < end {
			shown = append(shown, EntryRange{r.First, min(r.End, end) - 1})
		}
	}
	return shown
}

// StoppedNode names the folders of a node that is not running.
type StoppedNode struct{ Region, Node, MetadataDir, Dir string }

// Ledgers describes the ledgers that the node has a record or entries of, with its own copies, and changes no file.
// One without a record has the state UNKNOWN. Unreadable names the volumes that may hold more.
func (n StoppedNode) Ledgers() (details []LedgerDetail, unreadable []string, err error) {
	records, err := ledger.ReadStopped(n.MetadataDir, n.Region)
	if err != nil {
		return nil, nil, err
	}
	accounts, unreadable, err := volume.InspectStopped(filepath.Join(n.Dir, "volumes"))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, nil, err
	}
	byID := map[int64]ledger.Ledger{}
	for id := range accounts {
		byID[id] = ledger.Ledger{ID: id, State: "UNKNOWN"}
	}
	for _, record := range records {
		byID[record.ID] = record
	}
	for _, record := range slices.SortedFunc(maps.Values(byID), func(a, b ledger.Ledger) int { return cmp.Compare(a.ID, b.ID) }) {
		var copies []ledger.Copy
		if account, held := accounts[record.ID]; held || slices.Contains(describeLedger(record, ledger.Point{}, true).Members, n.Node) {
			copies = []ledger.Copy{{Node: n.Node, Account: account}}
		}
		details = append(details, detailOf(record, record.Extent(copies), copies))
	}
	return details, unreadable, nil
}

var (
	// ErrNoBookie reports a node that has never stored ledgers.
	ErrNoBookie = ledger.ErrNoBookie
	// ErrBookieNeeded refuses to drain or remove a bookie that the region cannot do without.
	ErrBookieNeeded = ledger.ErrNeeded
)

type BookieInfo struct {
	Draining bool `json:"draining"`
	// Ledgers is how many name it as a member. A drained bookie has none.
	Ledgers int `json:"ledgers"`
}

// Bookies describes the region's bookies, by node.
func (s *Service) Bookies(ctx context.Context) (map[string]BookieInfo, error) {
	records, err := s.ledgers.List(ctx)
	counts := map[string]int{}
	for _, record := range records {
		for _, member := range record.Members {
			counts[member.Node()]++
		}
	}
	bookies := map[string]BookieInfo{}
	for _, node := range s.node.RegisteredNodes() {
		if node.Bookie || counts[node.Name] > 0 {
			bookies[node.Name] = BookieInfo{Draining: s.bookieWatcher.Draining(node.Name), Ledgers: counts[node.Name]}
		}
	}
	return bookies, err
}

type Shortfall = ledger.Shortfall

// Shortfall asks each bookie once, so it is cheap where Ledgers is not.
func (s *Service) Shortfall(ctx context.Context) Shortfall { return s.ledgers.Shortfall(ctx) }

// Drain starts or stops moving a node's ledgers to other bookies. They move in the background.
func (s *Service) Drain(ctx context.Context, node string, on bool) error {
	return s.bookieWatcher.Drain(ctx, node, on)
}

// RackInfo is where an admin has said that a bookie stands.
type RackInfo = ledger.RackInfo

// Racks has what admins have said of the bookies' places.
func (s *Service) Racks() *ledger.Racks { return s.bookieWatcher.Racks }

// RemoveBookie forgets the bookie of a node that is gone for good, once no ledger names it.
func (s *Service) RemoveBookie(ctx context.Context, node string) error {
	bookies, err := s.Bookies(ctx)
	if err != nil {
		return err
	}
	if count := bookies[node].Ledgers; count > 0 {
		return fmt.Errorf("%w: it is a member of %s; drain it first", ErrBookieNeeded, words.Plural(count, "ledger", "ledgers"))
	}
	return s.bookieWatcher.Remove(ctx, node)
}

// CaughtUp is closed once this node's bookie has fetched what it missed while it was down, or found that it cannot.
// Until then, stopping another bookie may leave entries with one copy, or none within reach.
func (s *Service) CaughtUp() <-chan struct{} {
	if s.local == nil {
		nothingMissed := make(chan struct{})
		close(nothingMissed)
		return nothingMissed
	}
	return s.local.CaughtUp()
}

// Writable returns why this node could not start a ledger now, such as too few bookies being up, or nil.
func (s *Service) Writable() error { return s.bookieWatcher.Writable(Placement{}) }

// WritableUnder is Writable for a ledger that a policy places.
func (s *Service) WritableUnder(p Placement) error { return s.bookieWatcher.Writable(p) }

// Orphans are the places where references, ledgers' records and bookies' disks disagree.
type Orphans struct {
	// Unreferenced are records that no log, cursor or schema refers to.
	Unreferenced []int64 `json:"unreferenced"`
	// Dangling are references, by their keys in the metadata, to ledgers that have no record.
	Dangling []LedgerAt `json:"dangling"`
	// Stray is data with no record, by node. A deleted ledger's is here for a second or two.
	Stray []LedgerAt `json:"stray"`
	// Silent has, for each bookie that could not be asked, the reason.
	Silent map[string]string `json:"silent"`
}

// LedgerAt is a ledger and where it was met.
type LedgerAt struct {
	Ledger int64  `json:"ledger"`
	Where  string `json:"where"`
}

// Orphans can run beside any work. A record is written with its reference and deleted with it, and an id is
// never used again. So what seems amiss between two listings is so if a last look at the first finds it unchanged.
func (s *Service) Orphans(ctx context.Context) (Orphans, error) {
	o := Orphans{Unreferenced: []int64{}, Dangling: []LedgerAt{}, Stray: []LedgerAt{}, Silent: map[string]string{}}
	records, err := s.ledgers.List(ctx)
	if err != nil {
		return o, err
	}
	referrers, err := s.referrers(ctx)
	if err != nil {
		return o, err
	}
	listed := map[int64]bool{}
	var failure error
	gone := func(id int64) bool {
		_, err := s.ledgers.Get(ctx, id)
		if !errors.Is(err, ErrNoLedger) {
			failure = cmp.Or(failure, err)
		}
		return err != nil
	}
	for _, record := range records {
		listed[record.ID] = true
		if referrers[record.ID] == "" && !gone(record.ID) {
			o.Unreferenced = append(o.Unreferenced, record.ID)
		}
	}
	for id, key := range referrers {
		// Unreferenced ledgers alone are deleted before the record that names them.
		if listed[id] || strings.HasPrefix(key, unreferencedPrefix) || !gone(id) {
			continue
		}
		referrer, err := s.store.Get(ctx, key)
		if err != nil {
			return o, err
		}
		if ids, _ := referredBy(referrer); slices.Contains(ids, id) {
			o.Dangling = append(o.Dangling, LedgerAt{id, key})
		}
	}
	slices.SortFunc(o.Dangling, func(a, b LedgerAt) int { return cmp.Compare(a.Ledger, b.Ledger) })
	for _, node := range s.node.RegisteredNodes() {
		if !node.Bookie {
			continue
		}
		held, err := s.ledgers.HeldBy(ctx, node.Name)
		if err != nil {
			o.Silent[node.Name] = err.Error()
		}
		for _, id := range held {
			if !listed[id] && gone(id) {
				o.Stray = append(o.Stray, LedgerAt{id, node.Name})
			}
		}
	}
	return o, cmp.Or(failure, ctx.Err())
}

// referrers returns the key of a record that refers to each ledger.
func (s *Service) referrers(ctx context.Context) (map[int64]string, error) {
	keys := map[int64]string{}
	// A blob's ledger is unreferenced, then in a set, then unreferenced again. In this order, no listing misses it.
	for _, prefix := range []string{partsPrefix, unreferencedPrefix, blobSetPrefix, unreferencedPrefix} {
		records, err := s.store.List(ctx, prefix)
		if err != nil {
			return nil, err
		}
		for _, record := range records {
			ids, err := referredBy(record)
			if err != nil {
				return nil, fmt.Errorf("%s: %w", record.Key, err)
			}
			for _, id := range ids {
				keys[id] = record.Key
			}
		}
	}
	// A part whose log has no head is never opened, so its ledgers would stay for ever.
	logs, err := s.Logs(ctx, "")
	heads := map[string]bool{}
	for _, name := range logs {
		heads[url.PathEscape(name)] = true
	}
	for id, key := range keys {
		if rest, isPart := strings.CutPrefix(key, partsPrefix); isPart {
			if log, _, _ := strings.Cut(rest, "/"); !heads[log] {
				delete(keys, id)
			}
		}
	}
	return keys, err
}

// referredBy returns the ledgers that a record names: a log's part, a blob set, or a list of unreferenced ledgers.
func referredBy(record cluster.Record) (ids []int64, err error) {
	_, part, _ := strings.Cut(strings.TrimPrefix(record.Key, partsPrefix), "/")
	switch {
	case strings.HasPrefix(record.Key, blobSetPrefix):
		set, err := parseBlobSet(record)
		return set.Ledgers, err
	case strings.HasPrefix(record.Key, unreferencedPrefix):
		var l unreferencedLedgers
		err = unreferencedFormat.Unmarshal(record.Value, &l)
		return l.Ledgers, err
	case strings.HasPrefix(part, segmentPart), part == nextLedgerPart:
		var s Segment
		err = segmentFormat.Unmarshal(record.Value, &s)
		return []int64{s.Ledger}, err
	case part == compactedPart:
		var c compactedRecord
		err = compactedFormat.Unmarshal(record.Value, &c)
		return c.ledgers(), err
	}
	var j stateLogRecord
	err = stateLogFormat.Unmarshal(record.Value, &j)
	return j.Ledgers, err
}
