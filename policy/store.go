package policy

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"maps"
	"slices"
	"strings"

	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/hlc"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/policy/internal/record"
)

// A record's key is one of these, and then a name.
const (
	regionPrefix    = "region/"
	tenantPrefix    = "tenant/"
	namespacePrefix = "namespace/"
	topicPrefix     = "topic/"
	deletionPrefix  = "deletion/"
	conflictsPrefix = "conflicts/"
)

// These keep a record, and an event, far below the size that the metadata store accepts.
const (
	maxListLength    = 256
	maxTextLength    = 512
	maxValueBytes    = 4 << 10
	maxFieldSetBytes = 64 << 10
)

// store is the replicated records that all parts of the catalog share. It knows their keys, which record belongs to
// which, and how this region stamps a write. What their fields mean is for the parts to know.
type store struct {
	*record.Replica
	region string
}

func regionPath(name string) record.Path { return record.Path{regionPrefix + name} }

func tenantPath(name string) record.Path { return record.Path{tenantPrefix + name} }

func namespacePath(name names.Namespace) record.Path {
	return record.Path{tenantPrefix + name.Tenant, namespacePrefix + name.String()}
}

func topicPath(topic names.Topic) record.Path {
	return append(namespacePath(topic.Namespace), topicPrefix+topic.LogName())
}

func topicOfKey(key string) (names.Topic, bool) {
	log, ok := strings.CutPrefix(key, topicPrefix)
	topic, err := names.TopicOfLog(log)
	return topic, ok && err == nil
}

// parentKey returns the key of a topic's namespace, or of a namespace's tenant.
func parentKey(key string) string {
	switch kind, name, _ := strings.Cut(key, "/"); kind + "/" {
	case namespacePrefix:
		tenant, _, _ := strings.Cut(name, "/")
		return tenantPrefix + tenant
	case topicPrefix, deletionPrefix:
		if topic, err := names.TopicOfLog(name); err == nil {
			return namespacePrefix + topic.Namespace.String()
		}
	}
	return ""
}

func pathOf(key string) record.Path {
	if key == "" {
		return nil
	}
	return append(pathOf(parentKey(key)), key)
}

// Programs written for Pulsar compare these two sentences in full.
var (
	errNoTenant    = errcode.NotFound.Errorf("Tenant does not exist")
	errNoNamespace = errcode.NotFound.Errorf("Namespace does not exist")
)

// find returns the record of a region, a tenant or a namespace, or says which of them does not exist.
func (s *store) find(path record.Path) (record.Record, error) {
	r, ok := s.Find(path)
	if ok {
		return r, nil
	}
	if region, is := strings.CutPrefix(path[0], regionPrefix); is {
		return r, errcode.NotFound.Errorf("region %q does not exist", region)
	}
	if _, hasTenant := s.Find(path[:1]); hasTenant && len(path) > 1 {
		return r, errNoNamespace
	}
	return r, errNoTenant
}

// findOrNew is find for a write. It also takes the path of a topic, which has no record until it needs one.
func (s *store) findOrNew(path record.Path) (record.Record, error) {
	if len(path) < 3 {
		return s.find(path)
	}
	namespace, err := s.find(path[:2])
	if err != nil {
		return namespace, err
	}
	if r, ok := s.Find(path); ok {
		return r, nil
	}
	return s.NewRecord(namespace, path[2])
}

// namespacesWith returns the records of the namespaces in which a field has ever been set.
func (s *store) namespacesWith(field string) map[names.Namespace]record.Record {
	found := map[names.Namespace]record.Record{}
	for _, r := range s.Scan(namespacePrefix) {
		name, err := names.ParseNamespace(strings.TrimPrefix(r.Key, namespacePrefix))
		if err != nil || r.Fields[field].Value == nil {
			continue
		}
		if r, live := s.Find(namespacePath(name)); live { // an ancestor may have been deleted
			found[name] = r
		}
	}
	return found
}

// topicsIn returns the topics of a namespace that have a record, sorted.
func (s *store) topicsIn(namespace names.Namespace) (found []names.Topic) {
	within := topicPrefix + namespace.String() + "/"
	for _, rest := range s.Children(namespacePath(namespace), within) {
		if topic, ok := topicOfKey(within + rest); ok && topic.Namespace == namespace {
			found = append(found, topic)
		}
	}
	return found
}

// descendants returns the records under a tenant's or a namespace's key, of every generation.
func (s *store) descendants(key string) []record.Record {
	switch kind, name, _ := strings.Cut(key, "/"); kind + "/" {
	case tenantPrefix:
		return append(s.Scan(namespacePrefix+name+"/"), s.Scan(topicPrefix+name+"/")...)
	case namespacePrefix:
		return slices.DeleteFunc(s.Scan(topicPrefix+name+"/"), func(r record.Record) bool {
			topic, _ := topicOfKey(r.Key)
			return topic.Namespace.String() != name
		})
	}
	return nil
}

// tombstoneFor returns the record that deletes r. It lists the changes to r and its descendants that this region knew
// of, so that another region can report the changes that the delete overrode unseen.
func (s *store) tombstoneFor(r record.Record) record.Record {
	return r.Deleted(s.descendants(r.Key)...)
}

// update writes what change makes of the record at a path.
func (s *store) update(ctx context.Context, path record.Path, change func(record.Record) (record.Record, error)) error {
	return s.write(ctx, func() (record.Record, error) {
		r, err := s.findOrNew(path)
		if err != nil {
			return r, err
		}
		return change(r)
	})
}

// write commits the record that decide returns, provided nothing that decide read has changed.
func (s *store) write(ctx context.Context, decide func() (record.Record, error)) error {
	return s.Update(ctx, func() ([]record.Record, error) {
		r, err := decide()
		return []record.Record{r}, cmp.Or(err, s.checkRecordSize(r))
	})
}

