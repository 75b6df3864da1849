package admin

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/jackson"
)

// hasNoBody also accepts null, which some clients send in place of an empty body.
func (r *request) hasNoBody() bool {
	body := bytes.TrimSpace(r.body)
	return len(body) == 0 || string(body) == "null"
}

// decode reads a body that must be there. Example shows the user its form.
func (r *request) decode(into any, example string) error {
	if len(bytes.TrimSpace(r.body)) == 0 {
		return errcode.Malformed.Errorf("this request needs a body, such as %s", example)
	}
	if r.hasNoBody() {
		return errcode.Invalid.Errorf("this request needs a body, such as %s", example)
	}
	if jackson.IsBlank(r.body, into) {
		return errcode.Malformed.Errorf("the body is blank, and should look like %s", example)
	}
	r.bodyRead = true
	unknown, err := decodeKnown(r.body, into, "the body, which should look like "+example+",")
	for _, key := range unknown {
		r.query.Ignore("the field " + key)
	}
	return err
}

// decodeIfGiven is decode for a body that may be absent.
func (r *request) decodeIfGiven(into any, example string) error {
	if r.hasNoBody() {
		return nil
	}
	return r.decode(into, example)
}

// text takes a body in JSON's quotes, as the Go client sends it, or without, as the Java client does.
func (r *request) text() (text string) {
	r.bodyRead = true
	if json.Unmarshal(r.body, &text) != nil {
		return strings.TrimSpace(string(r.body))
	}
	return text
}

// noteUnreadBody has the answer warn of a body that sets something, if the handler has not read it.
func (r *request) noteUnreadBody() {
	if !r.bodyRead && !r.hasNoBody() && !isEmptyOrOneOf(r.body, nil) {
		r.query.Ignore("the body")
	}
}

// jsonObject says where each key of a JSON object is to be read into.
type jsonObject map[string]any

// decodeObject reads a body that may be absent.
func (r *request) decodeObject(known jsonObject) error {
	if r.hasNoBody() {
		return nil
	}
	r.bodyRead = true
	return known.decode(r.body, "the body")
}

// decode refuses any other key that sets something, be it a policy that is not enforced or a typing error.
func (o jsonObject) decode(data []byte, what string) error {
	var given map[string]json.RawMessage
	if err := decodeValue(data, &given, what+", which should be an object,"); err != nil {
		return err
	}
	var refused []string
	for _, key := range slices.Sorted(maps.Keys(given)) {
		if into, known := o[key]; known {
			if err := decodeValue(given[key], into, key); err != nil {
				return err
			}
		} else if !isClientDefault(key, given[key]) {
			refused = append(refused, key)
		}
	}
	if len(refused) > 0 {
		return errcode.Unsupported.Errorf("%s sets %.500s, which this server does not enforce: it takes only %s",
			what, strings.Join(refused, ", "), strings.Join(slices.Sorted(maps.Keys(o)), ", "))
	}
	return nil
}

// decodeValue reads a part of a body.
func decodeValue(data []byte, into any, what string) error {
	unknown, err := decodeKnown(data, into, what)
	if err == nil && len(unknown) > 0 {
		return errcode.Unsupported.Errorf("%s sets %.500s, which this server does not enforce", what, strings.Join(unknown, ", "))
	}
	return err
}

// decodeKnown also returns the keys that set something for which a struct has no field.
func decodeKnown(data []byte, into any, what string) (unknown []string, err error) {
	if nested, ok := into.(jsonObject); ok {
		return nil, nested.decode(data, what)
	}
	unknown, err = jackson.Unmarshal(data, into)
	if mismatch, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		return nil, errcode.Malformed.Errorf("%s cannot hold a JSON %.100s", what, mismatch.Value)
	}
	if _, broken := errors.AsType[*json.SyntaxError](err); broken {
		return nil, errcode.Malformed.Errorf("%s is not valid JSON: %v", what, err)
	}
	if errcode.Of(err) == errcode.Unavailable { // it has no code
		return nil, errcode.Malformed.Errorf("%s cannot be read: %v", what, err)
	}
	return unknown, err
}

// clientDefaults are what stock admin clients send for a setting that the user left alone, where that is
// anything other than false or 0. A policy declares its own.
var clientDefaults = map[string][]any{
	"brokerClientTlsTrustStoreType": {"JKS"},
	"brokerClientTlsKeyStoreType":   {"JKS"},
	"brokerClientSslFactoryPlugin":  {"org.apache.pulsar.common.util.DefaultPulsarSslFactory"},
	"batchIndex":                    {-1.0},

	"is_allow_auto_update_schema_with_replicator": {true}, // no policy stops another region's schemas
}

func isClientDefault(key string, data json.RawMessage) bool {
	stock, special := clientDefaults[key]
	if !special {
		stock = []any{false, 0.0}
	}
	for _, spec := range namespaceSpecs {
		if spec.ObjectKey == key && spec.Unset != nil {
			stock = spec.Unset
		}
	}
	return isEmptyOrOneOf(data, stock)
}

func isEmptyOrOneOf(data json.RawMessage, values []any) bool {
	var value any
	if json.Unmarshal(data, &value) != nil {
		return false
	}
	return isEmptyJSON(value) || value == "" || slices.ContainsFunc(values, func(one any) bool {
		return one == value || value == fmt.Sprint(one) // it may come in quotes
	})
}

// isEmptyJSON reports whether a value is null, or containers with nothing else inside. A false or a 0
// within an object is a setting: it was put there on purpose.
func isEmptyJSON(value any) bool {
	switch value := value.(type) {
	case []any:
		return len(value) == 0
	case map[string]any:
		for _, inner := range value {
			if !isEmptyJSON(inner) {
				return false
			}
		}
		return true
	}
	return value == nil
}
