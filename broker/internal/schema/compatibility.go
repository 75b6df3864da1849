package schema

import (
	"cmp"
	"fmt"

	"github.com/geminga-mq/geminga/internal/avroschema"
	"github.com/geminga-mq/geminga/policy"
)

// reads returns why p could not read all that a writer writes.
func (p *parsed) reads(writer *parsed) error {
	switch {
	case p.Type != writer.Type:
		return fmt.Errorf("%v cannot be read as %v", writer.Type, p.Type)
	case p.root != writer.root:
		// Protobuf's own rules let a message evolve, so as in Pulsar only its name is held to.
		return fmt.Errorf("message %s cannot be read as %s", writer.root, p.root)
	case p.Type == KeyValue:
		return cmp.Or(within("the key", p.key.reads(writer.key)), within("the value", p.value.reads(writer.value)))
	case p.Type == Protobuf, p.avro == nil, writer.avro == nil:
		return nil // the picture of a Protobuf lacks the numbers of the fields, by which it is read
	}
	return avroschema.Reads(p.avro, writer.avro)
}

func within(part string, err error) error {
	if err != nil {
		return fmt.Errorf("%s: %w", part, err)
	}
	return nil
}

// requirement is what a strategy asks of a schema.
type requirement struct {
	strategy                      policy.SchemaStrategy
	backward, forward, transitive bool
}

func requirementOf(s policy.SchemaStrategy) requirement {
	full := s == policy.Full || s == policy.FullTransitive
	return requirement{
		strategy:   s,
		backward:   full || s == policy.Backward || s == policy.BackwardTransitive,
		forward:    full || s == policy.Forward || s == policy.ForwardTransitive,
		transitive: s == policy.BackwardTransitive || s == policy.ForwardTransitive || s == policy.FullTransitive,
	}
}

// forConsumers returns the requirement for a schema that only reads. Pulsar lifts nothing of FULL_TRANSITIVE.
func (d requirement) forConsumers() requirement {
	if d.forward && d.strategy != policy.FullTransitive {
		d.backward, d.forward, d.transitive = true, false, false
	}
	return d
}

// versionsToCheck returns the versions that a schema is compared with, of those before it.
func (d requirement) versionsToCheck(earlier history) history {
	switch {
	case d.strategy == policy.AlwaysCompatible:
		return nil
	case d.transitive:
		return earlier
	}
	return earlier[max(len(earlier)-1, 0):]
}

// check returns why a schema may not follow an earlier one, which has the given version.
func (d requirement) check(p, earlier *parsed, version int64) error {
	if d.strategy == policy.AlwaysIncompatible {
		return refuse(ErrIncompatible, "strategy %s allows no schema but those that the topic has", d.strategy)
	}
	if p.incomparable != nil && earlier.flaw == nil {
		return p.incomparable
	}
	if d.backward {
		if err := p.reads(earlier); err != nil {
			return refuse(ErrIncompatible, "under strategy %s it must read what version %d writes, but %v", d.strategy, version, err)
		}
	}
	if d.forward {
		if err := earlier.reads(p); err != nil {
			return refuse(ErrIncompatible, "under strategy %s version %d must read what it writes, but %v", d.strategy, version, err)
		}
	}
	return nil
}
