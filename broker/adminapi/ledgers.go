package adminapi

import (
	"fmt"
	"slices"
	"strings"

	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/ledgerlabel"
	"github.com/geminga-mq/geminga/storage"
)

// Ledger is a ledger, and what it is for.
type Ledger struct {
	storage.LedgerInfo
	ledgerlabel.Label
}

// LedgerDetail also has what each member holds.
type LedgerDetail struct {
	storage.LedgerDetail
	ledgerlabel.Label
}

// LostLedger is what one ledger has lost, and what it is for.
type LostLedger struct {
	storage.Loss
	ledgerlabel.Label
	// UnreachableRegions says of each region that may hold the entries why it cannot be asked.
	UnreachableRegions []string `json:"unreachableRegions"`
}

// IsSchema reports whether the ledger holds a schema, and none of a log's entries.
func (l LostLedger) IsSchema() bool { return l.Component == "schema" }

// LossReport lists the entries of a topic that have no sound copy, or those that have just been given up.
type LossReport struct {
	Entries int64 `json:"entries"`
	// GivenUp counts all that ever were.
	GivenUp int64        `json:"givenUp"`
	Ledgers []LostLedger `json:"ledgers"`
	// Notices tell of losses that the topic has gone on without.
	Notices []string `json:"notices"`
}

// ErrNotGivenUp is the cause of a refusal to give entries up.
var ErrNotGivenUp = errcode.Conflict.Errorf("nothing was given up")

// Refusal returns why the entries should not be given up unless an operator insists, or nil.
func (r LossReport) Refusal() error {
	var places []string
	for _, l := range r.Ledgers {
		for _, node := range l.UnreachableNodes {
			places = append(places, "node "+node)
		}
		for _, region := range l.UnreachableRegions {
			places = append(places, "region "+region)
		}
	}
	if len(places) == 0 {
		return nil
	}
	slices.Sort(places)
	return fmt.Errorf("%w, because a sound copy may be in %s: bring that back, or insist with force", ErrNotGivenUp, strings.Join(slices.Compact(places), ", "))
}

// Page is a run of a topic's entries, read without a subscription. Indexes count a log's entries across its ledgers.
type Page struct {
	// Incarnation tells the topic from an earlier or later one of its name, whose indexes mean something else.
	Incarnation uint64 `json:"life,string"`
	// First and End bound the indexes that the topic has now, and Next is where the following page starts.
	First   int64       `json:"first"`
	End     int64       `json:"end"`
	Next    int64       `json:"next"`
	Entries []PageEntry `json:"entries"`
}

// PageEntry is a message or a batch, as its producer sent it.
type PageEntry struct {
	Ledger int64  `json:"ledger"`
	Entry  int64  `json:"entry"`
	Origin string `json:"origin"`
	// Surviving has a 1 for each message that compaction has left in a thinned batch.
	Surviving []uint64 `json:"surviving,omitempty"`
	Data      []byte   `json:"data"`
}
