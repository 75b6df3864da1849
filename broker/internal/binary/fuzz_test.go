package binary

import (
	"testing"

	"github.com/geminga-mq/geminga/internal/fuzztest"
	"github.com/geminga-mq/geminga/internal/names"
)

func FuzzPattern(f *testing.F) {
	for _, text := range []string{"persistent://public/default/t.*", `\Qpersistent://public/default/\E(a|b){2,9}`, "(?=x)", `((a{99}){9})\pL`} {
		f.Add(text)
	}
	topics := []names.Topic{{Persistent: true, Local: "t"}, {Persistent: true, Local: "t-partition-1"}}
	f.Fuzz(func(t *testing.T, text string) {
		p, ok := fuzztest.Decode(t, text, compilePattern)
		if picked := p.pick("public/default", topics, func(names.Topic) bool { return true }); ok && len(picked) == 1 {
			t.Fatalf("it tells a topic from its partition: %v", picked)
		}
	})
}
