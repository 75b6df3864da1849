package geo

import (
	"bytes"
	"context"
	"crypto/sha256"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	"github.com/geminga-mq/geminga/internal/tasks"
)

const (
	catalogService   = "catalog"
	checksumInterval = 5 * time.Second

	inboxBytes    = 64 << 20
	inboxMessages = 4096
)

// The first byte of a catalog datagram says what follows.
const (
	msgChecksum byte = iota + 1 // of the sender's summary: send yours if it differs
	msgSummary                  // send what I lack
	msgHello                    // a summary too: send what I lack, and your summary
	msgRecords
)

// catalogSync keeps the catalog in step. Changes are pushed at once, to every region, so they also pass around a cut.
// Whatever that misses is found by comparing summaries when a link comes up, and after that by a checksum now and then.
// Any node answers, but only the one that senderElection picks starts any of this.
type catalogSync struct {
	links    *Links
	election *senderElection
	group    *tasks.Group
	inbox    chan catalogMessage
	waiting  atomic.Int64 // bytes in the inbox
	pushed   uint64       // the catalog's mark; only pushChanges uses it
}

type catalogMessage struct {
	from    Address
	payload []byte
}

func startCatalogSync(l *Links) *catalogSync {
	cs := &catalogSync{links: l, group: tasks.NewGroup(), inbox: make(chan catalogMessage, inboxMessages)}
	_, cs.pushed = l.catalog.Changes(math.MaxUint64)
	l.Handle(catalogService, cs.enqueue)
	cs.election = &senderElection{links: l, onElected: cs.sendHello, claimed: map[string]time.Time{}}
	l.Handle(electionService, cs.election.receiveClaim)
	cs.group.Go(cs.run)
	cs.group.Every(claimInterval, cs.election.runRound)
	return cs
}

func (cs *catalogSync) enqueue(from Address, payload []byte) {
	if len(payload) > 0 && cs.waiting.Load() < inboxBytes {
		select {
		case cs.inbox <- catalogMessage{from, payload}:
			cs.waiting.Add(int64(len(payload)))
			return
		default:
		}
	}
	cs.links.metrics.dropped.WithLabelValues("catalog_busy").Inc()
}

func (cs *catalogSync) run(ctx context.Context) {
	check := time.Tick(checksumInterval)
	warnings := rate.Sometimes{Interval: warnInterval}
	for {
		select {
		case <-ctx.Done():
			return
		case <-check:
			cs.broadcast(msgChecksum, checksum(cs.links.catalog.Digest()))
		case in := <-cs.inbox:
			cs.waiting.Add(-int64(len(in.payload)))
			err := cs.handle(ctx, in.from, in.payload[0], in.payload[1:])
			if err != nil && ctx.Err() == nil {
				warnings.Do(func() {
					cs.links.logger.Error("could not take in another region's catalog", "peer", in.from.Region, "error", err)
				})
			}
		}
	}
}

func (cs *catalogSync) handle(ctx context.Context, from Address, msgType byte, body []byte) error {
	catalog := cs.links.catalog
	switch msgType {
	case msgChecksum:
		// A checksum queues behind its sender's records, so a long transfer is never asked for twice.
		if summary := catalog.Digest(); !bytes.Equal(checksum(summary), body) {
			cs.send(from, msgSummary, summary)
		}
		return nil
	case msgSummary, msgHello:
		batches, err := catalog.Differences(body)
		// Our own hello may have come before the other region had a link to answer on.
		if summary := catalog.Digest(); msgType == msgHello && !bytes.Equal(body, summary) {
			cs.send(from, msgSummary, summary)
		}
		cs.send(from, msgRecords, batches...)
		return err
	case msgRecords:
		return catalog.Merge(ctx, body)
	}
	return fmt.Errorf("catalog message %d is unknown to this binary: upgrade this node", msgType)
}

// sendHello starts the comparison on a link that has just come up, or for which this node has just been elected.
func (cs *catalogSync) sendHello(s *session) {
	to := Address{Region: s.link.region}
	if s.unknownToPeer {
		// It cannot ask: our address is in the catalog that it lacks.
		everything, _ := cs.links.catalog.Changes(0)
		cs.send(to, msgRecords, everything...)
	}
	cs.send(to, msgHello, cs.links.catalog.Digest())
}

func (cs *catalogSync) pushChanges() {
	var batches [][]byte
	batches, cs.pushed = cs.links.catalog.Changes(cs.pushed)
	cs.broadcast(msgRecords, batches...)
}

func (cs *catalogSync) broadcast(msgType byte, bodies ...[]byte) {
	for _, region := range cs.election.electedRegions() {
		cs.send(Address{Region: region}, msgType, bodies...)
	}
}

// send gives up at the first refusal; the next checksum finds what is left.
func (cs *catalogSync) send(to Address, msgType byte, bodies ...[]byte) {
	for _, body := range bodies {
		if !cs.links.Send(to, catalogService, []byte{msgType}, body) {
			return
		}
	}
}

func checksum(summary []byte) []byte {
	sum := sha256.Sum256(summary)
	return sum[:]
}

const (
	electionService = "speaker"
	claimInterval   = 250 * time.Millisecond
	claimTTL        = 1500 * time.Millisecond
)

// senderElection picks, for each other region, the one node here that sends it the catalog. All nodes see every change
// to the catalog, and would otherwise each send it.
//
// Each node sends the brokers after it by name a claim, which lists the regions that it has a link to. It is elected
// for the regions that no node before it claims. If two are elected at once, they only repeat each other.
type senderElection struct {
	links     *Links
	onElected func(*session)

	mu      sync.Mutex
	claimed map[string]time.Time // when a node before this one last claimed each region
	elected map[string]*session  // by region: the session for which onElected was called
}

// receiveClaim takes a claim, which is the names of regions with a space between them.
func (s *senderElection) receiveClaim(from Address, claim []byte) {
	if from.Region != s.links.self.Region {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for region := range strings.FieldsSeq(string(claim)) {
		if s.links.link(region) != nil {
			s.claimed[region] = time.Now()
		}
	}
}

// runRound sends this node's claim, and calls onElected for each session that has newly fallen to it.
func (s *senderElection) runRound(context.Context) {
	l, brokers := s.links, s.links.liveBrokers()
	first := !slices.ContainsFunc(brokers, func(node string) bool { return node < l.self.Node })
	var linked []string
	s.mu.Lock()
	defer s.mu.Unlock()
	elected := map[string]*session{}
	for _, lnk := range l.remoteLinks() {
		session := lnk.session.Load()
		if session == nil || l.detached.Load() {
			continue
		}
		linked = append(linked, lnk.region)
		// A heal brings every node's link up at about the same time, so the claims need time to arrive.
		if first || min(time.Since(session.started), time.Since(s.claimed[lnk.region])) > claimTTL {
			elected[lnk.region] = session
			if s.elected[lnk.region] != session {
				s.onElected(session)
			}
		}
	}
	s.elected = elected
	for _, node := range brokers {
		if node > l.self.Node && len(linked) > 0 {
			l.Send(Address{l.self.Region, node}, electionService, []byte(strings.Join(linked, " ")))
		}
	}
}

func (s *senderElection) electedRegions() []string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Collect(maps.Keys(s.elected))
}
