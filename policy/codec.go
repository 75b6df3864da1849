package policy

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"strings"

	"github.com/geminga-mq/geminga/internal/errcode"
)

// codec converts between a field of Policies, of type F, and W, which has the shape of Pulsar's JSON.
type codec[F, W any] struct {
	encode func(F) *W // nil if the field is not set
	decode func(W) (F, error)
}

func define[F, W any](name string, levels Level, field func(*Policies) *F, c codec[F, W]) definition {
	return definition{
		name:   name,
		levels: levels,
		encode: func(p *Policies) json.RawMessage {
			if shown := c.encode(*field(p)); shown != nil {
				return marshal(shown)
			}
			return nil
		},
		decode: func(p *Policies, data []byte, strict bool) error {
			var given W
			if err := unmarshal(name, data, &given, strict); err != nil {
				return err
			}
			value, err := c.decode(given)
			if err == nil {
				*field(p) = value
			}
			return err
		},
		inherit: func(p, fallback *Policies) {
			if c.encode(*field(p)) == nil {
				*field(p) = *field(fallback)
			}
		},
	}
}

func marshal(value any) json.RawMessage {
	data, err := json.Marshal(value)
	if err != nil {
		panic(fmt.Sprintf("policy: %T is not JSON: %v", value, err))
	}
	return data
}

// unmarshal, if strict, refuses a key that it does not know: a typing error would otherwise set a limit to 0.
func unmarshal[W any](name string, data []byte, into *W, strict bool) error {
	err := json.Unmarshal(data, into)
	if err == nil && strict {
		decoder := json.NewDecoder(bytes.NewReader(data))
		decoder.DisallowUnknownFields()
		err = decoder.Decode(into)
	}
	if err == nil {
		return nil
	}
	problem := strings.TrimPrefix(err.Error(), "json: ")
	if mismatch, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		problem = fmt.Sprintf("%s cannot be a JSON %s", cmp.Or(mismatch.Field, "it"), mismatch.Value)
	}
	return errcode.Malformed.Errorf("the value of %s cannot be read: %.200s", name, problem)
}

// convertingCodec is the codec of a pointer field.
func convertingCodec[T, W any](show func(T) W, parse func(W) (T, error)) codec[*T, W] {
	return codec[*T, W]{
		encode: func(value *T) *W {
			if value == nil {
				return nil
			}
			return new(show(*value))
		},
		decode: func(given W) (*T, error) {
			value, err := parse(given)
			return &value, err
		},
	}
}

// plainCodec is the codec of a type that has Pulsar's shape already.
func plainCodec[T any](check func(T) error) codec[*T, T] {
	return convertingCodec(func(value T) T { return value }, func(value T) (T, error) { return value, check(value) })
}
