package main

import (
	"fmt"
	"io"
	"os"
	"strings"
	"time"
)

const (
	// Work that ends within progressDelay shows no progress.
	progressDelay = time.Second
	// A terminal's one line is redrawn often, and a log gets a line now and then.
	redrawInterval, logInterval = 200 * time.Millisecond, 5 * time.Second
)

// progress tells how long work is going.
type progress struct {
	out      io.Writer
	terminal bool
	next     time.Time
	drawn    int // the width of the line on the terminal
}

func newProgress(out io.Writer) *progress {
	p := &progress{out: out, next: time.Now().Add(progressDelay)}
	if file, ok := out.(*os.File); ok {
		info, err := file.Stat()
		p.terminal = err == nil && info.Mode()&os.ModeCharDevice != 0
	}
	return p
}

func (p *progress) show(format string, args ...any) {
	if time.Now().Before(p.next) {
		return
	}
	line := printable(fmt.Sprintf(format, args...))
	if p.terminal {
		fmt.Fprintf(p.out, "\r%-*s", p.drawn, line)
		p.next = time.Now().Add(redrawInterval)
		p.drawn = max(p.drawn, len(line))
	} else {
		fmt.Fprintln(p.out, line)
		p.next = time.Now().Add(logInterval)
	}
}

// end clears the line, for other output.
func (p *progress) end() {
	if p.drawn > 0 {
		fmt.Fprint(p.out, "\r", strings.Repeat(" ", p.drawn), "\r")
		p.drawn = 0
	}
}
