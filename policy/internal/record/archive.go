package record

import (
	"cmp"
	"crypto/sha256"
	"encoding/base64"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/geminga-mq/geminga/internal/hlc"
)

// A delete cannot simply be forgotten. A region that was retired, or is restored from a copy, would bring back the
// deleted record. And if the generation fell to zero, the old delete would remove whatever has been created since.
//
// So the archive keeps only the generation, under a hash of the key, in a page that thousands of deletes share. A page
// is replicated like any other record, and is deleted with its parent. A record that the archive supersedes is
// dropped, wherever it comes from. A page's key is:
//
//	deleted/<hash of the shared counts>-<number>/<parent's key>
const (
	pagePrefix = "deleted/"
	pageKeys   = 4096
	// sharedField has the counts that all of a page's tombstones have.
	sharedField = "counts"
)

// ParentFunc returns the key of the record that another belongs to, or "" if it belongs to none.
type ParentFunc func(key string) string

func keyHash(key string) string {
	sum := sha256.Sum256([]byte(key))
	return base64.RawURLEncoding.EncodeToString(sum[:12])
}

// IsTombstone reports whether a record says only that its key was deleted.
func (r Record) IsTombstone() bool { return !r.Live && len(r.Fields) == 0 && !isPage(r.Key) }

func isPage(key string) bool { return strings.HasPrefix(key, pagePrefix) }

func (t *Table) parent(key string) string {
	if page, is := strings.CutPrefix(key, pagePrefix); is {
		_, parent, _ := strings.Cut(page, "/")
		return parent
	}
	if t.parents == nil {
		return ""
	}
	return t.parents(key)
}

// Archived returns the tombstone that the archive has for a key, whatever else is held under it.
func (t *Table) Archived(key string) (Record, bool) {
	t.mu.RLock()
	defer t.mu.RUnlock()
	return t.archived(key)
}

func (t *Table) archived(key string) (tombstone Record, found bool) {
	if len(t.pages) == 0 || isPage(key) {
		return Record{}, false
	}
	var hash string
	for _, page := range t.pages[t.parent(key)] {
		if hash == "" {
			hash = keyHash(key)
		}
		if deletes, has := page.Counts[hash]; has {
			r := Record{Key: key, Generation: slices.Clone(page.Generation), Counts: Value[map[string]int](page, sharedField), KnownAtDelete: page.KnownAtDelete}
			r.Generation[len(r.Generation)-1] = uint64(max(deletes, 0))
			tombstone, found = Merge(tombstone, r), true
		}
	}
	return tombstone, found
}

// obsolete reports whether a record adds nothing to the archive, or belongs to a generation that the archive shows as
// deleted.
func (t *Table) obsolete(r Record) bool {
	if len(t.pages) == 0 {
		return false
	}
	if tombstone, found := t.archived(r.Key); found {
		if order := slices.Compare(r.Generation, tombstone.Generation); order < 0 || (order == 0 && r.IsTombstone()) {
			return true
		}
	}
	for key := t.parent(r.Key); key != ""; key = t.parent(key) {
		ancestor, found := t.archived(key)
		if depth := len(ancestor.Generation); found && depth < len(r.Generation) && slices.Compare(r.Generation[:depth], ancestor.Generation) < 0 {
			return true
		}
	}
	return false
}

func (t *Table) Obsolete(r Record) bool {
	t.mu.RLock()
	defer t.mu.RUnlock()
	return t.obsolete(r)
}

// indexPage indexes a page that has been put, and drops what it supersedes. t.mu is held.
func (t *Table) indexPage(page Record) {
	parent := t.parent(page.Key)
	t.pages = WithEntry(t.pages, parent, WithEntry(t.pages[parent], page.Key, page))

	below := map[string]bool{} // by key of a parent: whether it is the page's, or under that
	var superseded []string
	for i := range t.buckets {
		for key, r := range t.buckets[i].rows {
			if t.isDescendant(r.parent, parent, below) && t.obsolete(r.Record) {
				superseded = append(superseded, key)
			}
		}
	}
	for _, key := range superseded {
		t.drop(key)
	}
}

func (t *Table) isDescendant(key, ancestor string, known map[string]bool) bool {
	if key == ancestor || key == "" {
		return key == ancestor
	}
	is, seen := known[key]
	if !seen {
		is = t.isDescendant(t.parent(key), ancestor, known)
		known[key] = is
	}
	return is
}

// drop takes a key out of the table, and queues it for removal from the store. t.mu is held.
func (t *Table) drop(key string) {
	b := t.bucket(key)
	if r, held := b.rows[key]; held {
		t.notifyObserver(r.Record, -1)
		b.hash ^= r.hash
		t.sequence.Add(1)
		delete(b.rows, key)
		delete(t.hashes, r.hash)
		delete(t.keys[kindOf(key)], key)
		delete(t.pages[r.parent], key)
		if len(t.pages[r.parent]) == 0 {
			delete(t.pages, r.parent)
		}
	}
	t.dropped = WithEntry(t.dropped, key, struct{}{})
}

// markRemoved says that the store no longer has some keys.
func (t *Table) markRemoved(keys ...string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, key := range keys {
		delete(t.dropped, key)
	}
}

// pendingRemovals returns some of the keys that have been dropped and are still in the store.
func (t *Table) pendingRemovals(limit int) (keys []string) {
	t.mu.RLock()
	defer t.mu.RUnlock()
	for key := range t.dropped {
		keys = append(keys, key)
		if len(keys) == limit {
			break
		}
	}
	return keys
}

// ArchivePages returns the changes that archive some tombstones, each with the counts that are to be kept of it.
// It returns no more than a commit takes, and the number of tombstones that this is for.
func (t *Table) ArchivePages(tombstones []Record) (pages []Record, count int) {
	const pagesAtOnce = 8
	t.mu.RLock()
	defer t.mu.RUnlock()
	changes := map[string]Record{}
	for ; count < len(tombstones); count++ {
		page, hash := t.pageFor(tombstones[count], changes)
		if _, changed := changes[page.Key]; !changed && len(changes) == pagesAtOnce {
			break
		}
		generation := tombstones[count].Generation
		page.Counts[hash] = int(generation[len(generation)-1])
		page.KnownAtDelete = page.KnownAtDelete.with(tombstones[count].KnownAtDelete...)
		changes[page.Key] = page
	}
	return slices.SortedFunc(maps.Values(changes), func(a, b Record) int { return cmp.Compare(a.Key, b.Key) }), count
}

// pageFor returns the change to the first page that has a tombstone's key already, or has room for it.
func (t *Table) pageFor(tombstone Record, changes map[string]Record) (change Record, hash string) {
	parent, generation := t.parent(tombstone.Key), slices.Clone(tombstone.Generation)
	generation[len(generation)-1] = 0
	shared := Marshal(tombstone.Counts)
	family, hash := keyHash(string(shared))[:8], keyHash(tombstone.Key)
	for number := 0; ; number++ {
		key := fmt.Sprintf("%s%s-%d/%s", pagePrefix, family, number, parent)
		held := t.pages[parent][key]
		if !slices.Equal(held.Generation, generation) {
			held = Record{}
		}
		change, changed := changes[key]
		if _, has := held.Counts[hash]; !has && len(held.Counts)+len(change.Counts) >= pageKeys {
			continue
		}
		if !changed {
			change = Record{Key: key, Generation: generation, Counts: map[string]int{}}.With(sharedField, tombstone.Counts, hlc.Stamp{})
		}
		return change, hash
	}
}
