package main

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestCheckAcceptsTheExamplesAndEveryDrill(t *testing.T) {
	for pattern, want := range map[string]string{
		"../../testbed/drills/*.yaml":        "is a valid drill",
		"../../configs/three-regions/*.yaml": "is a valid configuration",
		"../../configs/standalone.yaml":      "for standalone-1 of the region standalone",
		"../../configs/three-nodes.yaml":     "for us-west-1, us-west-2, us-west-3 of the region us-west",
	} {
		files, _ := filepath.Glob(pattern)
		if len(files) == 0 {
			t.Errorf("nothing matches %s", pattern)
		}
		for _, file := range files {
			expect(t, "check "+file, 0, want)
		}
	}
}

func TestCheckNamesTheFaultAndStartsNothing(t *testing.T) {
	t.Chdir(t.TempDir())
	for _, c := range []struct {
		text, flags string
		code        int
		words       string
	}{
		{"region: a\ndataDir: data\n", "", 0, "for a-1 of the region a"},
		{"\uFEFFregion: a\r\ndataDir: data # steps: none\r\n", "", 0, "for a-1 of the region a"},
		{"memoryBudget: 2GiB\n", "", 0, "for `geminga standalone`"},
		{"memoryBudget: lots\n", "", 1, "line 1: memoryBudget cannot be"},
		{"regions:\n- {name: b, geo: ['127.0.0.1:1']}\n", "", 1, "region must be set"},
		{"region: a\ndataDir: data\nstorge: {}\n", "", 1, `line 3: there is no setting "storge"; the nearest is "storage"`},
		{"region: a\ndataDir: data\n", "--set broker.keepAlive=1ms", 1, "broker.keepAlive is 1ms"},
		{"region: a\ndataDir: data\nauth: {tokens: {secretFile: gone}}\n", "", 1, "auth.tokens.secretFile: the file cannot be opened"},
		{"region: a\ndataDir: data\nauth: {tokens: {secretFile: gone}}\n", "--no-files", 0, "is a valid configuration"},
		{"region: a\ndataDir: data\nauth: {issuers: [{issuer: 'https://id.example'}]}\n", "", 1, "set auth.issuers[0].audience"},
		{"# Zookeeper quorum\nmetadataStoreUrl=\n\n# The port\nbrokerServicePort=6650\n", "", 1, "is a configuration of Apache Pulsar"},
		{"region=a\n", "", 1, `line 1: the file must hold settings, such as "region: ..."`},
		{"region=a\nlog:\n  level: info\n", "", 1, "line 1: this line has key=value"},
		{"steps:\n- wait 1s\n", "", 0, "is a valid drill"},
		{`{"rate": 100, "steps": ["wait 1s"]}`, "", 0, "is a valid drill"},
		{"steps:\n- kill nowhere-1\n", "", 1, "line 2"},
		{"", "", 1, "file is empty"},
		{"about: nothing\n", "", 1, "no `steps`"},
		{"steps:\n- wait 1s\n", "--node a-1", 2, "is a drill"},
	} {
		if err := os.WriteFile("file", []byte(c.text), 0o600); err != nil {
			t.Fatal(err)
		}
		expect(t, "check file "+c.flags, c.code, c.words)
	}
	expect(t, "check "+os.DevNull, 1, "is no regular file")
	expect(t, "check", 2, "takes one file")
	expect(t, "check missing", 1, "missing")
	if left, _ := filepath.Glob("*"); strings.Join(left, " ") != "file" {
		t.Errorf("check left %v", left)
	}
}
