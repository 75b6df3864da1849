package schema

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"encoding/binary"
	"slices"

	"github.com/geminga-mq/geminga/policy"
)

// Versions stay below 2^53, where JSON keeps them exact.
const (
	// rawVersion marks the messages of a producer that has declared raw bytes, on any topic. Such a client
	// would ask for a version again with each message until it had one. Numbers are below it.
	rawVersion = 1 << 51
	// lostVersion replaces a number that means nothing here, and might mean something in another region.
	lostVersion = rawVersion + 1
	firstID     = 1 << 52

	// maxVersions bounds what one region adds to a topic, and maxDeleted the deletes that it remembers.
	maxVersions, maxDeleted = 1000, 1000
	maxNumbers              = 8
)

// versionState is what all regions come to agree on about one schema of a topic.
type versionState struct {
	Digest []byte `json:"digest"`
	// Revision counts its additions and deletes, so it is odd while the topic has it. A delete thus
	// undoes only the addition that its region had seen.
	Revision uint64 `json:"turns"`
	// Time orders the versions: when it was added, in Unix milliseconds, and later than any before it.
	Time   int64  `json:"time"`
	Region string `json:"region"`
}

func (m versionState) valid() bool { return len(m.Digest) == sha256.Size && m.Revision > 0 }

func (m versionState) live() bool { return m.Revision%2 == 1 }

func (m versionState) id() int64 { return firstID | int64(binary.BigEndian.Uint64(m.Digest)%firstID) }

// supersedes orders two states of one schema. If two regions added it at once, the earlier counts.
func (m versionState) supersedes(other versionState) bool {
	return cmp.Or(cmp.Compare(m.Revision, other.Revision), cmp.Compare(other.Time, m.Time), cmp.Compare(other.Region, m.Region)) > 0
}

// version is a schema as this region keeps it.
type version struct {
	versionState
	// Numbers has one for each time it was added while the topic was not replicated.
	Numbers    []int64           `json:"numbers,omitempty"`
	Generation policy.Generation `json:"generation,omitzero"`
	// Ledger holds the schema, unless it has been deleted.
	Ledger int64 `json:"ledger,omitempty"`
	Size   int64 `json:"size,omitempty"`
}

// clientVersion returns what clients are told to call it.
func (v version) clientVersion(replicated bool) int64 {
	if replicated || len(v.Numbers) == 0 {
		return v.id()
	}
	return v.Numbers[len(v.Numbers)-1]
}

func (v version) hasNumber(n int64) bool { return v.id() == n || slices.Contains(v.Numbers, n) }

// history is a topic's versions, oldest first. Its methods change nothing in place.
type history []version

func (h history) where(wanted func(version) bool) history {
	return slices.DeleteFunc(slices.Clone(h), func(v version) bool { return !wanted(v) })
}

func (h history) live() history { return h.where(version.live) }

func (h history) first(wanted func(version) bool) (version, bool) {
	if i := slices.IndexFunc(h, wanted); i >= 0 {
		return h[i], true
	}
	return version{}, false
}

func (h history) find(digest []byte) (version, bool) {
	return h.first(func(v version) bool { return bytes.Equal(v.Digest, digest) })
}

func (h history) byNumber(n int64) (version, bool) {
	return h.first(func(v version) bool { return v.hasNumber(n) })
}

// with returns the history with v in its place, instead of any version of the same schema.
func (h history) with(v version) history {
	h = h.where(func(old version) bool { return !bytes.Equal(old.Digest, v.Digest) })
	at, _ := slices.BinarySearchFunc(h, v, func(a, b version) int {
		return cmp.Or(cmp.Compare(a.Time, b.Time), bytes.Compare(a.Digest, b.Digest))
	})
	return slices.Insert(h, at, v)
}

// next returns the version that a schema gets if it is added now.
func (h history) next(digest []byte, now int64, region string, numbered bool) version {
	v, _ := h.find(digest)
	v.versionState = versionState{Digest: digest, Revision: v.Revision + 1, Time: now, Region: region}
	number := int64(0)
	for _, old := range h {
		v.Time = max(v.Time, old.Time+1)
		for _, n := range old.Numbers {
			number = max(number, n+1)
		}
	}
	if numbered {
		v.Numbers = append(slices.Clone(v.Numbers[max(len(v.Numbers)+1-maxNumbers, 0):]), number)
	}
	return v
}

// deleted returns the history with every version deleted.
func (h history) deleted() history {
	h = slices.Clone(h[max(len(h)-max(maxDeleted, len(h.live())), 0):])
	for i := range h {
		if h[i].live() {
			h[i].Revision, h[i].Ledger, h[i].Size = h[i].Revision+1, 0, 0
		}
	}
	return h
}

// mergeRemote merges another region's state of a version, and reports whether that changed it. If the result is live
// and has no ledger, the schema itself is still needed.
func (h history) mergeRemote(m versionState) (v version, changed bool) {
	v, known := h.find(m.Digest)
	if known && !m.supersedes(v.versionState) {
		return v, false
	}
	v.versionState = m
	if !m.live() {
		v.Ledger, v.Size = 0, 0
	}
	return v, true
}
