package wire

import (
	"fmt"
	"regexp"
	"strings"
	"testing"

	"github.com/geminga-mq/geminga/internal/wire/pb"
)

func FuzzSourcePosition(f *testing.F) {
	for _, seed := range []string{"12:0", "9223372036854775807:7", "9223372036854775808:7", "-1:3", "4:", "1:2:3", ""} {
		f.Add(seed, []byte("\x22\x03\x0a\x01"))
	}
	short := regexp.MustCompile(`^\d{1,18}:\d{1,18}$`)
	f.Fuzz(func(t *testing.T, position string, junk []byte) {
		if ledger, entry, _ := SourcePosition(FromParts(junk, nil)); ledger < 0 || entry < 0 {
			t.Fatalf("%q gives %d:%d", junk, ledger, entry)
		}
		ledger, entry, ok := SourcePosition(FromParts(marshal(t, &pb.Metadata{Properties: []*pb.Property{
			{Key: new(sourcePositionKey), Value: new("5:5")}, {Key: new(sourcePositionKey), Value: &position}, {Key: new("k"), Value: new("6:6")},
		}}), nil))
		before, after, _ := strings.Cut(position, ":")
		same := func(n int64, text string) bool {
			return strings.TrimLeft(fmt.Sprint(n), "0") == strings.TrimLeft(text, "0")
		}
		if ok && (!same(ledger, before) || !same(entry, after)) || !ok && short.MatchString(position) {
			t.Fatalf("%q gives %d:%d, %t", position, ledger, entry, ok)
		}
	})
}
