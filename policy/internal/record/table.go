package record

import (
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
)

const (
	// Two tables are compared bucket by bucket: 8 KiB finds the few dozen records around a
	// difference among tens of thousands.
	bucketCount = 1024
	digestSize  = 1 + 8*bucketCount

	// A batch fits one commit of the store.
	batchRecords = 90
	batchBytes   = 256 << 10
)

// ErrBehind refuses a write that the merge would discard: the record has already arrived from a later generation of
// its parent, but the parent's own record has not.
var ErrBehind = errors.New("this region's catalog is still catching up with another's: try again")

// Path is the key of a record, after those of its ancestors.
type Path []string

// Table holds records in memory. The zero Table is empty, and it is safe for concurrent use.
type Table struct {
	mu       sync.RWMutex
	buckets  [bucketCount]bucket
	sequence atomic.Uint64 // counts changes, and rises only while mu is held

	// keys has those of the rows by kind, so that a scan for the few regions does not go through every topic.
	keys map[string]map[string]struct{}
	// hashes has those of the rows, so that a record which another region sends again need not be decoded.
	hashes map[uint64]struct{}

	parents  ParentFunc
	observer Observer
	// pages has the archive's records, by their parent's key and their own.
	pages map[string]map[string]Record
	// dropped has the keys that the store still holds an obsolete record under.
	dropped map[string]struct{}
}

type bucket struct {
	rows     map[string]row
	hash     uint64 // the XOR of the rows' hashes
	sequence uint64 // the highest of the rows'
}

type row struct {
	Record
	parent         string
	hash, sequence uint64
}

func (t *Table) bucket(key string) *bucket {
	return &t.buckets[crc32.ChecksumIEEE([]byte(key))%bucketCount]
}

// kindOf returns a key up to and including its first slash.
func kindOf(key string) string { return key[:strings.IndexByte(key, '/')+1] }

func hashOf(encoded []byte) uint64 {
	sum := sha256.Sum256(encoded)
	return binary.BigEndian.Uint64(sum[:])
}

func (t *Table) put(r Record) {
	hash := hashOf(encode(r))

	t.mu.Lock()
	defer t.mu.Unlock()
	if t.obsolete(r) {
		t.drop(r.Key)
		return
	}
	delete(t.dropped, r.Key)
	b := t.bucket(r.Key)
	t.notifyObserver(b.rows[r.Key].Record, -1)
	t.notifyObserver(r, 1)
	b.hash ^= b.rows[r.Key].hash ^ hash
	delete(t.hashes, b.rows[r.Key].hash)
	t.hashes = WithEntry(t.hashes, hash, struct{}{})
	t.keys = WithEntry(t.keys, kindOf(r.Key), WithEntry(t.keys[kindOf(r.Key)], r.Key, struct{}{}))
	b.sequence = t.sequence.Add(1)
	b.rows = WithEntry(b.rows, r.Key, row{r, t.parent(r.Key), hash, b.sequence})
	if isPage(r.Key) {
		t.indexPage(r)
	}
}

// Get returns what is held under a key, live or not, or else what the archive has of it.
func (t *Table) Get(key string) (Record, bool) {
	t.mu.RLock()
	defer t.mu.RUnlock()
	return t.get(key)
}

func (t *Table) get(key string) (Record, bool) {
	if r, ok := t.bucket(key).rows[key]; ok {
		return r.Record, true
	}
	return t.archived(key)
}

// Find returns the record at path, if it and its ancestors are live and it belongs to their current generations.
func (t *Table) Find(path Path) (Record, bool) {
	t.mu.RLock()
	defer t.mu.RUnlock()
	var found Record
	for _, key := range path {
		next := t.bucket(key).rows[key].Record
		if !next.Live || !next.childOf(found) {
			return Record{}, false
		}
		found = next
	}
	return found, true
}

// Children returns what follows prefix in the keys of a record's live children, sorted. The empty path is the parent
// of those that have none.
func (t *Table) Children(path Path, prefix string) (found []string) {
	parent, exists := t.Find(path)
	for _, r := range t.Scan(prefix) {
		if exists && r.Live && r.childOf(parent) {
			found = append(found, r.Key[len(prefix):])
		}
	}
	return found
}

// Scan returns the records whose keys start with prefix, live or not, sorted.
func (t *Table) Scan(prefix string) []Record {
	t.mu.RLock()
	defer t.mu.RUnlock()
	var found []Record
	for kind, keys := range t.keys {
		if !strings.HasPrefix(prefix, kind) && !strings.HasPrefix(kind, prefix) {
			continue
		}
		for key := range keys {
			if strings.HasPrefix(key, prefix) {
				found = append(found, t.bucket(key).rows[key].Record)
			}
		}
	}
	slices.SortFunc(found, func(a, b Record) int { return strings.Compare(a.Key, b.Key) })
	return found
}

// Generation returns the generation that the record at path has, or would be made in. It never falls,
// in whatever order records arrive.
func (t *Table) Generation(path Path) []uint64 {
	t.mu.RLock()
	defer t.mu.RUnlock()
	var generation []uint64
	for _, key := range path {
		generation = append(generation, 0)
		r, _ := t.get(key)
		if held := r.Generation; len(held) == len(generation) && slices.Compare(held, generation) > 0 {
			copy(generation, held)
		}
	}
	return generation
}

// NewRecord returns the empty, live record that starts the next generation of key under parent.
func (t *Table) NewRecord(parent Record, key string) (Record, error) {
	generation := append(slices.Clone(parent.Generation), 0)
	if former, ok := t.Get(key); ok && slices.Compare(former.Generation, generation) > 0 {
		if !former.childOf(parent) {
			return Record{}, ErrBehind
		}
		generation = former.Generation
	}
	return Record{Key: key, Generation: generation, Live: true, KnownAtDelete: parent.KnownAtDelete}, nil
}

