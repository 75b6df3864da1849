package messageid

import (
	"sync/atomic"
	"time"

	"github.com/geminga-mq/geminga/storage"
)

const (
	// maxLead is how far ahead of this node's time an epoch is believed.
	maxLead = 10 * 365 * 24 * time.Hour
	// maxStep is how far a subscription's epoch can put the clock forward, since a client's seek can raise one.
	maxStep = time.Hour
	// maxLedgerLead is how far ahead of this node's time ledgers are numbered. A region that is put back from a copy goes by the time.
	maxLedgerLead = time.Minute
)

func ticks(d time.Duration) int64 { return int64(d / storage.LedgerTick) }

func maxEpoch() int64 { return storage.LedgerNumberAt(time.Now().Add(maxLead)) }

// epochClock counts epochs. It never goes back, and once it has heard of a faster clock it keeps step with that. So regions
// that are cut off from each other still agree on it, to within a message's way and their drift since.
type epochClock struct {
	started time.Time
	atStart atomic.Int64
}

func (c *epochClock) now() int64 {
	c.observe(storage.LedgerNumberAt(time.Now()))
	return c.atStart.Load() + ticks(time.Since(c.started))
}

func (c *epochClock) observe(epoch int64) {
	if epoch <= maxEpoch() {
		raiseTo(&c.atStart, epoch-ticks(time.Since(c.started)))
	}
}

// observeSubscription takes note of a subscription's epoch, and reports whether ledgers may be given that number.
func (c *epochClock) observeSubscription(epoch int64) bool {
	if epoch <= c.now()+ticks(maxStep) {
		c.observe(epoch)
	}
	return epoch <= storage.LedgerNumberAt(time.Now().Add(maxLedgerLead))
}

// lead returns how far it is ahead of this node's time.
func (c *epochClock) lead() int64 { return c.now() - storage.LedgerNumberAt(time.Now()) }
