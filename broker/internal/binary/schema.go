package binary

import (
	"context"
	"encoding/binary"
	"errors"
	"maps"
	"slices"

	"github.com/geminga-mq/geminga/broker/internal/schema"
	"github.com/geminga-mq/geminga/broker/internal/topic"
	"github.com/geminga-mq/geminga/internal/wire/pb"
)

// GET_SCHEMA, GET_OR_CREATE_SCHEMA, and the schemas in PRODUCER and SUBSCRIBE. A version is 8 bytes.

func schemaOf(given *pb.Schema) schema.Schema {
	s := schema.Schema{
		Type: schema.Type(given.GetType()), Name: given.GetName(), Data: given.GetData(),
		Properties: map[string]string{},
	}
	for _, property := range given.GetProperties() {
		s.Properties[property.GetKey()] = property.GetValue()
	}
	return s
}

func encodeVersion(version int64) []byte { return binary.BigEndian.AppendUint64(nil, uint64(version)) }

func schemaRefusal(err error) error {
	switch {
	case errors.Is(err, schema.ErrInvalid), errors.Is(err, schema.ErrIncompatible):
		return &protocolError{pb.Code_INCOMPATIBLE_SCHEMA, err.Error()}
	case errors.Is(err, schema.ErrNotFound):
		return &protocolError{pb.Code_TOPIC_NOT_FOUND, err.Error()}
	}
	return err
}

// admitProducerSchema returns the version for a producer's messages. With no schema that is empty but
// not nil: the Java client reads it whether or not it is there.
func (c *conn) admitProducerSchema(ctx context.Context, t *topic.Topic, given *pb.Schema) ([]byte, error) {
	version, err := c.server.options.Topics.AdmitProducerSchema(ctx, t, schemaOf(given))
	if given == nil {
		return []byte{}, schemaRefusal(err)
	}
	return encodeVersion(version), schemaRefusal(err)
}

func (c *conn) admitConsumerSchema(ctx context.Context, t *topic.Topic, given *pb.Schema) error {
	if given == nil {
		return nil
	}
	return schemaRefusal(c.server.options.Topics.AdmitConsumerSchema(ctx, t, schemaOf(given)))
}

// errorReplierAs returns a function that answers a request with an error in the command's own kind of response.
func (c *conn) errorReplierAs(reply pb.Kind, request uint64) func(error) {
	return func(err error) {
		c.out.send(reply, &pb.Failure{Request: &request, Code: codeOf(schemaRefusal(err)), Reason: new(err.Error())})
	}
}

func (c *conn) declareSchema(command *pb.DeclareSchema) {
	const reply = pb.Kind_GET_OR_CREATE_SCHEMA_RESPONSE
	request, given := command.GetRequest(), command.GetSchema()
	// This is how a typed producer announces a message that it has encoded itself. That names no version,
	// and so a consumer reads it with its own schema.
	if schema.Type(given.GetType()) == schema.None {
		given = nil
	}
	c.runAsync(mayProduce(command.GetTopic()), c.errorReplierAs(reply, request), func(ctx context.Context) error {
		t, err := c.openTopic(ctx, command.GetTopic(), false)
		if err != nil {
			return err
		}
		version, err := c.admitProducerSchema(ctx, t, given)
		if err == nil {
			c.out.send(reply, &pb.SchemaDeclared{Request: &request, SchemaVersion: version})
		}
		return err
	})
}

// getSchema is answered by any node, since clients ask whichever they have at hand.
func (c *conn) getSchema(command *pb.GetSchema) {
	const reply = pb.Kind_GET_SCHEMA_RESPONSE
	request := command.GetRequest()
	c.runAsync(mayLookUp(command.GetTopic()), c.errorReplierAs(reply, request), func(ctx context.Context) error {
		name, err := parseTopic(command.GetTopic())
		if err != nil {
			return err
		}
		var v schema.Version
		switch topics, asked := c.server.options.Topics, command.SchemaVersion; {
		case asked == nil:
			v, err = topics.SchemaForClient(ctx, name, nil)
		case len(asked) == 8:
			v, err = topics.SchemaForClient(ctx, name, new(int64(binary.BigEndian.Uint64(asked))))
		default:
			err = &protocolError{pb.Code_INCOMPATIBLE_SCHEMA, "a schema version has 8 bytes"}
		}
		if err != nil {
			return err
		}
		found := &pb.Schema{Name: &v.Schema.Name, Type: new(int32(v.Schema.Type)), Data: append([]byte{}, v.Schema.Data...)}
		for _, key := range slices.Sorted(maps.Keys(v.Schema.Properties)) {
			found.Properties = append(found.Properties, &pb.Property{Key: &key, Value: new(v.Schema.Properties[key])})
		}
		c.out.send(reply, &pb.SchemaFound{Request: &request, Schema: found, SchemaVersion: encodeVersion(v.Number)})
		return nil
	})
}
