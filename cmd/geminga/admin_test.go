package main

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/geminga-mq/geminga/cmd/geminga/internal/admincmd"
	"github.com/geminga-mq/geminga/internal/auth"
	"github.com/geminga-mq/geminga/policy"
)

// adminOfStandalone runs a node in this process, and returns a way to run commands against it.
func adminOfStandalone(t *testing.T) func(words string) (code int, stdout, stderr string) {
	ctx, stop := context.WithCancel(context.Background())
	printed, output := io.Pipe()
	node, stopped := rootCommand(), make(chan struct{})
	node.SetArgs([]string{"standalone", "--dir", t.TempDir(), "--pulsar-port", "0", "--http-port", "0", "--log-level", "error"})
	node.SetOut(output)
	go func() {
		defer close(stopped)
		defer output.Close()
		execute(ctx, node)
	}()
	t.Cleanup(func() {
		stop()
		_, _ = io.Copy(io.Discard, printed)
		<-stopped
	})
	line, err := bufio.NewReader(printed).ReadString('\n')
	if err != nil {
		t.Fatal(err)
	}
	t.Setenv("GEMINGA_URL", regexp.MustCompile(`http://\S+`).FindString(line))
	return func(words string) (int, string, string) {
		var stdout, stderr strings.Builder
		root := rootCommand()
		root.SetArgs(strings.Fields(words))
		root.SetOut(&stdout)
		root.SetErr(&stderr)
		code := execute(t.Context(), root)
		return code, strings.Join(strings.Fields(stdout.String()), " "), stderr.String()
	}
}

func TestAdmin(t *testing.T) {
	run := adminOfStandalone(t)
	const odd = "acme/shop/é%20+?"
	for _, step := range []struct {
		words string
		code  int
		want  string // all that it prints, or part of its error
	}{
		{"tenants create acme -r ops", 0, ""},
		{"tenants update acme -r ops,dev", 0, ""},
		{"tenants get acme", 0, `{ "adminRoles": [ "dev", "ops" ], "allowedClusters": [ "standalone" ] }`},
		{"tenants set-storage-quota acme -s 2G", 0, ""},
		{"tenants get-storage-quota acme", 0, "2147483648"},
		{"namespaces create acme/shop -b 2", 0, ""},
		{"namespaces list acme", 0, "acme/shop"},
		{"namespaces get-retention acme/shop", 0, "null"},
		{"namespaces set-retention acme/shop -t 90s -s 1K", 0, ""},
		{"namespaces get-retention acme/shop", 0, `{ "retentionTimeInMinutes": 2, "retentionSizeInMB": 1 }`},
		{"namespaces set-deduplication acme/shop", 2, "enable or disable"},
		{"namespaces set-delayed-delivery acme/shop --maxDelay 7d", 2, "enable or disable"},
		{"topicPolicies set-delayed-delivery acme/shop/orders --time 1s", 2, "enable or disable"},
		{"namespaces set-message-ttl-from-due-time acme/shop", 2, "enable or disable"},
		{"namespaces set-deduplication acme/shop --disable", 0, ""},
		{"namespaces get-deduplication acme/shop", 0, "false"},
		{"namespaces set-backlog-quota acme/shop --limitTime 1h -p producer_exception", 2, "needs --limit"},
		{"namespaces set-properties acme/shop -p a=1,2 -p b=x=y", 0, ""},
		{"namespaces get-properties acme/shop", 0, `{ "a": "1,2", "b": "x=y" }`},
		{"namespaces set-dispatch-rate acme/shop --msg-dispatch-rate 9 --relative-to-publish-rate", 0, ""},
		{"namespaces get-dispatch-rate acme/shop", 0,
			`{ "dispatchThrottlingRateInMsg": 9, "dispatchThrottlingRateInByte": -1, "ratePeriodInSecond": 1, "relativeToPublishRate": true }`},
		{"namespaces unload acme/shop", 0, ""},
		{"topics create " + odd + " -m owner=me", 0, ""},
		{"topics get-properties " + odd, 0, `{ "owner": "me" }`},
		{"topics create-subscription " + odd + " -s a%2Fb/c+", 0, ""},
		{"topics subscriptions persistent://" + odd, 0, "a%2Fb/c+"},
		{"topicPolicies set-message-ttl " + odd + " -t 1h --global", 0, ""},
		{"topicPolicies get-message-ttl " + odd, 0, "null"},
		{"topicPolicies get-message-ttl " + odd + " --applied", 0, "3600"},
		{"namespaces create acme/standalone/shop", 0, ""},
		{"namespaces list acme", 0, "acme/shop acme/standalone/shop"},
		{"namespaces get-retention acme/standalone/shop", 0, "null"},
		{"namespaces delete acme/standalone/shop", 0, ""},
		{"topics create-partitioned-topic persistent://sample/standalone/ns1/t -p 1", 0, ""},
		{"topics list sample/standalone/ns1", 0, "persistent://sample/standalone/ns1/t-partition-0"},
		{"conflicts", 0, ""},
		{"tenants delete acme", 1, "still has namespaces"},
	} {
		code, stdout, stderr := run("admin " + step.words)
		if code != step.code || code == 0 && stdout != step.want || code != 0 && !strings.Contains(stderr, step.want) {
			t.Errorf("%s: exit %d with %q %q, want %d with %q", step.words, code, stdout, stderr, step.code, step.want)
		}
	}
	for typed, want := range map[string]string{"ac": "acme/", "acme/": "acme/shop/", "persistent://acme/shop/é": "persistent://" + odd} {
		if _, offers, _ := run("__complete admin topics stats " + typed); !strings.HasPrefix(offers, want+" :") {
			t.Errorf("%s is completed to %q, want %q", typed, offers, want)
		}
	}
	if _, offers, _ := run("__complete admin namespaces set-clusters acme/shop --clusters other,stand"); !strings.HasPrefix(offers, "other,standalone :") {
		t.Errorf("a list of regions is completed to %q", offers)
	}
	if code, _, stderr := run("admin tenants delete acme -f"); code != 0 {
		t.Error(stderr)
	}
}

