package schema

import (
	"cmp"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
)

// The data of a KeyValue is that of its two halves, and its properties name their types:
//
//	u32 size | key's data | u32 size | value's data
//
// The admin API shows it as {"key": ..., "value": ...}, with "" for a half that has no data.

const maxPairDepth = 4

func splitPair(data []byte) (halves [2][]byte, err error) {
	for i := range halves {
		if len(data) < 4 {
			return halves, errors.New("its data is cut short")
		}
		size := binary.BigEndian.Uint32(data)
		if size == math.MaxUint32 { // null
			size = 0
		}
		data = data[4:]
		if uint64(size) > uint64(len(data)) {
			return halves, errors.New("its data is cut short")
		}
		halves[i], data = data[:size], data[size:]
	}
	return halves, nil
}

func (p *parsed) parseKeyValue(canonical io.Writer, depth int) error {
	if depth > maxPairDepth {
		return fmt.Errorf("it nests deeper than %d", maxPairDepth)
	}
	halves, err := splitPair(p.Data)
	if err != nil {
		return err
	}
	p.key, err = p.half("key", halves[0], depth)
	if err != nil {
		return err
	}
	p.value, err = p.half("value", halves[1], depth)
	if err != nil {
		return err
	}
	fmt.Fprintf(canonical, "%x%x%s", p.key.digest, p.value.digest, p.encoding())
	return nil
}

func (p *parsed) encoding() string { return cmp.Or(p.Properties["kv.encoding.type"], "INLINE") }

func (p *parsed) half(which string, data []byte, depth int) (*parsed, error) {
	t, err := parseType(cmp.Or(p.Properties[which+".schema.type"], "BYTES"))
	if err != nil {
		return nil, err
	}
	s := Schema{Type: t, Data: data}
	if t == KeyValue && json.Unmarshal([]byte(p.Properties[which+".schema.properties"]), &s.Properties) != nil {
		return nil, fmt.Errorf("the properties of its %s cannot be read", which)
	}
	return parseWithin(s, depth)
}

type pairText struct {
	Key   json.RawMessage `json:"key"`
	Value json.RawMessage `json:"value"`
}

// Text returns a schema's data as the admin API shows it.
func (s Schema) Text() string {
	halves, err := splitPair(s.Data)
	if s.Type != KeyValue || err != nil {
		return string(s.Data)
	}
	for i, half := range halves {
		if !json.Valid(half) {
			halves[i] = []byte(`""`)
		}
	}
	return fmt.Sprintf(`{"key":%s,"value":%s}`, halves[0], halves[1])
}

// FromText is the inverse of [Schema.Text].
func FromText(typeName, text string, properties map[string]string) (Schema, error) {
	t, err := parseType(typeName)
	s := Schema{Type: t, Data: []byte(text), Properties: properties}
	if t != KeyValue {
		return s, err
	}
	var pair pairText
	if json.Unmarshal(s.Data, &pair) != nil || pair.Key == nil || pair.Value == nil {
		return s, refuse(ErrInvalid, `a KEY_VALUE schema looks like {"key": "", "value": {"type": "record", ...}}`)
	}
	s.Data = nil
	for _, half := range [][]byte{pair.Key, pair.Value} {
		if string(half) == `""` {
			half = nil
		}
		s.Data = append(binary.BigEndian.AppendUint32(s.Data, uint32(len(half))), half...)
	}
	return s, nil
}
