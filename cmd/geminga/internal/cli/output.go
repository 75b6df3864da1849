package cli

import (
	"encoding/json"
	"fmt"
	"io"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"
	"unicode"
	"unicode/utf8"
)

// Names and payloads are anybody's text. Written out, they must not drive a terminal or reorder its line.

func isUnsafe(r rune) bool {
	return unicode.In(r, unicode.Cc, unicode.Bidi_Control, unicode.Zl, unicode.Zp)
}

// Printable spells out control characters other than those kept, and bytes that are not UTF-8, as Go's literals do.
func Printable(text string, kept ...rune) string {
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

// EncodeJSON writes a value and a line end, and leaves HTML's characters as they are.
func EncodeJSON(out io.Writer, value any, indent string) error {
	encoder := json.NewEncoder(out)
	encoder.SetEscapeHTML(false)
	encoder.SetIndent("", indent)
	return encoder.Encode(value)
}

// PrintableJSON also escapes the control characters that JSON allows in a string.
func PrintableJSON(value any, indent string) (string, error) {
	var text, out strings.Builder
	err := EncodeJSON(&text, value, indent)
	for _, r := range strings.TrimSuffix(text.String(), "\n") {
		if r != '\n' && isUnsafe(r) {
			fmt.Fprintf(&out, `\u%04x`, r)
		} else {
			out.WriteRune(r)
		}
	}
	return out.String(), err
}

// WriteJSON writes a value as indented JSON that is safe on a terminal.
func WriteJSON(out io.Writer, value any) error {
	text, err := PrintableJSON(value, "  ")
	if err == nil {
		_, err = fmt.Fprintln(out, text)
	}
	return err
}

// Columns lines up rows of text.
type Columns struct{ *tabwriter.Writer }

// NewColumns returns a table that is written to out by Flush.
func NewColumns(out io.Writer) Columns { return Columns{tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)} }

// Add leaves errors to Flush.
func (c Columns) Add(cells ...any) {
	texts := make([]string, len(cells))
	for i, cell := range cells {
		texts[i] = Printable(fmt.Sprint(cell))
	}
	fmt.Fprintln(c, strings.Join(texts, "\t"))
}

// Payload is a message's payload in JSON: as text if it is UTF-8, and otherwise in base64.
type Payload struct {
	Text   *string `json:"payload,omitempty"`
	Base64 []byte  `json:"payloadBase64,omitempty"`
}

func PayloadOf(data []byte) Payload {
	if utf8.Valid(data) {
		return Payload{Text: new(string(data))}
	}
	return Payload{Base64: data}
}

// FormatBytes keeps one decimal at every size. go-humanize drops it from 10 on, which would hide a backlog's growth.
func FormatBytes(bytes int64) string {
	if bytes < 1<<10 {
		return fmt.Sprintf("%d B", bytes)
	}
	size, units := float64(bytes)/(1<<10), "KMGTPE"
	for ; size >= 1<<10; size /= 1 << 10 {
		units = units[1:]
	}
	return fmt.Sprintf("%.1f %ciB", size, units[0])
}

const (
	// Work that ends within progressDelay shows no progress.
	progressDelay = time.Second
	// A terminal's one line is redrawn often, and a log gets a line now and then.
	redrawInterval, logInterval = 200 * time.Millisecond, 5 * time.Second
)

type Progress struct {
	out      io.Writer
	terminal bool
	next     time.Time
	drawn    int // the width of the line on the terminal
	stopped  bool
}

func NewProgress(out io.Writer) *Progress {
	return &Progress{out: out, terminal: IsTerminal(out), next: time.Now().Add(progressDelay)}
}

// Show replaces the line, unless it was shown a moment ago.
func (p *Progress) Show(format string, args ...any) {
	if p.stopped || time.Now().Before(p.next) {
		return
	}
	line := Printable(fmt.Sprintf(format, args...))
	if p.terminal {
		fmt.Fprintf(p.out, "\r%-*s", p.drawn, line)
		p.next = time.Now().Add(redrawInterval)
		p.drawn = max(p.drawn, len(line))
	} else {
		fmt.Fprintln(p.out, line)
		p.next = time.Now().Add(logInterval)
	}
}

// Notice writes a line that stays.
func (p *Progress) Notice(format string, args ...any) {
	p.End()
	fmt.Fprintln(p.out, Printable(fmt.Sprintf(format, args...)))
}

// Stop is End for good, for other output that may break off within a line, which the next Show would overwrite.
func (p *Progress) Stop() {
	p.End()
	p.stopped = true
}

// End clears the line, for other output.
func (p *Progress) End() {
	if p.drawn > 0 {
		fmt.Fprint(p.out, "\r", strings.Repeat(" ", p.drawn), "\r")
		p.drawn = 0
	}
}
