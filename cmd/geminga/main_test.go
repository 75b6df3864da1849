package main

import (
	"bytes"
	"os"
	"strings"
	"testing"
)

// None of these gets as far as the network.
func TestWrongCommandLines(t *testing.T) {
	t.Chdir(t.TempDir())
	if err := os.WriteFile("typo.yaml", []byte("region: a\ndataDri: b\n"), 0o600); err != nil {
		t.Fatal(err)
	}
	for _, test := range []struct {
		words string
		code  int
		want  string
	}{
		{"prodcue t", 2, `there is no command "prodcue"; the nearest is "produce"`},
		{"help me", 2, `there is no command "me"`},
		{"version now", 2, `version takes only flags`},
		{"up --region a", 2, "unknown flag: --region; see `geminga up --help`"},
		{"up --regions a,,b", 2, "--regions: the region name is empty"},
		{"up --regions a,A", 2, "the name A comes twice"},
		{"up --regions ../a", 2, "--regions: the region name"},
		{"up --rtt 50", 2, "write a duration with its unit"},
		{"up --nodes 0", 2, "at least one node"},
		{"up --nodes 2", 2, "could not recover from losing either"},
		{"up --base-port 70000", 2, "a port is a number up to 65535"},
		{"up --dir typo.yaml", 1, "as a folder: not a directory"},
		{"fault", 2, "fault needs a verb"},
		{"fault melt a", 2, `there is no fault "melt"`},
		{"fault cut a", 2, "cut needs two targets"},
		{"fault wipe", 2, "wipe needs a target"},
		{"fault kill --one-way a", 2, "--one-way goes with cut"},
		{"fault cut --one-way a", 2, "cut needs two targets"},
		{"admin tenats list", 2, `the nearest is "tenants"`},
		{"admin tenants explode", 2, "see `geminga admin tenants --help`"},
		{"admin tenants get", 2, "get takes TENANT, as in `geminga admin tenants get acme`"},
		{"admin tenants get ../x", 2, "the tenant name"},
		{"admin namespaces set-retention a/b -t 1d", 2, "needs --size"},
		{"admin namespaces set-retention a/b -t 1d -s 1Q", 2, `--size cannot be "1Q"`},
		{"admin namespaces set-retention a/b -t 999999999999y -s 1G", 2, "too large"},
		{"admin namespaces set-retention a/b -t 1d -t 2d -s 1G", 2, "given twice"},
		{"admin namespaces set-deduplication a/b -e -d", 2, "contradicts"},
		{"bench", 2, "bench takes one of publish, consume, end-to-end, cross-region"},
		{"bench cross-region", 2, "needs --to-url"},
		{"bench publish --to-url a", 2, "--to-url goes with cross-region"},
		{"bench publish -n 1 --duration 1s", 2, "contradict"},
		{"bench publish --duration 0s", 2, "must be more than 0"},
		{"bench publish --size 7", 2, "the size must be from 8 bytes"},
		{"bench publish --rate NaN", 2, "the rate cannot be NaN"},
		{"bench publish --topics 0", 2, "--topics must be from 1"},
		{"bench publish --url pulsar://localhost", 2, "needs a node's http:// address"},
		{"bench consume --rate 5", 2, "try end-to-end"},
		{"drain", 2, "drain takes one node"},
		{"drain a/b", 2, "the node name"},
		{"drain a --url pulsar://127.0.0.1:1", 2, "http:// address"},
		{"fault kill a", 1, "no `geminga up` is running in geminga-data/up"},
		{"serve", 2, "serve needs --config FILE"},
		{"serve --config absent.yaml", 1, "cannot read the configuration file absent.yaml"},
		{"serve --config typo.yaml", 1, `typo.yaml, line 2: there is no setting "dataDri"; the nearest is "dataDir"`},
		{"standalone --set log.levle=info", 2, `the nearest is "log.level"`},
		{"standalone --log-level loud", 2, `--log-level: log.level cannot be "loud"`},
		{"standalone --http-port 70000", 2, "--http-port: listen.http cannot be"},
		{"produce", 2, "produce takes one topic"},
		{"produce a/b", 2, `"a/b"`},
		{"produce t -p colour", 2, "--property takes name=value"},
		{"produce t --replicate-to a --disable-replication", 2, "contradict"},
		{"produce t --url ftp://127.0.0.1", 2, "is no node's address"},
		{"consume t", 2, "add -s NAME"},
		{"consume t -s s -t sole", 2, "write one of exclusive, failover, shared"},
		{"consume t -s s -p middle", 2, "write one of earliest, latest"},
		{"consume t -s s -n -1", 2, "--count cannot be negative"},
	} {
		var stdout, stderr bytes.Buffer
		root := rootCommand()
		root.SetArgs(strings.Fields(test.words))
		root.SetOut(&stdout)
		root.SetErr(&stderr)
		code, got := execute(t.Context(), root), stderr.String()
		if code != test.code || !strings.Contains(got, test.want) || strings.Count(got, "\n") != 1 || stdout.Len() > 0 {
			t.Errorf("geminga %s: exit %d with %q, want %d with one line that has %q", test.words, code, got, test.code, test.want)
		}
	}
	if _, err := os.Stat("geminga-data"); err == nil {
		t.Error("a refused command made a data folder")
	}
}
