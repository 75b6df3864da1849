package plan

import (
	"strings"
	"testing"
)

func TestSlipsOfPastedTextAreNamed(t *testing.T) {
	for text, want := range map[string]string{
		"```yaml\nsteps: [wait 1s]\n```\n":  "line 1 is a Markdown code fence",
		"about:\u00a0x\nsteps: [wait 1s]\n": "line 1 has a no-break space",
		"steps:\n\t- wait 1s\n":             "line 2 has a tab",
	} {
		if _, err := Parse("trial", []byte(text)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %q", text, err, want)
		}
	}
}
