package binary

import (
	"context"
	"encoding/binary"
	"maps"
	"slices"

	"github.com/geminga-mq/geminga/broker/internal/schema"
	"github.com/geminga-mq/geminga/broker/internal/topic"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/wire/pb"
)

// GET_SCHEMA, GET_OR_CREATE_SCHEMA, and the schemas in PRODUCER and SUBSCRIBE. A version is 8 bytes.

func schemaOf(given *pb.Schema) schema.Schema {
	return schema.Schema{
		Type: schema.Type(given.GetType()), Name: given.GetName(), Data: given.GetData(), Properties: propertyMap(given.GetProperties()),
	}
}

func encodeVersion(version int64) []byte { return binary.BigEndian.AppendUint64(nil, uint64(version)) }

// admitProducerSchema returns the version for a producer's messages. With no schema that is empty but
// not nil: the Java client reads it whether or not it is there.
func (c *clientContext) admitProducerSchema(ctx context.Context, t *topic.Topic, given *pb.Schema) ([]byte, error) {
	version, err := c.server.options.Topics.AdmitProducerSchema(ctx, t, schemaOf(given))
	if given == nil {
		return []byte{}, err
	}
	return encodeVersion(version), err
}

func (c *clientContext) declareSchema(command *pb.DeclareSchema) {
	const reply = pb.Kind_GET_OR_CREATE_SCHEMA_RESPONSE
	request, given := command.GetRequest(), command.GetSchema()
	// This is how a typed producer announces a message that it has encoded itself. That names no version,
	// and so a consumer reads it with its own schema.
	if schema.Type(given.GetType()) == schema.None {
		given = nil
	}
	permission := mayProduce(command.GetTopic())
	c.requests.run(permission, c.conn.errorReplier(reply, request), func(ctx context.Context) error {
		t, err := c.openTopic(ctx, permission.topic, false)
		if err != nil {
			return err
		}
		version, err := c.admitProducerSchema(ctx, t, given)
		if err == nil {
			c.conn.out.send(reply, &pb.SchemaDeclared{Request: &request, SchemaVersion: version})
		}
		return err
	})
}

// getSchema is answered by any node, since clients ask whichever they have at hand.
func (c *clientContext) getSchema(command *pb.GetSchema) {
	const reply = pb.Kind_GET_SCHEMA_RESPONSE
	request := command.GetRequest()
	permission := mayLookUp(command.GetTopic())
	c.requests.run(permission, c.conn.errorReplier(reply, request), func(ctx context.Context) error {
		var version *int64 // the latest
		if asked := command.SchemaVersion; len(asked) == 8 {
			version = new(int64(binary.BigEndian.Uint64(asked)))
		} else if asked != nil {
			return errcode.IncompatibleSchema.Errorf("a schema version has 8 bytes")
		}
		v, err := c.server.options.Lookup.Schema(ctx, permission.topic, version)
		if err != nil {
			return err
		}
		found := &pb.Schema{Name: &v.Schema.Name, Type: new(int32(v.Schema.Type)), Data: append([]byte{}, v.Schema.Data...)}
		for _, key := range slices.Sorted(maps.Keys(v.Schema.Properties)) {
			found.Properties = append(found.Properties, &pb.Property{Key: &key, Value: new(v.Schema.Properties[key])})
		}
		c.conn.out.send(reply, &pb.SchemaFound{Request: &request, Schema: found, SchemaVersion: encodeVersion(v.Number)})
		return nil
	})
}
