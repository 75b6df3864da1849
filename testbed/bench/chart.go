package main

import (
	"fmt"
	"html"
	"strings"
)

const (
	panelWidth = 440
	labelWidth = 185
	barWidth   = 190
	rowHeight  = 22
	margin     = 20

	ourColour      = "#2f6fde"
	syncedColour   = "#8a94a3"
	unsyncedColour = "#d5dae1"
)

var panels = []struct{ title, name, figure string }{
	{"Batched publish, 1 copy (msg/s)", "publish", rate},
	{"Batched publish, 3 copies (msg/s)", "publish-3", rate},
	{"Publish and consume at the tail (msg/s)", "tail", rate},
	{"One at a time, p50 (ms, less is better)", "latency", p50},
	{"Server CPU per message published (µs, less is better)", "publish", serverCPU},
	{"Anonymous memory, publishing (MB, less is better)", "publish", anonymous},
	{"Consume a backlog on disk (msg/s)", "backlog", rate},
	{"Catch up over an 80 ms link (msg/s)", "catch-up", rate},
}

// chart draws each system in its fastest mode. It brings its own background, since an image cannot know the page's.
func (r *report) chart() string {
	var body strings.Builder
	top, bottom, drawn := margin, margin, 0
	for _, p := range panels {
		panel, height := r.panel(p.title, p.name, p.figure)
		if panel == "" {
			continue
		}
		if drawn%2 == 0 {
			top = bottom
		}
		fmt.Fprintf(&body, "<g transform=\"translate(%d %d)\">\n%s</g>\n", margin+drawn%2*panelWidth, top, panel)
		bottom, drawn = max(bottom, top+height+margin), drawn+1
	}
	x := margin
	for _, key := range []struct{ colour, text string }{{ourColour, "Geminga, synced"}, {syncedColour, "Synced before the receipt"}, {unsyncedColour, "Not synced"}} {
		fmt.Fprintf(&body, `<rect x="%d" y="%d" width="12" height="12" fill="%s"/><text x="%d" y="%d">%s</text>`+"\n", x, bottom, key.colour, x+18, bottom+11, key.text)
		x += 40 + 7*len(key.text)
	}
	fmt.Fprintf(&body, `<text x="%d" y="%d">1 KB messages. Medians, with a line for the range.</text>`+"\n", x, bottom+11)
	width, height := 2*panelWidth+2*margin, bottom+12+margin
	return fmt.Sprintf(`<svg xmlns="http://www.w3.org/2000/svg" role="img" width="%[1]d" height="%[2]d" viewBox="0 0 %[1]d %[2]d" font-family="system-ui, sans-serif" font-size="13" fill="#1f2328">
<title>Geminga beside its peers</title>
<rect x="0.5" y="0.5" width="%d" height="%d" rx="8" fill="#ffffff" stroke="#d0d7de"/>
%s</svg>
`, width, height, width-1, height-1, body.String())
}

func (r *report) panel(title, name, figure string) (svg string, height int) {
	type bar struct {
		*series
		value spread
	}
	var bars []bar
	var longest float64
	for _, system := range allSystems() {
		s := r.fastest(name, "", system.name)
		if value, ok := s.spread(figure); ok {
			bars, longest = append(bars, bar{s, value}), max(longest, value.high)
		}
	}
	if longest == 0 {
		return "", 0
	}
	var text strings.Builder
	fmt.Fprintf(&text, "<text y=\"13\" font-weight=\"600\">%s</text>\n", html.EscapeString(title))
	x := func(value float64) float64 { return labelWidth + value/longest*barWidth }
	for i, b := range bars {
		y, colour := (i+1)*rowHeight+4, syncedColour
		switch b.system {
		case ours:
			colour = ourColour
		case jetStream, kafka:
			colour = unsyncedColour
		}
		fmt.Fprintf(&text, `<text x="%d" y="%d" text-anchor="end">%s</text>`, labelWidth-8, y+12, html.EscapeString(b.title()))
		fmt.Fprintf(&text, `<rect x="%d" y="%d" width="%.1f" height="16" rx="2" fill="%s"/>`, labelWidth, y, max(x(b.value.median)-labelWidth, 1), colour)
		fmt.Fprintf(&text, `<path d="M%.1f %dH%.1f" stroke="#1f2328"/>`, x(b.value.low), y+8, x(b.value.high))
		fmt.Fprintf(&text, `<text x="%.1f" y="%d">%s</text>`+"\n", x(b.value.high)+6, y+12, number(b.value.median))
	}
	return text.String(), (len(bars) + 1) * rowHeight
}
