package policy

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/geminga-mq/geminga/policy/internal/record"
)

// These limits apply to each region's list. The oldest conflicts are dropped first.
const (
	maxConflicts     = 200
	maxConflictBytes = 256 << 10
)

type ConflictKind string

const (
	// Overridden is a change that lost to another, made in a region that had not heard of it.
	Overridden ConflictKind = "overridden"
	// Impossible is a change that cannot be carried out as it stands.
	Impossible ConflictKind = "impossible"
)

// Conflict tells an admin of a change that was accepted and does not hold.
type Conflict struct {
	// ID is the same wherever one conflict is found. If empty, it is derived from Kind, Subject, Field and Lost.
	ID      string        `json:"id"`
	Kind    ConflictKind  `json:"kind"`
	Subject string        `json:"subject"` // such as "namespace/acme/shop", or a topic's full name
	Field   string        `json:"field,omitempty"`
	Lost    ConflictValue `json:"lost,omitzero"`
	Kept    ConflictValue `json:"kept,omitzero"`
	Reason  string        `json:"reason"`
	// The catalog fills these in.
	FoundBy string    `json:"foundBy"`
	FoundAt time.Time `json:"foundAt,omitzero"`
}

type ConflictValue struct {
	Value  string    `json:"value,omitempty"` // JSON, cut short if it is long
	Region string    `json:"region,omitempty"`
	Time   time.Time `json:"time,omitzero"`
}

// Conflicts finds and lists the changes that do not hold. Each region keeps those that it has found in a record of its
// own, which is replicated like any other. So the region whose change won lists the conflict too, though the losing
// value may never reach it.
type Conflicts struct {
	store      *store
	regions    *Regions
	tenants    *Tenants
	namespaces *Namespaces
}

// Record lists a conflict in every region. Recording one that is already listed changes nothing.
func (cs *Conflicts) Record(ctx context.Context, conflict Conflict) error {
	return cs.store.Ensure(ctx, func() ([]record.Record, error) { return cs.withNew([]Conflict{conflict}), nil })
}

// List returns what the regions have recorded, oldest first, and then the settings that contradict each other
// now.
func (cs *Conflicts) List(ctx context.Context) ([]Conflict, error) {
	if err := cs.store.Refresh(ctx); err != nil {
		return nil, err
	}
	recorded, _ := cs.recorded()
	return append(recorded, cs.impossibleSettings()...), nil
}

// recorded returns each conflict once, however many regions have found it, and the set of their ids.
func (cs *Conflicts) recorded() (all []Conflict, listed map[string]bool) {
	for _, r := range cs.store.Scan(conflictsPrefix) {
		all = append(all, record.Value[[]Conflict](r, "list")...)
	}
	slices.SortStableFunc(all, func(a, b Conflict) int { return a.FoundAt.Compare(b.FoundAt) })
	listed = map[string]bool{}
	return slices.DeleteFunc(all, func(conflict Conflict) bool {
		again := listed[conflict.ID]
		listed[conflict.ID] = true
		return again
	}), listed
}

// withNew returns this region's record with the conflicts added, or nothing if all are listed.
func (cs *Conflicts) withNew(found []Conflict) []record.Record {
	if len(found) == 0 {
		return nil
	}
	_, listed := cs.recorded()
	r, _ := cs.store.Get(conflictsPrefix + cs.store.region)
	list := record.Value[[]Conflict](r, "list")
	had := len(list)
	for _, conflict := range found {
		conflict = cs.normalize(conflict)
		if !listed[conflict.ID] {
			listed[conflict.ID] = true
			conflict.FoundAt = time.Now().UTC()
			list = append(list, conflict)
		}
	}
	if len(list) == had {
		return nil
	}
	list = list[max(len(list)-maxConflicts, 0):]
	for size := len(record.Marshal(list)); size > maxConflictBytes; list = list[1:] {
		size -= len(record.Marshal(list[0]))
	}
	r = record.Record{Key: conflictsPrefix + cs.store.region, Generation: []uint64{0}, Live: true}
	return []record.Record{cs.store.setFields(r, fields{"list": list})}
}

func (cs *Conflicts) normalize(conflict Conflict) Conflict {
	if conflict.ID == "" {
		sum := sha256.Sum256(record.Marshal([]any{conflict.Kind, conflict.Subject, conflict.Field, conflict.Lost.Value, conflict.Lost.Region, conflict.Lost.Time.UnixMilli()}))
		conflict.ID = hex.EncodeToString(sum[:8])
	}
	conflict.FoundBy = cs.store.region
	for _, text := range []*string{&conflict.Subject, &conflict.Field, &conflict.Reason, &conflict.Lost.Value, &conflict.Kept.Value} {
		*text = shorten(*text)
	}
	return conflict
}

