package record

import (
	"bytes"
	"slices"
	"strings"

	"github.com/geminga-mq/geminga/internal/hlc"
)

// VersionVector holds the stamp of the latest known change by each region, sorted by region. It is needed because
// stamps alone cannot tell a change that followed another from a concurrent one.
type VersionVector []hlc.Stamp

// Covers reports whether a change was known. One that no region stamped, such as a seed, always is.
func (v VersionVector) Covers(s hlc.Stamp) bool {
	return s.Region == "" || slices.ContainsFunc(v, func(known hlc.Stamp) bool { return known.Region == s.Region && known.Compare(s) >= 0 })
}

// with returns a vector that also covers the stamps. It does not modify v.
func (v VersionVector) with(stamps ...hlc.Stamp) VersionVector {
	for _, s := range stamps {
		if !v.Covers(s) {
			v = append(slices.DeleteFunc(slices.Clone(v), func(known hlc.Stamp) bool { return known.Region == s.Region }), s)
			slices.SortFunc(v, func(a, b hlc.Stamp) int { return strings.Compare(a.Region, b.Region) })
		}
	}
	return v
}

func (f Field) versionVector() VersionVector { return f.Supersedes.with(f.Stamp) }

// Concurrent reports whether two values of a field differ and were each set without knowing of the
// other, and which of them a merge keeps.
func Concurrent(a, b Field) (lost, kept Field, ok bool) {
	if compareFields(a, b) > 0 {
		a, b = b, a
	}
	return a, b, !b.versionVector().Covers(a.Stamp) && !bytes.Equal(a.Value, b.Value)
}
