// Package ledger keeps append-only runs of entries on a fixed set of bookies. docs/architecture.md has the protocol.
//
// [Client] makes, recovers and reads ledgers, and a [Writer] appends to one. [BookieWatcher] chooses their members.
// [Local] is this node's bookie, which repairs its own copies and drops those of deleted ledgers.
//
// The writer and recovery own no goroutine and no clock. They act when a bookie
// answers, so a simulation can run them through any schedule.
package ledger

import (
	"fmt"
	"strconv"
	"strings"
	"unique"

	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/stored"
	"github.com/geminga-mq/geminga/storage/internal/bookie"
	"github.com/geminga-mq/geminga/storage/internal/volume"
)

type Point = volume.Point

// State is the stage that a ledger has reached. It only moves forward.
type State string

// The states, under BookKeeper's names.
const (
	Open       State = "OPEN"
	Recovering State = "IN_RECOVERY"
	Closed     State = "CLOSED"
)

// Bookies reaches the members of a ledger. Its calls are those of bookie.Network.
type Bookies interface {
	Add(id bookie.ID, batch volume.Batch, done func(error))
	Restore(id bookie.ID, batch volume.Batch, done func(error))
	Inspect(id bookie.ID, ledger int64, fence bool, done func(volume.Contents, error))
	Read(id bookie.ID, query bookie.Query, done func([][]byte, error))
	// Reachable says whether a call is likely to be answered.
	Reachable(id bookie.ID) bool
}

const prefix = "ledgers/"

var format = stored.Format{Name: "ledger record", Version: 1}

// Ledger is a ledger's record in the metadata.
type Ledger struct {
	ID        int64       `json:"-"`
	Revision  int64       `json:"-"`
	State     State       `json:"state"`
	Members   []bookie.ID `json:"members"`
	AckQuorum int         `json:"ackQuorum"`
	Group     *Group      `json:"group,omitempty"`
	// Copies is how many a persistence policy wants. If it is zero, the region's number holds.
	Copies int `json:"copies,omitempty"`
	// Entries and Bytes are set when the ledger is closed.
	Entries  int64             `json:"entries"`
	Bytes    int64             `json:"bytes"`
	Metadata map[string]string `json:"metadata"`

	// topic stands for the metadata in a record that a Client follows.
	topic unique.Handle[names.Topic]
}

// Key returns where a ledger's record is kept. Keys sort as ids do.
func Key(id int64) string { return fmt.Sprintf("%s%019d", prefix, id) }

// Save returns the change that writes the record, unless someone has changed it since it was read.
func (l Ledger) Save() cluster.Change {
	return cluster.Change{
		Guards: []cluster.Guard{{Key: Key(l.ID), Revision: l.Revision}},
		Puts:   []cluster.Record{{Key: Key(l.ID), Value: format.Marshal(l)}},
	}
}

// ClosedAt returns the record with its end fixed.
func (l Ledger) ClosedAt(end Point) Ledger {
	l.State, l.Entries, l.Bytes = Closed, end.Entries, end.Bytes
	return l
}

// quorumCoverage is the number of members, W-A+1, that includes at least one of any ack quorum. If so many are fenced
// or lack an entry, no ack quorum can have it.
func (l Ledger) quorumCoverage() int { return len(l.Members) - l.AckQuorum + 1 }

// parse reads a record. Of a deleted one, only the id is known.
func parse(record cluster.Record) (Ledger, error) {
	id, err := strconv.ParseInt(strings.TrimPrefix(record.Key, prefix), 10, 64)
	l := Ledger{ID: id, Revision: record.Revision}
	if err == nil && record.Value != nil {
		err = format.Unmarshal(record.Value, &l)
	}
	if err != nil {
		return Ledger{}, fmt.Errorf("%s: %w", record.Key, err)
	}
	return l, nil
}

func advancedBy(p Point, entries [][]byte) Point {
	for _, entry := range entries {
		p.Entries++
		p.Bytes += int64(len(entry))
	}
	return p
}
