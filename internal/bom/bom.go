// Package bom reads text as editors and shells save it.
package bom

import (
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// Decode drops a byte order mark, and turns the UTF-16 that one announces into UTF-8. Other bytes stay as they are.
func Decode(data []byte) []byte {
	text, _, _ := transform.Bytes(unicode.BOMOverride(transform.Nop), data) // these decoders refuse nothing
	return text
}