func (r Record) childOf(parent Record) bool {
	return len(r.Generation) > 0 && slices.Equal(r.Generation[:len(r.Generation)-1], parent.Generation)
}

// effectiveChanges merges records with what the table holds, and returns the results that differ from it.
func (t *Table) effectiveChanges(records []Record) (changed []Record) {
	merged := map[string]Record{}
	var keys []string
	for _, r := range records {
		held, seen := merged[r.Key]
		if !seen {
			held, _ = t.Get(r.Key)
			keys = append(keys, r.Key)
		}
		merged[r.Key] = Merge(held, r)
	}
	for _, key := range keys {
		if held, _ := t.Get(key); !bytes.Equal(encode(held), encode(merged[key])) && !t.Obsolete(merged[key]) {
			changed = append(changed, merged[key])
		}
	}
	return changed
}

// Batch returns the records of a few keys as one batch.
func (t *Table) Batch(keys ...string) []byte {
	var records []Record
	for _, key := range keys {
		if r, ok := t.Get(key); ok {
			records = append(records, r)
		}
	}
	return bytes.Join(encodeBatches(records), nil)
}

func (t *Table) HasRecords(batch []byte) bool {
	records, refused := t.decodeNew(batch)
	return refused == nil && len(t.effectiveChanges(records)) == 0
}

// Digest is a version byte and each bucket's hash. Equal tables have equal digests.
func (t *Table) Digest() []byte {
	t.mu.RLock()
	defer t.mu.RUnlock()
	digest := append(make([]byte, 0, digestSize), version)
	for i := range t.buckets {
		digest = binary.BigEndian.AppendUint64(digest, t.buckets[i].hash)
	}
	return digest
}

func (t *Table) Differences(digest []byte) ([][]byte, error) {
	if len(digest) > 0 && digest[0] > version {
		return nil, fmt.Errorf("catalog summary format %d is newer than this binary's %d: upgrade this node", digest[0], version)
	}
	if len(digest) != digestSize {
		return nil, fmt.Errorf("malformed catalog summary: %d bytes, not %d", len(digest), digestSize)
	}
	var records []Record
	t.mu.RLock()
	for i := range t.buckets {
		if b := &t.buckets[i]; b.hash != binary.BigEndian.Uint64(digest[1+8*i:]) {
			records = b.appendAfter(records, 0)
		}
	}
	t.mu.RUnlock()
	return encodeBatches(records), nil
}

func (t *Table) Changes(after uint64) (batches [][]byte, latest uint64) {
	var records []Record
	t.mu.RLock()
	for i := range t.buckets {
		records = t.buckets[i].appendAfter(records, after)
	}
	latest = t.sequence.Load()
	t.mu.RUnlock()
	return encodeBatches(records), latest
}

func (b *bucket) appendAfter(records []Record, sequence uint64) []Record {
	if b.sequence > sequence {
		for _, r := range b.rows {
			if r.sequence > sequence {
				records = append(records, r.Record)
			}
		}
	}
	return records
}

// encodeBatches writes records one to a line, parents first so that their children are visible on arrival.
func encodeBatches(records []Record) [][]byte {
	slices.SortStableFunc(records, func(a, b Record) int { return len(a.Generation) - len(b.Generation) })
	var batches [][]byte
	count := 0
	for _, r := range records {
		if len(batches) == 0 || count == batchRecords || len(batches[len(batches)-1]) >= batchBytes {
			batches, count = append(batches, nil), 0
		}
		last := &batches[len(batches)-1]
		*last = append(append(*last, encode(r)...), '\n')
		count++
	}
	return batches
}

// decodeNew returns the records of a batch that it can read, and why it could not read the first of the others. It
// leaves out those that the table holds just as they are: each region passes every change on, so most are.
func (t *Table) decodeNew(batch []byte) (records []Record, refused error) {
	for line := range bytes.Lines(batch) {
		if t.holds(hashOf(bytes.TrimSuffix(line, []byte("\n")))) {
			continue
		}
		if r, err := decode(line); err == nil {
			records = append(records, r)
		} else if refused == nil {
			refused = err
		}
	}
	return records, refused
}

func (t *Table) holds(hash uint64) bool {
	t.mu.RLock()
	defer t.mu.RUnlock()
	_, held := t.hashes[hash]
	return held
}

func (t *Table) Sequence() uint64 { return t.sequence.Load() }

// Observer is told of a record that a table takes in (sign 1) or lets go of (-1), and of the key of its
// outermost ancestor, or else its own. It must not call the table.
type Observer func(root string, r Record, sign int64)

// Observe replaces the table's observer, and tells it of every record that is held already.
func (t *Table) Observe(observer Observer) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.observer = observer
	for i := range t.buckets {
		for _, r := range t.buckets[i].rows {
			t.notifyObserver(r.Record, 1)
		}
	}
}

// notifyObserver passes over the zero Record. t.mu is held.
func (t *Table) notifyObserver(r Record, sign int64) {
	if t.observer == nil || r.Key == "" {
		return
	}
	root := r.Key
	for parent := t.parent(root); parent != ""; parent = t.parent(root) {
		root = parent
	}
	t.observer(root, r, sign)
}

// WithEntry sets a key of a map, which it makes if that is nil.
func WithEntry[K comparable, V any](m map[K]V, key K, value V) map[K]V {
	if m == nil {
		m = map[K]V{}
	}
	m[key] = value
	return m
}
