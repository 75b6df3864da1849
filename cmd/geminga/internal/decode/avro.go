package decode

import (
	"encoding/json"
	"errors"
	"fmt"
	"math/big"
	"time"

	"github.com/hamba/avro/v2"

	"github.com/geminga-mq/geminga/internal/avroschema"
)

// A few bytes can claim a list of any length, or nest a type in itself for ever.
const (
	maxAvroDepth = 999 // SQLite reads no deeper JSON
	maxAvroText  = 64 << 20
	maxDecimal   = 1000 // bytes, and digits after the point
)

// avroWalk writes a value as plain JSON, in the order of its fields and with no wrapper around a union's
// branch. The library's generic decoding does neither, and has no bounds.
type avroWalk struct {
	*avro.Reader
	size int // of the payload
	text []byte
}

func avroReader(definition string) (reader, error) {
	schema, err := avroschema.Parse([]byte(definition))
	return func(payload []byte) (any, error) {
		w := avroWalk{Reader: avro.NewReader(nil, 0).Reset(payload), size: len(payload)}
		w.value(schema.Type, 0)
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

func (w *avroWalk) value(t *avroschema.Type, depth int) {
	if depth > maxAvroDepth || len(w.text) > maxAvroText {
		w.fail("it is too deep or too large")
	}
	if w.Error != nil {
		return
	}
	switch t.Kind {
	case avroschema.Union:
		if i, ok := w.choice(len(t.Branches)); ok {
			w.value(t.Branches[i], depth+1)
		}
	case avroschema.Enum:
		if i, ok := w.choice(len(t.Symbols)); ok {
			w.put(JSON(t.Symbols[i]))
		}
	case avroschema.Record:
		w.put("{")
		for i, field := range t.Fields {
			if i > 0 {
				w.put(",")
			}
			w.put(JSON(field.Name) + ":")
			w.value(field.Type, depth+1)
		}
		w.put("}")
	case avroschema.Array:
		w.blocks("[", "]", func() { w.value(t.Element, depth+1) })
	case avroschema.Map:
		w.blocks("{", "}", func() {
			w.put(JSON(string(w.bytes(w.ReadLong()))) + ":")
			w.value(t.Element, depth+1)
		})
	default:
		w.put(JSON(w.scalar(t)))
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

func (w *avroWalk) scalar(t *avroschema.Type) any {
	switch t.Kind {
	case avroschema.Boolean:
		return w.ReadBool()
	case avroschema.Int, avroschema.Long:
		return avroNumber(w.ReadLong(), t)
	case avroschema.Float:
		return widen(w.ReadFloat())
	case avroschema.Double:
		return w.ReadDouble()
	case avroschema.String:
		return string(w.bytes(w.ReadLong()))
	case avroschema.Bytes:
		return avroBytes(w.bytes(w.ReadLong()), t)
	case avroschema.Fixed:
		return avroBytes(w.bytes(t.Size), t)
	default:
		return nil
	}
}

func avroNumber(n int64, t *avroschema.Type) any {
	switch string(t.Kind) + " " + t.LogicalType() {
	case "int date":
		return day(n)
	case "int time-millis":
		return time.UnixMilli(n).UTC().Format(timeLayout)
	case "long time-micros":
		return time.UnixMicro(n).UTC().Format(microsLayout)
	case "long timestamp-millis", "long local-timestamp-millis":
		return instant(time.UnixMilli(n), timeLayout)
	case "long timestamp-micros", "long local-timestamp-micros":
		return instant(time.UnixMicro(n), microsLayout)
	default:
		return n
	}
}

func avroBytes(data []byte, t *avroschema.Type) any {
	_, scale, ok := t.Decimal()
	if !ok || len(data) > maxDecimal || scale > maxDecimal {
		return data
	}
	unscaled := new(big.Int).SetBytes(data)
	if len(data) > 0 && data[0] >= 0x80 { // two's complement
		unscaled.Sub(unscaled, new(big.Int).Lsh(big.NewInt(1), uint(8*len(data))))
	}
	unit := new(big.Int).Exp(big.NewInt(10), big.NewInt(scale), nil)
	return json.RawMessage(new(big.Rat).SetFrac(unscaled, unit).FloatString(int(scale)))
}
