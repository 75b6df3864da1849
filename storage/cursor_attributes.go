package storage

import (
	"time"

	"github.com/geminga-mq/geminga/internal/hlc"
)

// Attributes describe a cursor's subscription, and are saved in its record. Each has the stamp of its last change, and
// of two values the later wins, so regions may exchange them in any order. A value is never changed in place. Nil has
// no attribute.
type Attributes struct {
	// Type is that of the subscription's last consumer, under Pulsar's name.
	Type            string            `json:"type,omitempty"`
	TypeStamp       hlc.Stamp         `json:"typeStamp,omitzero"`
	Properties      map[string]string `json:"properties,omitempty"`
	PropertiesStamp hlc.Stamp         `json:"propertiesStamp,omitzero"`
}

// Get returns the value, which is empty for nil.
func (a *Attributes) Get() Attributes {
	if a == nil {
		return Attributes{}
	}
	return *a
}

// WithType returns the attributes after a region has changed the type.
func (a *Attributes) WithType(region, name string) *Attributes {
	next := a.Get()
	next.Type, next.TypeStamp = name, stampAfter(next.TypeStamp, region)
	return &next
}

// WithProperties returns the attributes after a region has replaced the properties.
func (a *Attributes) WithProperties(region string, properties map[string]string) *Attributes {
	next := a.Get()
	next.Properties, next.PropertiesStamp = properties, stampAfter(next.PropertiesStamp, region)
	return &next
}

func stampAfter(last hlc.Stamp, region string) hlc.Stamp {
	clock := hlc.New(region, time.Now)
	clock.Observe(last)
	return clock.Now()
}

// merge returns the later of each attribute. That is a itself if other has nothing later.
func (a *Attributes) merge(other *Attributes) *Attributes {
	merged, theirs, changed := a.Get(), other.Get(), false
	if theirs.TypeStamp.Compare(merged.TypeStamp) > 0 {
		merged.Type, merged.TypeStamp, changed = theirs.Type, theirs.TypeStamp, true
	}
	if theirs.PropertiesStamp.Compare(merged.PropertiesStamp) > 0 {
		merged.Properties, merged.PropertiesStamp, changed = theirs.Properties, theirs.PropertiesStamp, true
	}
	if !changed {
		return a
	}
	return &merged
}

// Attributes takes no lock.
func (c *Cursor) Attributes() *Attributes { return c.attributes.Load() }

// MergeAttributes takes over those that are later than the cursor's, and reports whether any were. They are saved as an
// ack is.
func (c *Cursor) MergeAttributes(other *Attributes) (changed bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	held := c.attributes.Load()
	merged := held.merge(other)
	if merged != held {
		c.attributes.Store(merged)
		c.markDirty()
	}
	return merged != held
}

// attributesUnsaved reports whether the cursor's record lacks a change of them. c.saving is held.
func (c *Cursor) attributesUnsaved() bool {
	return c.Durable() && c.attributes.Load() != c.stateLog.record.Attributes
}
