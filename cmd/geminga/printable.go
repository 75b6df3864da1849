package main

import (
	"encoding/json"
	"fmt"
	"io"
	"strconv"
	"strings"
	"text/tabwriter"
	"unicode"
	"unicode/utf8"
)

// Names and payloads are anybody's text. Written out, they must not drive a terminal or reorder its line.

func isUnsafe(r rune) bool {
	return unicode.In(r, unicode.Cc, unicode.Bidi_Control, unicode.Zl, unicode.Zp)
}

// printable spells out control characters other than those kept, and bytes that are not UTF-8, as Go's literals do.
func printable(text string, kept ...rune) string {
	var out strings.Builder
	for len(text) > 0 {
		r, size := utf8.DecodeRuneInString(text)
		if char := text[:size]; r == utf8.RuneError && size == 1 || isUnsafe(r) && !strings.ContainsRune(string(kept), r) {
			out.WriteString(strings.Trim(strconv.QuoteToASCII(char), `"`))
		} else {
			out.WriteString(char)
		}
		text = text[size:]
	}
	return out.String()
}

// printableJSON also escapes the control characters that JSON allows in a string.
func printableJSON(value any, indent string) (string, error) {
	var text, out strings.Builder
	encoder := json.NewEncoder(&text)
	encoder.SetEscapeHTML(false)
	encoder.SetIndent("", indent)
	err := encoder.Encode(value)
	for _, r := range strings.TrimSuffix(text.String(), "\n") {
		if r != '\n' && isUnsafe(r) {
			fmt.Fprintf(&out, `\u%04x`, r)
		} else {
			out.WriteRune(r)
		}
	}
	return out.String(), err
}

func writeJSON(out io.Writer, value any) error {
	text, err := printableJSON(value, "  ")
	if err == nil {
		_, err = fmt.Fprintln(out, text)
	}
	return err
}

// columns lines up rows of text.
type columns struct{ *tabwriter.Writer }

func newColumns(out io.Writer) columns { return columns{tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)} }

// add leaves errors to Flush.
func (c columns) add(cells ...any) {
	texts := make([]string, len(cells))
	for i, cell := range cells {
		texts[i] = printable(fmt.Sprint(cell))
	}
	fmt.Fprintln(c, strings.Join(texts, "\t"))
}
