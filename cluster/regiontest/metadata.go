package regiontest

import (
	"bytes"
	"testing"

	"github.com/geminga-mq/geminga/cluster"
)

// Metadata lets a test change a region's records behind the back of their owner.
type Metadata struct {
	t     testing.TB
	store *cluster.Store
}

// MetadataOf returns that of a node's region.
func MetadataOf(t testing.TB, node *cluster.Node) Metadata { return Metadata{t, node.Store()} }

// Replace changes the first place where a record has some text.
func (m Metadata) Replace(key, text, with string) {
	m.t.Helper()
	record, err := m.store.Get(m.t.Context(), key)
	if err == nil {
		record.Value = bytes.Replace(record.Value, []byte(text), []byte(with), 1)
		_, err = m.store.Commit(m.t.Context(), cluster.Change{Puts: []cluster.Record{record}})
	}
	if err != nil {
		m.t.Fatal(err)
	}
}