func TestAdminSaysWhatHadNoEffect(t *testing.T) {
	run := adminOfStandalone(t)
	const split = "namespaces split-bundle public/default -b 0x00000000_0x40000000 --split-algorithm-name specified_positions_divide --split-boundaries "
	for _, step := range []struct {
		words  string
		code   int
		stderr string
	}{
		{"bookies set-bookie-rack -b standalone-1 -r r1", 0, ""},
		{"bookies set-bookie-rack -b standalnoe-1 -r r1", 0, "until a bookie named standalnoe-1 joins"},
		{"bookies set-bookie-rack -b standalone-1 --rack=", 2, "name a rack"},
		{"bookies set-bookie-rack -b standalone-1 -r /", 2, "name a rack"},
		{split + "0x50000000", 0, "the position 1342177280, which is not inside the bundle"},
		{split + "half", 2, "write hashes"},
		{split + "0x10000000,536870912", 0, ""},
	} {
		code, _, stderr := run("admin " + step.words)
		if code != step.code || !strings.Contains(stderr, step.stderr) || step.stderr == "" && stderr != "" {
			t.Errorf("%s: exit %d with %q, want %d with %q", step.words, code, stderr, step.code, step.stderr)
		}
	}
	if _, bundles, _ := run("admin namespaces bundles public/default"); !strings.Contains(bundles, `"0x10000000", "0x20000000"`) {
		t.Errorf("the bundles are %s", bundles)
	}
}

// Every verb's example is run as the help shows it, in the order of a script that says what each must print.
func TestEveryAdminExampleIsUnderstood(t *testing.T) {
	script, err := os.ReadFile("testdata/admin_examples.txt")
	if err != nil {
		t.Fatal(err)
	}
	adminOfStandalone(t)
	_, public, err := auth.NewKeyPair("ES256")
	t.Chdir(t.TempDir())
	if err := cmp.Or(err, os.WriteFile("acme.pem", public, 0o600), os.WriteFile("schema.json", []byte(`{"type": "STRING"}`), 0o600)); err != nil {
		t.Fatal(err)
	}
	examples := adminExamples()
	unused := maps.Clone(examples)
	for line := range strings.Lines(withOtherPolicies(string(script))) {
		verb, want, _ := strings.Cut(strings.TrimSpace(line), " => ")
		if verb == "" || verb[0] == '#' {
			continue
		}
		delete(unused, verb)
		command := strings.TrimPrefix(cmp.Or(examples[verb], verb), "geminga ")
		code, stdout, stderr := invoke(t.Context(), strings.Fields(command)...)
		got := strings.Join(strings.Fields(stdout+stderr), " ")
		if code != 0 {
			got = fmt.Sprint("exit ", code, " ", got)
		}
		pattern := "^" + strings.ReplaceAll(regexp.QuoteMeta(want), "…", ".*") + "$"
		if !regexp.MustCompile(pattern).MatchString(got) {
			t.Errorf("%s:\n got %s\nwant %s", command, got, want)
		}
	}
	for verb := range unused {
		t.Errorf("the script does not run the example of %s", verb)
	}
}

// withOtherPolicies spells out the script's steps for the policies that it does not name.
func withOtherPolicies(script string) string {
	for noun, level := range map[string]policy.Level{"namespaces": policy.NamespaceLevel, "topicPolicies": policy.TopicLevel} {
		var steps strings.Builder
		for _, spec := range policy.Specs(level) {
			set, get := noun+" set-"+spec.Command, noun+" get-"+spec.Command
			if spec.Command == "" || regexp.MustCompile(`(?m)^`+set+`( |$)`).MatchString(script) {
				continue
			}
			var example bytes.Buffer
			_ = json.Indent(&example, []byte(spec.Example), "", " ") // what is no JSON matches no output
			fmt.Fprintf(&steps, "%s\n%s => %s\n", set, get, strings.Join(strings.Fields(example.String()), " "))
			fmt.Fprintf(&steps, "%s %s-%s\n%s => null\n", noun, spec.RemoveVerb, spec.Command, get)
		}
		script = strings.Replace(script, noun+" OTHER-POLICIES\n", steps.String(), 1)
	}
	return script
}

// adminExamples returns the example of each noun and verb. Only those of clusters keep the names of other regions.
func adminExamples() map[string]string {
	here := strings.NewReplacer("'", "", "us-west,eu-central", "standalone", "us-west-[12]", "standalone-1", "us-west", "standalone")
	examples := map[string]string{}
	for _, noun := range admincmd.Command().Commands() {
		for _, verb := range noun.Commands() {
			example := strings.TrimSpace(verb.Example)
			if noun.Name() != "clusters" {
				example = here.Replace(example)
			}
			examples[noun.Name()+" "+verb.Name()] = example
		}
	}
	return examples
}
