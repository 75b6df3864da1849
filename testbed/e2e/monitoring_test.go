package e2e

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

type logLine struct {
	Level, Msg, Error string
	Repeats           int
	HTTP, Pulsar      []string
}

// jsonLines fails unless every line of a log is JSON.
func jsonLines(t testing.TB, log string) (lines []logLine) {
	t.Helper()
	for text := range strings.Lines(log) {
		var line logLine
		if err := json.Unmarshal([]byte(text), &line); err != nil || line.Level == "" || line.Msg == "" {
			t.Fatalf("this is no line of a JSON log: %q: %v", text, err)
		}
		lines = append(lines, line)
	}
	return lines
}

// probes checks the answers to /healthz and /readyz.
func (n node) probes(ready bool) error {
	alive, err := n.request(http.MethodGet, "/healthz")
	if err := cmp.Or(err, equal("/healthz", alive, "ok\n")); err != nil {
		return err
	}
	answer, err := n.request(http.MethodGet, "/readyz")
	if ready {
		return cmp.Or(err, equal("/readyz", answer, "ok\n"))
	}
	return equal(fmt.Sprint("/readyz refuses, with ", err), err != nil && strings.HasSuffix(err.Error(), "503 Service Unavailable: not ready\n"), true)
}

// It runs by itself: nodes that other tests starve of CPU are not healthy, and are right to say so.
func TestAHealthyStartWorkAndStopWarnOfNothing(t *testing.T) {
	d := upWith(t, []string{"GEMINGA_LOG_FORMAT=json"}, "--nodes", "3", "--regions", west+","+eu)
	const topic = "public/global/quiet"
	there := d.cluster(eu)[1]
	there.subscribe(topic).Close()
	d.cluster(west)[0].publish(topic, "a", "b")
	there.expect(topic, "a", "b")
	check(t, there.probes(true))
	check(t, d.Stop(patience))

	logs, _ := filepath.Glob(filepath.Join(d.dir, "*", "geminga.log"))
	check(t, equal("logs", len(logs), 6))
	for _, path := range logs {
		text, err := os.ReadFile(path)
		check(t, err)
		for _, line := range jsonLines(t, string(text)) {
			if line.Level != "INFO" {
				t.Errorf("%s has %+v", path, line)
			}
		}
	}
}

func TestProbesAndMetricsOfANodeWithAndWithoutItsRegion(t *testing.T) {
	t.Parallel()
	f := &servedRegion{t: t, dir: t.TempDir(), nodes: map[string]node{}, daemons: map[string]*daemon{}, file: oneRegion}
	f.list("a", "b", "c")
	a, first := f.nodes["a"], f.launch("a")
	first.await(func() error { return a.probes(false) })
	f.start("b", "c")
	first.await(func() error { return a.probes(true) })
	a.publish("public/default/t", "kept on three")
	check(t, cmp.Or(equal("degraded", a.metric("geminga_ledgers_degraded"), 0), equal("writable", a.metric("geminga_ledgers_writable"), 1)))

	f.daemons["b"].Kill()
	f.daemons["c"].Kill()
	first.await(func() error {
		return cmp.Or(
			equal("degraded", a.metric("geminga_ledgers_degraded") > 0, true), equal("writable", a.metric("geminga_ledgers_writable"), 0),
			equal("a death is a warning", strings.Contains(first.printed(), `level=WARN msg="a node is down" peer=b`), true),
			equal("b is down", strings.Contains(a.get("/metrics"), `geminga_node_peer_up{cluster="us-west",peer="b"} 0`), true))
	})
	check(t, a.probes(false))
	first.Kill() // with no quorum to hand over to, a stop is slow
}

func TestAJSONLogStaysShortAndJSONThroughFaults(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	secret := filepath.Join(dir, "secret")
	check(t, os.WriteFile(secret, []byte(strings.Repeat("s3cret! ", 8)), 0o600))
	args := []string{"standalone", "--dir", filepath.Join(dir, "data"), "--pulsar-port", "0", "--http-port", "0", "--set", "log.format=json", "--set", "auth.tokens.secretFile=" + secret}
	d := launch(t, geminga(t, args...))
	d.await(func() error { return equal("it serves", strings.HasSuffix(d.printed(), "]}\n"), true) })
	lines := jsonLines(t, d.printed())
	n := node{Name: "standalone", HTTP: lines[len(lines)-1].HTTP[0], Pulsar: lines[len(lines)-1].Pulsar[0], t: t}
	_, err := n.request(http.MethodGet, "/metrics")
	check(t, cmp.Or(equal("metrics need credentials", err != nil, true), n.probes(true)))

	const strays = 200
	for range strays {
		conn, err := net.Dial("tcp", strings.TrimPrefix(n.Pulsar, "pulsar://"))
		check(t, err)
		_, err = io.WriteString(conn, "GET / HTTP/1.1\r\n\r\n")
		check(t, err)
		_, _ = io.Copy(io.Discard, conn) // until the node hangs up
		conn.Close()
	}

	second := run(t, geminga(t, args...), "")
	last := jsonLines(t, second.stdout+second.stderr)
	check(t, cmp.Or(equal("exit code on a folder in use", second.code, 1), equal("its lines", len(last), 1)))
	check(t, cmp.Or(equal("its level", last[0].Level, "ERROR"), equal("it gives the cause", last[0].Error != "", true)))

	check(t, d.Stop(patience))
	told, lines := 0, jsonLines(t, d.printed())
	for _, line := range lines {
		if line.Level == "WARN" {
			told += max(line.Repeats, 1)
		}
	}
	check(t, cmp.Or(equal("faults told of", told, strays), equal("the log is short", len(lines) < strays/10, true)))
}
