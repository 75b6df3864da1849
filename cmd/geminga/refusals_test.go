package main

import (
	"context"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"
)

func TestBadInputGetsOneSentenceThatSaysWhatToDo(t *testing.T) {
	secret := filepath.Join(t.TempDir(), "secret")
	expect(t, "tokens create-secret-key -o "+secret, 0, "")
	root, stranger := expect(t, "tokens create -s root --secret-key "+secret, 0, ""), expect(t, "tokens create -s stranger --secret-key "+secret, 0, "")
	t.Setenv("GEMINGA_AUTH_TOKENS_SECRET_FILE", secret)
	t.Setenv("GEMINGA_AUTH_SUPERUSERS", "root")
	adminOfStandalone(t)
	web := os.Getenv("GEMINGA_URL")
	binary := regexp.MustCompile(`pulsar://[\w.:]+`).FindString(expect(t, "admin topics lookup t --token "+root, 0, "pulsar://"))

	// It takes connections, and never answers.
	mute, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer mute.Close()

	check := func(line, flags, want string) {
		t.Helper()
		args := strings.Fields(line)
		if query, isSQL := strings.CutPrefix(line, "sql "); isSQL {
			args = []string{"sql", query}
		}
		ctx, cancel := context.WithTimeout(t.Context(), 20*time.Second)
		defer cancel()
		code, _, got := invoke(ctx, append(args, strings.Fields(flags)...)...)
		if code != 1 || !strings.Contains(got, want) || strings.Count(got, "\n") != 1 || len(got) > 350 ||
			regexp.MustCompile(`\. [A-Z]|Code: |server error|goroutine|[{}]|context deadline`).MatchString(got) {
			t.Errorf("geminga %s %.50s: exit %d with %q, want one sentence with %q", line, flags, code, got, want)
		}
	}
	commands := []string{
		"produce t", "consume t -s s", "admin tenants list", "status", "drain a", "retire a", "failover public/default --from a --to b",
		"ledgers list", "ledgers show 1", "ledgers usage", "ledgers verify", "sql SELECT * FROM t",
	}
	for i, command := range commands {
		addresses := []string{web}
		if i < 2 {
			addresses = append(addresses, binary)
		}
		for _, address := range addresses {
			scheme, _, _ := strings.Cut(address, ":")
			check(command, "--url "+address, "--token-file")
			check(command, "--url "+address+" --token wrong", "--token-file")
			check(command, "--url "+address+" --token "+stranger, "another token")
			check(command, "--url "+scheme+"://127.0.0.1:1", "start a node")
			check(command, "--timeout 20ms --url "+scheme+"://"+mute.Addr().String(), "check the node")
		}
	}
	for _, command := range commands[2:] {
		check(command, "--url "+strings.TrimPrefix(binary, "pulsar://"), "a node's HTTP port")
	}
	for command, want := range map[string]string{
		"admin topics stats absent":               "geminga admin topics list public/default",
		"ledgers list --topic absent":             "geminga admin topics list public/default",
		"ledgers verify --topic absent":           "geminga admin topics list public/default",
		"ledgers verify --tenant absent":          "geminga admin tenants list",
		"ledgers usage --namespace public/absent": "geminga admin namespaces list TENANT",
		"sql SELECT * FROM absent":                "geminga admin topics list public/default",
		`sql SELECT * FROM "public/absent/t"`:     "geminga admin namespaces list TENANT",
		"produce public/absent/t":                 "geminga admin",
		"consume public/absent/t -s s":            "geminga admin",
		"admin tenants get absent":                "geminga admin tenants list",
		"ledgers show 1":                          "geminga ledgers list",
		"ledgers show 1 --dir " + os.TempDir():    "the one that holds node.json",
		"drain absent":                            "geminga status",
		"sql SELEC 1":                             "write a SELECT",
		"sql SELECT FROM":                         "correct it",
		"sql SELECT * FROM public/default/t":      "in double quotes",
		`sql SELECT "colour" FROM t`:              "use one of id, time, key",
		`sql SELECT * FROM "a/b"`:                 `name a table like`,
	} {
		check(command, "--token "+root, want)
	}
}
