package topic

import (
	"cmp"
	"context"

	"github.com/geminga-mq/geminga/storage"
)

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

// Scan returns about a megabyte of the entries from an index up to another, which is exclusive. It holds nothing back from trimming.
func (t *Topic) Scan(ctx context.Context, from, end int64) (Page, error) {
	if err := t.requirePersistent("queried"); err != nil {
		return Page{}, err
	}
	held, origin := t.log.WithTrimmedSurvivors(), t.log.Origin()
	page := Page{Incarnation: origin.Incarnation, Entries: []PageEntry{}}
	page.First, page.End = held.Bounds()
	page.Next = max(from, page.First)
	if page.Next >= min(end, page.End) {
		return page, nil
	}
	entries, err := held.Read(ctx, page.Next, int(min(end-page.Next, scanEntries)), scanBytes)
	if err != nil {
		return Page{}, refuse(Unavailable, "reading %s: %v", t.name, err)
	}
	page.First, _ = held.Bounds()
	if len(entries) == 0 {
		page.Next = page.End
	}
	for _, e := range entries {
		page.Next = e.Index + 1
		if e.Kind == storage.Message && e.Index < end {
			id := t.ids.Of(e.Position)
			page.Entries = append(page.Entries, PageEntry{
				Ledger: id.Ledger, Entry: id.Entry, Origin: cmp.Or(e.Origin.Region, origin.Region),
				Surviving: e.Surviving, Data: e.Data,
			})
		}
	}
	return page, nil
}
