package topic

import (
	"context"
	"iter"
	"maps"

	"github.com/geminga-mq/geminga/broker/internal/dispatch"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/storage"
)

// A subscription's type and properties are kept with its cursor. As in Pulsar, it has the properties that it was made
// with until an admin replaces them, whatever later consumers bring. Only one that has no attributes at all takes its
// next consumer's, since version 1 stores none, and drops them.

// These bound the properties of one producer, consumer or subscription.
const (
	maxProperties    = 256
	maxPropertyBytes = 16 << 10
)

// CheckProperties refuses more than a producer, a consumer or a subscription may have.
func CheckProperties(refusal errcode.Code, owner string, properties iter.Seq2[string, string]) error {
	count, size := 0, 0
	for key, value := range properties {
		count++
		size += len(key) + len(value)
	}
	if count > maxProperties || size > maxPropertyBytes {
		return refusal.Errorf("the %s has %d properties of %d bytes, and the limits are %d of them and %d bytes in all",
			owner, count, size, maxProperties, maxPropertyBytes)
	}
	return nil
}

// Properties returns the subscription's, not to be changed.
func (s *Subscription) Properties() map[string]string { return s.cursor.Attributes().Get().Properties }

// LastType returns the type of its last consumer in any region, or "" if it has had none.
func (s *Subscription) LastType() string { return s.cursor.Attributes().Get().Type }

// firstAttributes leaves absent properties without a stamp, so that they yield to those with which another region makes
// the same subscription.
func (s *Subscriptions) firstAttributes(properties map[string]string) (attributes *storage.Attributes) {
	if len(properties) == 0 {
		return nil
	}
	return attributes.WithProperties(s.env.Region, properties)
}

func (s *Subscriptions) changeAttributes(sub *Subscription, to *storage.Attributes) {
	sub.cursor.MergeAttributes(to)
	s.replica.Subscriptions().AttributesChanged(sub.cursor.Name())
}

// Properties returns those of a subscription, not to be changed.
func (s *Subscriptions) Properties(name string) (map[string]string, error) {
	sub, err := s.named(name)
	if err != nil {
		return nil, err
	}
	return sub.Properties(), nil
}

// SetProperties replaces those of a subscription. They are durable here when it returns.
func (s *Subscriptions) SetProperties(ctx context.Context, name string, properties map[string]string) error {
	if err := CheckProperties(errcode.Invalid, "subscription", maps.All(properties)); err != nil {
		return err
	}
	return s.changeAndSave(ctx, name, func(sub *Subscription) error {
		s.scanHandle.MarkActive()
		if growth := dispatch.PropertiesFootprint(properties) - dispatch.PropertiesFootprint(sub.Properties()); growth > 0 {
			if err := s.footprint.ChargeClient(growth, false); err != nil {
				return errcode.Exceeded.Errorf("subscription %q has no room for these properties: %v", name, err)
			}
		}
		s.changeAttributes(sub, sub.cursor.Attributes().WithProperties(s.env.Region, properties))
		return nil
	})
}
