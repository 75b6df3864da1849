package storage

import "github.com/geminga-mq/geminga/internal/stored"

// A snapshot ends in sections, each a tag and bytes. A node of version 1 reads none and writes none,
// so a section holds only what a log can do without, and one with an unknown tag is passed over.
const (
	sequenceIDsSection = iota + 1
	clockSection
)

const (
	replicateToSection = iota + 8
	holdingsSection
)

func appendSection(dst []byte, tag int64, section []byte) []byte {
	if len(section) == 0 {
		return dst
	}
	return stored.AppendBytes(stored.AppendInt(dst, tag), section)
}

func readSections(fields *stored.Fields) map[int64][]byte {
	sections := map[int64][]byte{}
	for len(fields.Rest()) > 0 {
		tag := fields.Int()
		sections[tag] = fields.Bytes()
	}
	return sections
}
