// Package decode turns a payload into an SQL value, by its schema: a primitive into a number or a text, and
// anything with parts into the text of JSON.
package decode

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"strings"
	"unicode/utf8"
)

// Schema is one version, as the admin API shows it.
type Schema struct {
	Type, Data string
	Properties map[string]string
}

// reader returns nil, a bool, an int64, a float64, a string, a []byte or a json.RawMessage.
type reader func(payload []byte) (any, error)

// Decoder reads the messages of one schema.
type Decoder struct {
	value reader
	key   reader // of a KeyValue that keeps its key in the message's
}

// Raw is the decoder of messages that have no schema.
func Raw() *Decoder { return &Decoder{value: readRaw} }

// Failing returns a decoder that reads no value.
func Failing(why error) *Decoder {
	return &Decoder{value: func([]byte) (any, error) { return nil, why }}
}

// New returns the decoder of a schema, or a failing one if that cannot be used.
func New(s Schema, littleEndian bool) *Decoder {
	var order binary.ByteOrder = binary.BigEndian
	if littleEndian {
		order = binary.LittleEndian
	}
	d := new(Decoder)
	var err error
	if s.Type == "KEY_VALUE" && s.Properties["kv.encoding.type"] == "SEPARATED" {
		d.key, d.value, err = keyValueReaders(s, order)
	} else {
		d.value, err = readerOf(s, order)
	}
	if err != nil {
		return Failing(fmt.Errorf("its schema cannot be used: %w", err))
	}
	return d
}

// Value decodes a message's payload.
func (d *Decoder) Value(key, payload []byte) (any, error) {
	if payload == nil {
		payload = []byte{} // which is not null
	}
	var value any
	var err error
	if d.key != nil {
		value, err = readPair(d.key, d.value, key, payload)
	} else {
		value, err = d.value(payload)
	}
	return cell(value), err
}

// Key decodes a message's key, if its schema says how.
func (d *Decoder) Key(key []byte) any {
	if key == nil {
		return nil
	}
	if d.key != nil {
		if value, err := d.key(key); err == nil {
			return cell(value)
		}
	}
	return Bytes(key)
}

func cell(value any) any {
	if text, ok := value.(json.RawMessage); ok {
		return string(text)
	}
	return value
}

// Bytes returns a string if the bytes are UTF-8 with no NUL, at which SQL's functions would stop, and else a copy.
func Bytes(payload []byte) any {
	if utf8.Valid(payload) && bytes.IndexByte(payload, 0) < 0 {
		return string(payload)
	}
	return bytes.Clone(payload)
}

// JSON returns the text of a value that a reader may return, or of a map of strings.
func JSON(value any) string {
	if number, ok := value.(float64); ok && (math.IsNaN(number) || math.IsInf(number, 0)) {
		return "null"
	}
	var text strings.Builder
	encoder := json.NewEncoder(&text)
	encoder.SetEscapeHTML(false)
	_ = encoder.Encode(value) // all of those encode
	return strings.TrimSuffix(text.String(), "\n")
}

func readRaw(payload []byte) (any, error) { return Bytes(payload), nil }

func readerOf(s Schema, order binary.ByteOrder) (reader, error) {
	switch s.Type {
	case "AVRO":
		return avroReader(s.Data)
	case "PROTOBUF_NATIVE":
		return protobufReader(s.Data)
	case "KEY_VALUE":
		key, value, err := keyValueReaders(s, order)
		return func(payload []byte) (any, error) { return readInline(key, value, payload) }, err
	case "JSON":
		return func(payload []byte) (any, error) {
			if !json.Valid(payload) || !utf8.Valid(payload) {
				return nil, errors.New("it is not JSON")
			}
			return json.RawMessage(payload), nil
		}, nil
	}
	return primitiveReader(s, order)
}

// keyValueReaders returns the readers of a KeyValue's key and value.
func keyValueReaders(s Schema, order binary.ByteOrder) (key, value reader, err error) {
	var data map[string]json.RawMessage
	if err := json.Unmarshal([]byte(s.Data), &data); err != nil {
		return nil, nil, err
	}
	half := func(which string) (reader, error) {
		inner := Schema{Type: s.Properties[which+".schema.type"], Data: string(data[which])}
		_ = json.Unmarshal([]byte(s.Properties[which+".schema.properties"]), &inner.Properties) // most have none
		return readerOf(inner, order)
	}
	key, keyErr := half("key")
	value, err = half("value")
	return key, value, cmp.Or(keyErr, err)
}

// readInline reads a key and a value that each follow their size, which is -1 for null.
func readInline(key, value reader, payload []byte) (any, error) {
	var parts [2][]byte
	for i := range parts {
		if len(payload) < 4 || int(int32(binary.BigEndian.Uint32(payload))) > len(payload)-4 {
			return nil, errors.New("it is too short for a key and a value")
		}
		size := int32(binary.BigEndian.Uint32(payload))
		payload = payload[4:]
		if size >= 0 {
			parts[i], payload = payload[:size], payload[size:]
		}
	}
	return readPair(key, value, parts[0], parts[1])
}

func readPair(readKey, readValue reader, key, value []byte) (any, error) {
	var k, v any
	var keyErr, valueErr error
	if key != nil {
		k, keyErr = readKey(key)
	}
	if value != nil {
		v, valueErr = readValue(value)
	}
	return json.RawMessage(`{"key":` + JSON(k) + `,"value":` + JSON(v) + `}`), cmp.Or(keyErr, valueErr)
}
