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
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"golang.org/x/text/encoding/ianaindex"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/dynamicpb"

	"github.com/geminga-mq/geminga/cmd/geminga/internal/cli"
	"github.com/geminga-mq/geminga/internal/protoschema"
)

// Schema is one version, as the admin API shows it.
type Schema struct {
	Type, Data string
	Properties map[string]string
}

// reader returns nil, a bool, an int64, a float64, a string, a []byte or a json.RawMessage.
type reader func(payload []byte) (any, error)

type Decoder struct {
	value reader
	key   reader // of a KeyValue that keeps its key in the message's
}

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

func (d *Decoder) Value(key, payload []byte) (any, error) {
	if payload == nil {
		payload = []byte{} // which is not null
	}
	if d.key != nil {
		pair, err := readPair(d.key, d.value, key, payload)
		return cell(pair), err
	}
	value, err := d.value(payload)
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
	_ = cli.EncodeJSON(&text, value, "") // all of those encode
	return strings.TrimSuffix(text.String(), "\n")
}

func readRaw(payload []byte) (any, error) { return Bytes(payload), nil }

func readerOf(s Schema, order binary.ByteOrder) (reader, error) {
	switch s.Type {
	case "STRING":
		return stringReader(s.Properties["__charset"])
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

// Times are written as SQLite's functions take them, in UTC.
const (
	timeLayout   = "15:04:05.000"
	microsLayout = "15:04:05.000000"
)

func instant(t time.Time, layout string) string { return t.UTC().Format(time.DateOnly + " " + layout) }
func day(days int64) string                     { return time.Unix(days*24*60*60, 0).UTC().Format(time.DateOnly) }

// widen returns the float64 that is written with the same digits, so that 0.1 stays 0.1.
func widen(f float32) float64 {
	wide, _ := strconv.ParseFloat(strconv.FormatFloat(float64(f), 'g', -1, 32), 64)
	return wide
}

func primitiveReader(s Schema, order binary.ByteOrder) (reader, error) {
	big := binary.BigEndian
	long := func(b []byte) int64 { return int64(big.Uint64(b)) }
	millis := func(b []byte) any { return instant(time.UnixMilli(long(b)), timeLayout) }
	primitive, fixed := map[string]struct {
		size int
		read func([]byte) any
	}{
		"BOOLEAN":         {1, func(b []byte) any { return b[0] != 0 }},
		"INT8":            {1, func(b []byte) any { return int64(int8(b[0])) }},
		"INT16":           {2, func(b []byte) any { return int64(int16(order.Uint16(b))) }},
		"INT32":           {4, func(b []byte) any { return int64(int32(order.Uint32(b))) }},
		"INT64":           {8, func(b []byte) any { return int64(order.Uint64(b)) }},
		"FLOAT":           {4, func(b []byte) any { return widen(math.Float32frombits(big.Uint32(b))) }},
		"DOUBLE":          {8, func(b []byte) any { return math.Float64frombits(big.Uint64(b)) }},
		"DATE":            {8, millis},
		"TIME":            {8, millis},
		"TIMESTAMP":       {8, millis},
		"INSTANT":         {12, func(b []byte) any { return instant(time.Unix(long(b), int64(big.Uint32(b[8:]))), microsLayout) }},
		"LOCAL_DATE":      {8, func(b []byte) any { return day(long(b)) }},
		"LOCAL_TIME":      {8, func(b []byte) any { return time.Unix(0, long(b)).UTC().Format(microsLayout) }},
		"LOCAL_DATE_TIME": {16, func(b []byte) any { return instant(time.Unix(long(b)*24*60*60, long(b[8:])), microsLayout) }},
	}[s.Type]
	if !fixed { // a PROTOBUF schema is Avro's picture of the message, without the numbers of its fields
		return readRaw, nil
	}
	return func(payload []byte) (any, error) {
		if len(payload) != primitive.size {
			return nil, fmt.Errorf("it has %d bytes, where %s has %d", len(payload), s.Type, primitive.size)
		}
		return primitive.read(payload), nil
	}, nil
}

func stringReader(charset string) (reader, error) {
	if charset == "" || charset == "UTF-8" {
		return readRaw, nil
	}
	encoding, err := ianaindex.IANA.Encoding(charset)
	if err != nil || encoding == nil {
		return nil, fmt.Errorf("the character set %.50q is not known", charset)
	}
	return func(payload []byte) (any, error) {
		text, err := encoding.NewDecoder().Bytes(payload)
		return Bytes(text), err
	}, nil
}

// protobufReader gives protobuf's own JSON, with the fields' names as they are declared and none left out.
func protobufReader(definition string) (reader, error) {
	s, err := protoschema.Parse([]byte(definition))
	if err != nil {
		return nil, err
	}
	found, _ := s.Files.FindDescriptorByName(s.Root)
	root, ok := found.(protoreflect.MessageDescriptor)
	if !ok {
		return nil, cmp.Or(s.Flaw, fmt.Errorf("it has no message %.200q", s.Root))
	}
	format := protojson.MarshalOptions{UseProtoNames: true, EmitUnpopulated: true, Resolver: dynamicpb.NewTypes(s.Files)}
	return func(payload []byte) (any, error) {
		message := dynamicpb.NewMessage(root)
		if err := proto.Unmarshal(payload, message); err != nil {
			return nil, err
		}
		text, err := format.Marshal(message)
		if err != nil {
			return nil, err
		}
		var compact bytes.Buffer // the library varies its spacing on purpose
		err = json.Compact(&compact, text)
		return json.RawMessage(compact.Bytes()), err
	}, nil
}
