package topic

import (
	"context"

	"github.com/geminga-mq/geminga/broker/internal/events"
	"github.com/geminga-mq/geminga/broker/internal/schema"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/storage"
)

// Schemas returns the region's schemas. Its errors, and those of the two methods below, are package schema's.
func (r *Registry) Schemas() *schema.Registry { return r.schemas }

func (r *Registry) openSchemas(ctx context.Context, o Options) (err error) {
	r.schemas, err = schema.Open(ctx, schema.Options{
		Node: o.Node, Storage: o.Storage, Catalog: o.Catalog, Links: o.Links, Memory: o.Memory.Metadata, Logger: o.Logger,
		Rules: func(ctx context.Context, name names.Topic) (schema.Rules, error) {
			if err := r.checkServed(ctx, name); err != nil {
				return schema.Rules{}, err
			}
			own, err := r.events.Read(ctx, name)
			return r.schemaRules(name, own), err
		},
	})
	return err
}

func (r *Registry) schemaRules(name names.Topic, own events.TopicPolicies) schema.Rules {
	p, isolation := own.Policies().Or(r.catalog.Defaults.Inherited(name.Namespace)), r.catalog.Isolation.Of(name.Namespace)
	return schema.Rules{
		Strategy: p.Strategy(), AutoUpdate: valueOf(p.AutoUpdateSchema), Required: valueOf(p.SchemaRequired),
		Peers:     r.peersOf(name, own),
		Placement: storage.Placement{AckQuorum: valueOf(p.Persistence).AckQuorum, Bookies: isolation.Bookies, Policy: isolation.Policy},
	}
}

// takesSchemas reports whether clients may give the topic a schema.
func (t *Topic) takesSchemas() bool {
	rules := t.rules.Load()
	return !rules.system && rules.readOnly == ""
}

// AdmitProducerSchema returns the version that a producer is to put into its messages.
func (r *Registry) AdmitProducerSchema(ctx context.Context, t *Topic, s schema.Schema) (int64, error) {
	if !t.takesSchemas() {
		t.mu.Lock()
		defer t.mu.Unlock()
		return 0, t.checkProducersAllowed()
	}
	return r.schemas.AdmitProducer(ctx, t.name, s, r.schemaRules(t.name, r.events.Cached(t.name)))
}

// AdmitConsumerSchema returns why a consumer could not read the topic.
func (r *Registry) AdmitConsumerSchema(ctx context.Context, t *Topic, s schema.Schema) error {
	_, hasMessages := t.log.WithTrimmedSurvivors().LastMessage()
	t.mu.Lock()
	unused := t.takesSchemas() && !hasMessages && len(t.producers)+t.consumers() == 0
	t.mu.Unlock()
	return r.schemas.AdmitConsumer(ctx, t.name, s, r.schemaRules(t.name, r.events.Cached(t.name)), unused)
}

// dropSchemas is for a topic that is deleted in this region alone. A partition has none of its own.
func (r *Registry) dropSchemas(ctx context.Context, name names.Topic) error {
	if _, index := name.Partition(); index >= 0 || !name.Persistent {
		return nil
	}
	return r.schemas.Drop(ctx, name)
}

// renewSchemaVersions has producers attach again when their topic becomes replicated. They then learn versions
// that hold in every region, so what they have unsent when they move to another still decodes.
func (r *Registry) renewSchemaVersions(t *Topic, before *rules) {
	if len(before.peers) == 0 && len(t.rules.Load().peers) > 0 && len(r.schemas.Ledgers(t.name)) > 0 {
		t.evictProducers()
	}
}
