package admin

import (
	"errors"
	"net/http"
	"strconv"

	"github.com/geminga-mq/geminga/broker/internal/schema"
	"github.com/geminga-mq/geminga/broker/internal/stats"
	"github.com/geminga-mq/geminga/internal/names"
)

const schemasPath = v2 + "/schemas/{tenant}/{namespace}/{topic}"

// As in Pulsar, a topic need not exist to have a schema.
var schemaRoutes = []route{
	{get, schemasPath + "/schema", mayLookUp, onSchemas((*api).getLatestSchema)},
	{get, schemasPath + "/schema/{version}", mayLookUp, onSchemas((*api).getSchemaVersion)},
	{get, schemasPath + "/schemas", mayLookUp, onSchemas((*api).listSchemas)},
	{get, schemasPath + "/metadata", mayLookUp, onSchemas((*api).getSchemaLedgers)},
	{post, schemasPath + "/version", mayLookUp, withSchema((*api).findSchema)},
	{post, schemasPath + "/compatibility", mayLookUp, withSchema((*api).testSchema)},
	{post, schemasPath + "/schema", tenantAdmin, withSchema((*api).uploadSchema)},
	{del, schemasPath + "/schema", tenantAdmin, onSchemas((*api).deleteSchemas)},
}

func onSchemas(handle func(*api, *request, names.Topic) (any, error)) func(*api, *request) (any, error) {
	return func(a *api, r *request) (any, error) {
		name, _, err := a.servedTopic(r)
		if err != nil {
			return nil, err
		}
		result, err := handle(a, r, name)
		switch {
		case errors.Is(err, schema.ErrNotFound):
			err = statusErrorf(http.StatusNotFound, "%v", err)
		case errors.Is(err, schema.ErrIncompatible):
			err = statusErrorf(http.StatusConflict, "%v", err)
		case errors.Is(err, schema.ErrInvalid):
			err = statusErrorf(http.StatusUnprocessableEntity, "%v", err)
		}
		return result, err
	}
}

// withSchema is onSchemas for a request whose body is a schema.
func withSchema(handle func(*api, *request, names.Topic, schema.Schema) (any, error)) func(*api, *request) (any, error) {
	return onSchemas(func(a *api, r *request, name names.Topic) (any, error) {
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
		return handle(a, r, name, s)
	})
}

func schemaData(v schema.Version) jsonObject {
	if v.Schema.Properties == nil {
		v.Schema.Properties = map[string]string{}
	}
	return jsonObject{"version": v.Number, "type": v.Schema.Type.String(), "timestamp": v.Time, "data": v.Schema.Text(), "properties": v.Schema.Properties}
}

func (a *api) getLatestSchema(r *request, name names.Topic) (any, error) {
	v, err := a.Schemas.Latest(r.ctx, name)
	return schemaData(v), err
}

func (a *api) getSchemaVersion(r *request, name names.Topic) (any, error) {
	number, err := strconv.ParseInt(r.pathValues["version"], 10, 64)
	if err != nil {
		return nil, preconditionFailed("a schema version is a number, not %.100q", r.pathValues["version"])
	}
	v, err := a.Schemas.Get(r.ctx, name, number)
	return schemaData(v), err
}

func (a *api) listSchemas(r *request, name names.Topic) (any, error) {
	versions, err := a.Schemas.All(r.ctx, name)
	all := []jsonObject{}
	for _, v := range versions {
		all = append(all, schemaData(v))
	}
	return jsonObject{"getSchemaResponses": all}, err
}

func (a *api) getSchemaLedgers(r *request, name names.Topic) (any, error) {
	versions, err := a.Schemas.Index(r.ctx, name)
	if err == nil && len(versions) == 0 {
		err = statusErrorf(http.StatusNotFound, "topic %s has no schema", name)
	}
	if err != nil {
		return nil, err
	}
	var index []jsonObject
	for _, v := range versions {
		index = append(index, jsonObject{"ledgerId": v.Ledger, "entryId": 0, "version": v.Number})
	}
	return jsonObject{"info": index[len(index)-1], "index": index}, nil
}

func (a *api) findSchema(r *request, name names.Topic, s schema.Schema) (any, error) {
	number, err := a.Schemas.Find(r.ctx, name, s)
	return jsonObject{"version": number}, err
}

func (a *api) testSchema(r *request, name names.Topic, s schema.Schema) (any, error) {
	strategy, err := a.Schemas.Test(r.ctx, name, s)
	verdict := jsonObject{"compatibility": err == nil, "schemaCompatibilityStrategy": strategy}
	if errors.Is(err, schema.ErrIncompatible) {
		err = nil
	}
	return verdict, err
}

func (a *api) uploadSchema(r *request, name names.Topic, s schema.Schema) (any, error) {
	number, err := a.Schemas.Upload(r.ctx, name, s)
	return jsonObject{"version": jsonObject{"version": number}}, err
}

func (a *api) deleteSchemas(r *request, name names.Topic) (any, error) {
	number, err := a.Schemas.Delete(r.ctx, name, r.boolQuery("force"))
	return jsonObject{"version": number}, err
}

// addSchemaLedgers completes the statistics of a topic's log.
func (a *api) addSchemaLedgers(name names.Topic, log stats.Internal) stats.Internal {
	for _, v := range a.Schemas.Ledgers(name) {
		log.SchemaLedgers = append(log.SchemaLedgers, stats.Ledger{ID: v.Ledger, Entries: 1, Size: v.Size})
	}
	return log
}
