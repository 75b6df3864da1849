package admin

import (
	"cmp"
	"strconv"

	"github.com/geminga-mq/geminga/broker/internal/ops"
	"github.com/geminga-mq/geminga/broker/internal/schema"
	"github.com/geminga-mq/geminga/internal/errcode"
)

// schemaHandlers serve a topic's schemas. As in Pulsar, a topic need not exist to have one.
type schemaHandlers struct{ *services }

func (h *schemaHandlers) routes() []route {
	const path = v2 + "/schemas/{tenant}/{namespace}/{topic}"
	served := h.findTopic
	return []route{
		on(get+path+"/schema", mayLookUp, with(served, h.getLatestSchema), askedBeforeLookup),
		on(get+path+"/schema/{version}", mayLookUp, with(served, h.getSchemaVersion), askedBeforeLookup),
		on(get+path+"/schemas", mayLookUp, with(served, h.listSchemas), askedBeforeLookup),
		on(get+path+"/metadata", mayLookUp, with(served, h.getSchemaLedgers), askedBeforeLookup),
		on(post+path+"/version", mayLookUp, h.withSchema(h.findSchema), notAudited, allowedWhenFull),
		on(post+path+"/compatibility", mayLookUp, h.withSchema(h.testSchema), notAudited, allowedWhenFull),
		on(post+path+"/schema", tenantAdmin, h.withSchema(h.uploadSchema), notAudited),
		on(del+path+"/schema", tenantAdmin, with(served, h.deleteSchemas), auditedForTopic),
	}
}

func (h *schemaHandlers) withSchema(handle func(*request, ops.Topic, schema.Schema) (any, error)) handler {
	return with(h.findTopic, func(r *request, t ops.Topic) (any, error) {
		var body struct {
			Type, Schema string
			Properties   map[string]string
		}
		if err := r.decode(&body, `{"type": "STRING", "schema": "", "properties": {}}`); err != nil {
			return nil, err
		}
		s, err := schema.FromText(body.Type, body.Schema, body.Properties)
		if err != nil {
			return nil, err
		}
		return handle(r, t, s)
	})
}

func schemaData(v schema.Version) jsonObject {
	return jsonObject{"version": v.Number, "type": v.Schema.Type.String(), "timestamp": v.Time, "data": v.Schema.Text(), "properties": nonNilMap(v.Schema.Properties)}
}

func (h *schemaHandlers) getLatestSchema(r *request, t ops.Topic) (any, error) {
	v, err := h.Schemas.Latest(r.ctx, t.Name)
	return schemaData(v), err
}

func (h *schemaHandlers) getSchemaVersion(r *request, t ops.Topic) (any, error) {
	number, err := strconv.ParseInt(r.pathValues["version"], 10, 64)
	if err != nil {
		return nil, errcode.Invalid.Errorf("a schema version is a number, not %.100q", r.pathValues["version"])
	}
	v, err := h.Schemas.Counted(r.ctx, t.Name, number)
	return schemaData(v), err
}

func (h *schemaHandlers) listSchemas(r *request, t ops.Topic) (any, error) {
	versions, err := h.Schemas.All(r.ctx, t.Name)
	return jsonObject{"getSchemaResponses": listOf(versions, schemaData)}, err
}

func (h *schemaHandlers) getSchemaLedgers(r *request, t ops.Topic) (any, error) {
	versions, err := h.Schemas.Index(r.ctx, t.Name)
	if err != nil || len(versions) == 0 {
		return nil, cmp.Or(err, errcode.NotFound.Errorf("topic %s has no schema", t.Name))
	}
	var index []jsonObject
	for _, v := range versions {
		index = append(index, jsonObject{"ledgerId": v.Ledger, "entryId": 0, "version": v.Number})
	}
	return jsonObject{"info": index[len(index)-1], "index": index}, nil
}

func (h *schemaHandlers) findSchema(r *request, t ops.Topic, s schema.Schema) (any, error) {
	number, err := h.Schemas.Find(r.ctx, t.Name, s)
	return jsonObject{"version": number}, err
}

func (h *schemaHandlers) testSchema(r *request, t ops.Topic, s schema.Schema) (any, error) {
	strategy, err := h.Schemas.Test(r.ctx, t.Name, s)
	return jsonObject{"compatibility": err == nil, "schemaCompatibilityStrategy": strategy}, errcode.Ignore(errcode.IncompatibleSchema, err)
}

func (h *schemaHandlers) uploadSchema(r *request, t ops.Topic, s schema.Schema) (any, error) {
	number, err := h.Schemas.Upload(r.ctx, t.Name, s)
	return jsonObject{"version": jsonObject{"version": number}}, err
}

func (h *schemaHandlers) deleteSchemas(r *request, t ops.Topic) (any, error) {
	number, err := h.Schemas.Delete(r.ctx, t.Name, r.boolQuery("force"))
	return jsonObject{"version": number}, err
}
