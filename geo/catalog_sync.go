package geo

import (
	"bytes"
	"context"
	"crypto/sha256"
	"fmt"
	"math"
	"sync/atomic"
	"time"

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

// catalogSync keeps the catalog in step. Changes are pushed at once, to every region, so they also pass
// around a cut. Whatever that misses is found by comparing summaries when a link comes up, and after
// that by a checksum now and then. Any node answers, but only a region's speaker starts any of this.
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
	x := &catalogSync{links: l, group: tasks.NewGroup(), inbox: make(chan catalogMessage, inboxMessages)}
	_, x.pushed = l.catalog.Changes(math.MaxUint64)
	l.Handle(catalogService, x.enqueue)
	x.election = newSenderElection(l, x.sendHello)
	x.group.Go(x.run)
	x.group.Every(claimInterval, x.election.runRound)
	return x
}

func (x *catalogSync) enqueue(from Address, payload []byte) {
	if len(payload) > 0 && x.waiting.Load() < inboxBytes {
		select {
		case x.inbox <- catalogMessage{from, payload}:
			x.waiting.Add(int64(len(payload)))
			return
		default:
		}
	}
	x.links.metrics.dropped.WithLabelValues("catalog_busy").Inc()
}

func (x *catalogSync) run(ctx context.Context) {
	check := time.NewTicker(checksumInterval)
	defer check.Stop()
	var warned time.Time
	for {
		select {
		case <-ctx.Done():
			return
		case <-check.C:
			x.broadcast(msgChecksum, checksum(x.links.catalog.Digest()))
		case in := <-x.inbox:
			x.waiting.Add(-int64(len(in.payload)))
			err := x.handle(ctx, in.from, in.payload[0], in.payload[1:])
			if err != nil && ctx.Err() == nil && time.Since(warned) > warnInterval {
				warned = time.Now()
				x.links.logger.Error("could not take in another region's catalog", "peer", in.from.Region, "error", err)
			}
		}
	}
}

func (x *catalogSync) handle(ctx context.Context, from Address, msgType byte, body []byte) error {
	catalog := x.links.catalog
	switch msgType {
	case msgChecksum:
		// A checksum queues behind its sender's records, so a long transfer is never asked for twice.
		if summary := catalog.Digest(); !bytes.Equal(checksum(summary), body) {
			x.send(from, msgSummary, summary)
		}
		return nil
	case msgSummary, msgHello:
		batches, err := catalog.Differences(body)
		// Our own greeting may have come before the other region had a link to answer on.
		if summary := catalog.Digest(); msgType == msgHello && !bytes.Equal(body, summary) {
			x.send(from, msgSummary, summary)
		}
		x.send(from, msgRecords, batches...)
		return err
	case msgRecords:
		return catalog.Merge(ctx, body)
	}
	return fmt.Errorf("catalog message %d is unknown to this binary: upgrade this node", msgType)
}

// sendHello opens the comparison on a link that has just come up, or that another node spoke on until now.
func (x *catalogSync) sendHello(s *session) {
	to := Address{Region: s.link.region}
	if s.unknownToPeer {
		// It cannot ask: our address is in the catalog that it lacks.
		everything, _ := x.links.catalog.Changes(0)
		x.send(to, msgRecords, everything...)
	}
	x.send(to, msgHello, x.links.catalog.Digest())
}

func (x *catalogSync) pushChanges() {
	var batches [][]byte
	batches, x.pushed = x.links.catalog.Changes(x.pushed)
	x.broadcast(msgRecords, batches...)
}

func (x *catalogSync) broadcast(msgType byte, bodies ...[]byte) {
	for _, region := range x.election.electedRegions() {
		x.send(Address{Region: region}, msgType, bodies...)
	}
}

// send gives up at the first refusal; the next checksum finds what is left.
func (x *catalogSync) send(to Address, msgType byte, bodies ...[]byte) {
	for _, body := range bodies {
		if !x.links.Send(to, catalogService, append([]byte{msgType}, body...)) {
			return
		}
	}
}

func checksum(summary []byte) []byte {
	sum := sha256.Sum256(summary)
	return sum[:]
}
