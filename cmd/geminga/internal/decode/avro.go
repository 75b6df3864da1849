package decode

import (
	"encoding/json"
	"errors"
	"fmt"
	"math/big"
	"strings"
	"time"

	"github.com/hamba/avro/v2"

	"github.com/geminga-mq/geminga/internal/avroschema"
)

// A few bytes can claim a list of any length, or nest a type in itself for ever.
const (
	maxAvroDepth = 200
	maxAvroText  = 64 << 20
	maxDecimal   = 1000 // bytes, and digits after the point
)

// avroWalk writes a value as plain JSON, in the order of its fields and with no wrapper around a union's
// branch. The library's generic decoding does neither, and has no bounds.
type avroWalk struct {
	*avro.Reader
	definition string
	size       int // of the payload
	text       []byte
}

func avroReader(definition string) (reader, error) {
	schema, err := avroschema.Parse([]byte(definition))
	return func(payload []byte) (any, error) {
		w := avroWalk{Reader: avro.NewReader(nil, 0).Reset(payload), definition: definition, size: len(payload)}
		w.value(schema, 0)
		if w.Error != nil {
			return nil, fmt.Errorf("it does not fit its Avro schema: %w", w.Error)
		}
		w.Read(make([]byte, 1))
		if w.Error == nil {
			return nil, errors.New("it is longer than its Avro schema says")
		}
		return json.RawMessage(w.text), nil
	}, err
}

func (w *avroWalk) put(text string) { w.text = append(w.text, text...) }

func (w *avroWalk) fail(why string) {
	if w.Error == nil {
		w.Error = errors.New(why)
	}
}

// name returns a field's or a symbol's as its definition spells it.
func (w *avroWalk) name(parsed string) string {
	if !strings.Contains(parsed, "_x") || strings.Contains(w.definition, `"`+parsed+`"`) {
		return JSON(parsed)
	}
	return JSON(avroschema.Unescape(parsed))
}

func (w *avroWalk) value(schema avro.Schema, depth int) {
	if depth > maxAvroDepth || len(w.text) > maxAvroText {
		w.fail("it is too deep or too large")
	}
	if w.Error != nil {
		return
	}
	switch s := schema.(type) {
	case *avro.RefSchema:
		w.value(s.Schema(), depth+1)
	case *avro.UnionSchema:
		if i, ok := w.choice(len(s.Types())); ok {
			w.value(s.Types()[i], depth+1)
		}
	case *avro.EnumSchema:
		if i, ok := w.choice(len(s.Symbols())); ok {
			w.put(w.name(s.Symbols()[i]))
		}
	case *avro.RecordSchema:
		w.put("{")
		for i, field := range s.Fields() {
			if i > 0 {
				w.put(",")
			}
			w.put(w.name(field.Name()) + ":")
			w.value(field.Type(), depth+1)
		}
		w.put("}")
	case *avro.ArraySchema:
		w.blocks("[", "]", func() { w.value(s.Items(), depth+1) })
	case *avro.MapSchema:
		w.blocks("{", "}", func() {
			w.put(JSON(string(w.bytes(w.ReadLong()))) + ":")
			w.value(s.Values(), depth+1)
		})
	default:
		w.put(JSON(w.scalar(schema)))
	}
}

func (w *avroWalk) choice(among int) (index int64, ok bool) {
	index = w.ReadLong()
	if index < 0 || index >= int64(among) {
		w.fail("it names a branch or a symbol that there is not")
	}
	return index, w.Error == nil
}

func (w *avroWalk) blocks(open, end string, item func()) {
	w.put(open)
	for separator := ""; w.Error == nil; {
		count, _ := w.ReadBlockHeader()
		if count == 0 {
			break
		}
		for ; count > 0 && w.Error == nil; count-- {
			w.put(separator)
			item()
			separator = ","
		}
	}
	w.put(end)
}

func (w *avroWalk) bytes(size int64) []byte {
	if size < 0 || size > int64(w.size) {
		w.fail("a length is out of range")
		return nil
	}
	data := make([]byte, size)
	w.Read(data)
	return data
}

func (w *avroWalk) scalar(schema avro.Schema) any {
	var logical avro.LogicalSchema
	if s, ok := schema.(avro.LogicalTypeSchema); ok {
		logical = s.Logical()
	}
	switch schema.Type() {
	case avro.Boolean:
		return w.ReadBool()
	case avro.Int, avro.Long:
		return avroNumber(w.ReadLong(), logical)
	case avro.Float:
		return widen(w.ReadFloat())
	case avro.Double:
		return w.ReadDouble()
	case avro.String:
		return string(w.bytes(w.ReadLong()))
	case avro.Bytes:
		return avroBytes(w.bytes(w.ReadLong()), logical)
	case avro.Fixed:
		return avroBytes(w.bytes(int64(schema.(*avro.FixedSchema).Size())), logical)
	default:
		return nil
	}
}

func avroNumber(n int64, logical avro.LogicalSchema) any {
	if logical == nil {
		return n
	}
	switch logical.Type() {
	case avro.Date:
		return day(n)
	case avro.TimeMillis:
		return time.UnixMilli(n).UTC().Format(timeLayout)
	case avro.TimeMicros:
		return time.UnixMicro(n).UTC().Format(microsLayout)
	case avro.TimestampMillis, avro.LocalTimestampMillis:
		return instant(time.UnixMilli(n), timeLayout)
	case avro.TimestampMicros, avro.LocalTimestampMicros:
		return instant(time.UnixMicro(n), microsLayout)
	default:
		return n
	}
}

func avroBytes(data []byte, logical avro.LogicalSchema) any {
	decimal, ok := logical.(*avro.DecimalLogicalSchema)
	if !ok || len(data) > maxDecimal || decimal.Scale() > maxDecimal {
		return data
	}
	unscaled := new(big.Int).SetBytes(data)
	if len(data) > 0 && data[0] >= 0x80 { // two's complement
		unscaled.Sub(unscaled, new(big.Int).Lsh(big.NewInt(1), uint(8*len(data))))
	}
	unit := new(big.Int).Exp(big.NewInt(10), big.NewInt(int64(decimal.Scale())), nil)
	return json.RawMessage(new(big.Rat).SetFrac(unscaled, unit).FloatString(decimal.Scale()))
}