// checkRecordSize limits how many field names a record may gather. A removed field keeps its name for ever, and a
// record too large for the store would block every replication batch that contains it.
func (s *store) checkRecordSize(r record.Record) error {
	const maxNameBytes, stampBytes = 512 << 10, 128
	held, _ := s.Get(r.Key)
	size := 0
	for name := range r.Fields {
		size += len(record.Marshal(name)) + stampBytes
	}
	return require(size <= maxNameBytes || len(r.Fields) <= len(held.Fields),
		"%s has used too many names of properties, roles or policies, removed ones included: use one of those again", subjectOf(r.Key))
}

// fields are the values of a record by name, ready to be written as JSON.
type fields map[string]any

// setFields returns r with the fields set now.
func (s *store) setFields(r record.Record, values fields) record.Record {
	now := s.Clock.Now()
	for name, value := range values {
		r = r.With(name, value, now)
	}
	return r
}

// setChangedFields sets only the fields whose values differ, for a caller that replaces a whole object. Restamping an
// unchanged field would override a concurrent change to it in another region.
func (s *store) setChangedFields(r record.Record, values fields) record.Record {
	maps.DeleteFunc(values, func(name string, value any) bool {
		held, given := r.Fields[name], record.Field{Value: record.Marshal(value)}
		return bytes.Equal(held.Value, given.Value) || held.Value == nil && isEmptyValue(given)
	})
	return s.setFields(r, values)
}

// create writes the record of the next generation of a region, a tenant or a namespace, if check allows it.
func (s *store) create(ctx context.Context, path record.Path, values fields, check func() error) error {
	above, key := path[:len(path)-1], path[len(path)-1]
	return s.write(ctx, func() (record.Record, error) {
		parent, err := s.find(above)
		if err != nil {
			return parent, err
		}
		if r, exists := s.Find(path); exists {
			return r, errcode.Exists.Errorf("%s already exists", strings.Replace(key, "/", " ", 1))
		}
		r, err := s.NewRecord(parent, key)
		r = s.setFields(r, values)
		// Fields that the caller leaves empty get a stamp just above a seed's: they override configured values, but
		// lose to whatever an admin set in a region that created the same thing concurrently.
		for name, f := range r.Fields {
			if isEmptyValue(f) && specsByName[name] == nil {
				r = r.With(name, f.Value, hlc.Stamp{Millis: seedMillis + 1})
			}
		}
		return r, cmp.Or(check(), err)
	})
}

func isEmptyValue(f record.Field) bool {
	value := string(f.Value)
	return value == "null" || value == `""` || value == "[]" || value == "0"
}

// fieldsUnder returns the fields that have a prefix and a value of type T, by the rest of their names.
func fieldsUnder[T any](r record.Record, prefix string) map[string]T {
	values := map[string]T{}
	for field := range r.Fields {
		if name, ok := strings.CutPrefix(field, prefix); ok {
			if value := record.Value[*T](r, field); value != nil {
				values[name] = *value
			}
		}
	}
	return values
}

// countsUnder returns the counts that have a prefix, by the rest of their names.
func countsUnder(r record.Record, prefix string) (counts map[string]int) {
	for name, count := range r.Counts {
		if rest, ok := strings.CutPrefix(name, prefix); ok {
			counts = record.WithEntry(counts, rest, count)
		}
	}
	return counts
}

// A FieldSet holds named JSON values of one kind, such as failure domains, in the record of a region or a namespace.
// Each value merges separately, and all are deleted with their owner. The catalog does not interpret them.
type FieldSet struct {
	store  *store
	owner  record.Path
	prefix string
}

// Values returns the set's values, or an error if its region or namespace does not exist.
func (s FieldSet) Values() (Values, error) {
	r, err := s.store.find(s.owner)
	return s.valuesIn(r), err
}

func (s FieldSet) valuesIn(r record.Record) Values { return fieldsUnder[json.RawMessage](r, s.prefix) }

// Set stores a value as JSON, or with nil removes it.
func (s FieldSet) Set(ctx context.Context, name string, value any) error {
	size := len(record.Marshal(value))
	if err := require(size <= maxValueBytes, "the value of %.200s has %d bytes: the limit is %d", name, size, maxValueBytes); err != nil {
		return err
	}
	return s.store.update(ctx, s.owner, func(r record.Record) (record.Record, error) {
		if value == nil && s.valuesIn(r)[name] == nil {
			return r, nil
		}
		r = s.store.setFields(r, fields{s.prefix + name: value})
		return r, require(value == nil || len(record.Marshal(s.valuesIn(r))) <= maxFieldSetBytes,
			"%s has no room for %.200s: the limit is %d bytes for all of its kind", subjectOf(r.Key), name, maxFieldSetBytes)
	})
}

func checkName(kind, name string) error { return errcode.Invalid.Wrap(names.Check(kind, name)) }

func checkStringList(what string, texts []string) error {
	return require(len(texts) <= maxListLength && !slices.ContainsFunc(texts, func(s string) bool { return len(s) > maxTextLength }),
		"too many %s, or too long: the limits are %d of them and %d bytes each", what, maxListLength, maxTextLength)
}

// sortedSet gives equal sets equal lists.
func sortedSet[T cmp.Ordered](list []T) []T {
	return slices.Compact(slices.Sorted(slices.Values(list)))
}

// shorten cuts a text to the length that a record may hold.
func shorten(text string) string {
	if len(text) <= maxTextLength {
		return text
	}
	return strings.ToValidUTF8(text[:maxTextLength], "") + "…"
}
