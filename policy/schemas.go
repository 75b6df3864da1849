package policy

import (
	"maps"
	"slices"
)

// SchemaStrategy says which schemas may follow those that a topic has.
type SchemaStrategy string

// The strategies, under Pulsar's names. Backward means that the new schema reads what the latest wrote,
// forward the reverse, and full both. A transitive one asks the same of every version.
const (
	AlwaysCompatible   SchemaStrategy = "ALWAYS_COMPATIBLE"
	AlwaysIncompatible SchemaStrategy = "ALWAYS_INCOMPATIBLE"
	Backward           SchemaStrategy = "BACKWARD"
	Forward            SchemaStrategy = "FORWARD"
	Full               SchemaStrategy = "FULL"
	BackwardTransitive SchemaStrategy = "BACKWARD_TRANSITIVE"
	ForwardTransitive  SchemaStrategy = "FORWARD_TRANSITIVE"
	FullTransitive     SchemaStrategy = "FULL_TRANSITIVE"
)

// legacyStrategies are the names that schemaAutoUpdateCompatibilityStrategy has for them.
var legacyStrategies = map[string]SchemaStrategy{
	"AlwaysCompatible": AlwaysCompatible, "AutoUpdateDisabled": AlwaysIncompatible,
	"Backward": Backward, "Forward": Forward, "Full": Full,
	"BackwardTransitive": BackwardTransitive, "ForwardTransitive": ForwardTransitive, "FullTransitive": FullTransitive,
}

// Strategy returns the strategy that p sets by either policy, or else the default.
func (p Policies) Strategy() SchemaStrategy {
	switch {
	case p.SchemaStrategy != nil:
		return *p.SchemaStrategy
	case p.LegacySchemaStrategy != nil:
		return legacyStrategies[*p.LegacySchemaStrategy]
	}
	return Full
}

// schemaStrategyCodec takes UNDEFINED for no strategy, which is how clients remove a namespace's.
var schemaStrategyCodec = codec[*SchemaStrategy, SchemaStrategy]{
	encode: func(s *SchemaStrategy) *SchemaStrategy { return s },
	decode: func(s SchemaStrategy) (*SchemaStrategy, error) {
		if s == "UNDEFINED" {
			return nil, nil
		}
		all := slices.Sorted(maps.Values(legacyStrategies))
		return &s, require(slices.Contains(all, s), "a schema compatibility strategy is one of %v, not %.100q", all, s)
	},
}

var legacySchemaStrategyCodec = plainCodec(func(name string) error {
	return require(legacyStrategies[name] != "", "this strategy is one of %v, not %.100q", slices.Sorted(maps.Keys(legacyStrategies)), name)
})
