package record

import (
	"bytes"
	"slices"
	"strings"

	"github.com/geminga-mq/geminga/internal/hlc"
)

// VersionVector is the latest change by each region that someone knew of, sorted by region. Stamps alone
// cannot tell a change that followed another from one that was made without hearing of it.
type VersionVector []hlc.Stamp

// Covers reports whether a change was known. One that no region stamped, such as a seed, always is.
func (h VersionVector) Covers(s hlc.Stamp) bool {
	return s.Region == "" || slices.ContainsFunc(h, func(known hlc.Stamp) bool { return known.Region == s.Region && known.Compare(s) >= 0 })
}

// with leaves h as it is.
func (h VersionVector) with(stamps ...hlc.Stamp) VersionVector {
	for _, s := range stamps {
		if !h.Covers(s) {
			h = append(slices.DeleteFunc(slices.Clone(h), func(known hlc.Stamp) bool { return known.Region == s.Region }), s)
			slices.SortFunc(h, func(a, b hlc.Stamp) int { return strings.Compare(a.Region, b.Region) })
		}
	}
	return h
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