// causedBy returns this region's list of conflicts, with those that merging the arriving records would cause. It
// is committed together with them, so a crash cannot lose a value without recording the conflict.
func (cs *Conflicts) causedBy(arriving []record.Record) []record.Record {
	var found []Conflict
	for _, theirs := range arriving {
		ours, held := cs.store.Get(theirs.Key)
		if !held {
			continue
		}
		switch slices.Compare(ours.Generation, theirs.Generation) {
		case 0:
			found = append(found, concurrentChanges(ours, theirs)...)
		case 1:
			found = append(found, changesLostToDelete(theirs, ours)...)
		case -1:
			found = append(found, changesLostToDelete(ours, theirs)...)
			for _, child := range cs.store.descendants(ours.Key) {
				if child.BelongsTo(ours) {
					found = append(found, changesLostToDelete(child, theirs)...)
				}
			}
		}
	}
	return cs.withNew(found)
}

func concurrentChanges(a, b record.Record) (found []Conflict) {
	for _, name := range slices.Sorted(maps.Keys(a.Fields)) {
		lost, kept, ok := record.Concurrent(a.Fields[name], b.Fields[name])
		if !ok {
			continue
		}
		rule := "the later change holds"
		if name == partitionsCount && strings.HasPrefix(a.Key, topicPrefix) {
			rule = "the larger count holds, and every partition keeps its messages"
			if cmp.Or(cmp.Compare(len(lost.Value), len(kept.Value)), slices.Compare(lost.Value, kept.Value)) > 0 {
				lost, kept = kept, lost
			}
		}
		found = append(found, Conflict{
			Kind: Overridden, Subject: subjectOf(a.Key), Field: name, Lost: conflictValueOf(lost), Kept: conflictValueOf(kept),
			Reason: fmt.Sprintf("%s and %s each changed this before hearing of the other: %s", lost.Stamp.Region, kept.Stamp.Region, rule),
		})
	}
	return found
}

func changesLostToDelete(r, later record.Record) (found []Conflict) {
	for _, name := range slices.Sorted(maps.Keys(r.Fields)) {
		// A field that was being removed anyway is not lost by the delete.
		removal := isRemoved(r.Fields[name].Value) || isDeleteBookkeeping(name)
		if f := r.Fields[name]; !removal && !later.KnownAtDelete.Covers(f.Stamp) {
			found = append(found, Conflict{
				Kind: Overridden, Subject: subjectOf(r.Key), Field: name, Lost: conflictValueOf(f),
				Reason: fmt.Sprintf("%s was deleted in a region that had not heard of this change", subjectOf(later.Key)),
			})
		}
	}
	return found
}

func subjectOf(key string) string {
	if topic, ok := topicOfKey(key); ok {
		return topic.String()
	}
	return key
}

func conflictValueOf(f record.Field) ConflictValue {
	return ConflictValue{Value: string(f.Value), Region: f.Stamp.Region, Time: time.UnixMilli(f.Stamp.Millis).UTC()}
}

// impossibleSettings finds combinations that no single region would have accepted, but that concurrent changes in two
// regions have produced. They are computed from the catalog, so each is listed until an admin corrects it.
func (cs *Conflicts) impossibleSettings() (found []Conflict) {
	add := func(subject, field, region, format string, args ...any) {
		found = append(found, cs.normalize(Conflict{
			Kind: Impossible, Subject: subject, Field: field, Lost: ConflictValue{Value: string(record.Marshal(region))}, Reason: fmt.Sprintf(format, args...),
		}))
	}
	for _, tenant := range cs.tenants.Names() {
		t, _ := cs.tenants.Get(tenant)
		for _, region := range t.Regions {
			if _, exists := cs.regions.Get(region); !exists {
				add(tenantPrefix+tenant, "regions", region, "it allows region %s, which was deleted: take that off the list", region)
			}
		}
		for _, name := range cs.namespaces.Names(tenant) {
			n := cs.store.regionsOf(name)
			for _, region := range sortedSet(slices.Concat(n.Regions, n.Replication)) {
				field := "regions"
				if slices.Contains(n.Replication, region) {
					field = "replication"
				}
				if !slices.Contains(t.Regions, region) {
					add(namespacePrefix+name.String(), field, region, "tenant %s does not allow region %s, so nothing is served or copied there: change either list", tenant, region)
				} else if !n.ServedIn(region) {
					add(namespacePrefix+name.String(), field, region, "the namespace is not allowed in region %s, so nothing is copied there: change either list", region)
				}
			}
		}
	}
	return found
}
