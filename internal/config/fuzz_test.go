package config

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/geminga-mq/geminga/internal/fuzztest"
)

func FuzzFile(f *testing.F) {
	for _, name := range []string{"standalone.yaml", "three-nodes.yaml", "three-regions/us-west.yaml"} {
		text, err := os.ReadFile("../../configs/" + name)
		if err != nil {
			f.Fatal(err)
		}
		f.Add(text)
	}
	f.Add([]byte(minimal + "regions: [&a {name: east, geo: 'a:1, b:2'}, *a]\nlisten: {http: off}\n"))
	path := filepath.Join(f.TempDir(), "node.yaml")
	f.Fuzz(func(t *testing.T, text []byte) {
		if err := os.WriteFile(path, text, 0o600); err != nil {
			t.Fatal(err)
		}
		c, ok := fuzztest.Decode(t, text, func([]byte) (Config, error) { return Load(Default(), Sources{File: path}) })
		if ok && (c.Region == "" || c.DataDir == "" || c.Self().Name != c.Node) {
			t.Fatalf("no node can start with %+v", c)
		}
	})
}

func TestAliasesCannotMultiplyAFile(t *testing.T) {
	_, err := load(t, minimal+"regions: [&a {geo: ["+strings.Repeat("a,", 400)+"]}"+strings.Repeat(",*a", 400)+"]", Sources{})
	if err == nil || !strings.Contains(err.Error(), "more than 100000 values") {
		t.Fatalf("got %v", err)
	}
}

func TestANoBreakSpaceThatLeavesValidYAMLIsNamed(t *testing.T) {
	_, err := load(t, minimal+"log:\n  level:\u00a0debug\n", Sources{})
	if err == nil || !strings.Contains(err.Error(), "line 4: this line has a no-break space") {
		t.Fatalf("got %v", err)
	}
}

func FuzzVariable(f *testing.F) {
	f.Add("REGIONS=[{name: east, geo: 'a:1, b:2'}]")
	f.Add("STORAGE_CACHE_SIZE=2 gib")
	f.Add("LISTEN_HTTP=localhost:0")
	f.Fuzz(func(t *testing.T, variable string) {
		fuzztest.Decode(t, variable, func(variable string) (Config, error) {
			return Load(Standalone(), Sources{Environment: []string{"GEMINGA_" + variable}})
		})
	})
}

func FuzzQuantity(f *testing.F) {
	for _, text := range []string{"1.5GB", "64 MiB", "8388607TiB", "1h30m", ".5 days", "292y", "0"} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		size, _ := fuzztest.RoundTrip(t, text, parseSize, Size.String)
		d, ok := fuzztest.Decode(t, text, parseDuration)
		if size < 0 || d < 0 {
			t.Fatalf("it is %v, or %v", size, d)
		}
		// They round differently, in each of a duration's parts.
		if want, err := time.ParseDuration(text); ok && err == nil && (time.Duration(d)-want).Abs() > time.Duration(len(text))+want>>40 {
			t.Fatalf("got %v, and Go reads %v", d, want)
		}
	})
}
