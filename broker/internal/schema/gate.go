package schema

import (
	"encoding/binary"
	"fmt"
	"slices"

	"github.com/geminga-mq/geminga/geo"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/stored"
	"github.com/geminga-mq/geminga/internal/wire"
	"github.com/geminga-mq/geminga/storage"
)

// Gate keeps a topic's entries from reaching another region ahead of their schemas. Entries travel with a
// list of the versions that they need, and a region that lacks one refuses them and asks for it. The list
// names only what the sender has, so the wait always ends. Neither side keeps any state, or blocks.
//
//	needs: for each version, varint id | varint turns
type Gate struct {
	registry *Registry
	subject  names.Topic
}

// Gate returns the gate of a topic or a partition.
func (r *Registry) Gate(topic names.Topic) Gate { return Gate{r, subjectOf(topic)} }

// Outgoing replaces the numbers of this region with ids in entries that are about to leave it, and returns
// what they need. It looks at no entry of a topic that has no schema.
func (g Gate) Outgoing(entries []storage.Entry) (needs []byte) {
	rec, ok := g.registry.cached(g.subject)
	if !ok {
		return nil
	}
	current, ids := g.registry.viewOf(rec).current, map[int64]int64{}
	for i := range entries {
		e := &entries[i]
		if e.Kind != storage.Message {
			continue
		}
		number, ok := wire.SchemaVersion(e.Data)
		if !ok {
			continue
		}
		id, met := ids[number]
		if !met {
			v, found := current.byNumber(number)
			id = number
			switch {
			case found:
				id = v.id()
			case number < rawVersion:
				id = lostVersion
			}
			ids[number] = id
			if found && v.live() {
				needs = binary.AppendUvarint(binary.AppendUvarint(needs, uint64(id)), v.Revision)
			}
		}
		if id != number {
			e.Data = wire.WithSchemaVersion(e.Data, id)
		}
	}
	return needs
}

// Incoming returns an error while this region lacks something that entries need, and reminds their sender of it.
func (g Gate) Incoming(from geo.Address, needs []byte) error {
	rec, _ := g.registry.cached(g.subject)
	rec.topic = g.subject
	current := g.registry.viewOf(rec).current
	for len(needs) > 0 {
		fields := stored.Read(needs)
		id, revision := int64(fields.Uint()), fields.Uint()
		needs = fields.Rest()
		if fields.Err() != nil {
			return fmt.Errorf("the list of their schemas is damaged: %w", fields.Err())
		}
		if !slices.ContainsFunc(current, func(v version) bool { return v.id() == id && v.Revision >= revision }) {
			g.registry.Links.Send(from, syncRequestService, []byte(g.subject.String()))
			return fmt.Errorf("it is waiting for schema version %d", id)
		}
	}
	return nil
}
