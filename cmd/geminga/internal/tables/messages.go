package tables

import (
	"context"
	"encoding/base64"
	"encoding/binary"
	"fmt"
	"maps"
	"net/http"

	"github.com/geminga-mq/geminga/cmd/geminga/internal/decode"
	"github.com/geminga-mq/geminga/cmd/geminga/internal/nodeclient"
	"github.com/geminga-mq/geminga/internal/names"
)

// rawVersion is what a replicated topic calls the absence of a schema.
const rawVersion = 1 << 51

func (s *scan) messages(ctx context.Context, add func(row ...any) error) error {
	decoders, undecoded := map[int64]*decode.Decoder{rawVersion: decode.Raw()}, 0
	err := s.each(ctx, func(m *message) (err error) {
		decoder := decoders[rawVersion]
		var version, partition, value, problem any
		if len(m.header.SchemaVersion) == 8 {
			number := int64(binary.BigEndian.Uint64(m.header.SchemaVersion))
			if decoders[number] == nil {
				decoders[number], err = s.decoder(ctx, number)
				if err != nil {
					return err
				}
			}
			version, decoder = number, decoders[number]
		}
		if m.partition >= 0 {
			partition = m.partition
		}
		key := m.Key
		if m.KeyIsBase64 && key != nil {
			if key, err = base64.StdEncoding.DecodeString(string(key)); err != nil {
				key = m.Key
			}
		}
		if m.problem == nil && !m.Null {
			value, m.problem = decoder.Value(key, m.Payload)
			if m.problem != nil {
				value = decode.Bytes(m.Payload)
			}
		}
		if m.problem != nil {
			problem, undecoded = m.problem.Error(), undecoded+1
		}
		return add(m.id, timeOf(m.header.PublishTime), decoder.Key(key), m.origin, decode.JSON(maps.Collect(m.Properties())), value,
			partition, string(m.header.Producer), timeOf(m.EventTime), version, problem)
	})
	if err == nil && undecoded > 0 {
		s.region.Notice(fmt.Sprintf("Messages of %s that could not be decoded: %d. The column error says why.", s.topic, undecoded))
	}
	return err
}

// decoder fails only if the region does not answer. A schema that is gone or cannot be used fails each value instead.
func (s *scan) decoder(ctx context.Context, version int64) (*decode.Decoder, error) {
	topic, _ := s.topic.Partition()
	var schema decode.Schema
	err := s.region.Node.Get(ctx, fmt.Sprintf("admin/v2/schemas/%s/%s/schema/%d", topic.Namespace.Path(), names.Escape(topic.Local), version), &schema)
	if nodeclient.RefusedWith(err, http.StatusNotFound) {
		return decode.Failing(fmt.Errorf("the topic has no schema of version %d", version)), nil
	} else if err != nil {
		return nil, err
	}
	return decode.New(schema, s.region.LittleEndian), nil
}
