package e2e

import (
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"
)

var servingLine = regexp.MustCompile(`(\S+) serves clients at (\S+) and the admin API at (\S+)\n`)

// serve starts a node in the foreground, and waits until it has printed its addresses.
func serve(t *testing.T, args ...string) (*daemon, node) {
	t.Helper()
	d := launch(t, geminga(t, args...))
	var match []string
	d.await(func() error {
		match = servingLine.FindStringSubmatch(d.printed())
		if match == nil {
			return fmt.Errorf("it printed only %q", d.printed())
		}
		return nil
	})
	return d, node{Name: match[1], Pulsar: match[2], HTTP: match[3], t: t}
}

func standalone(dir string, args ...string) []string {
	return append([]string{"standalone", "--dir", dir, "--pulsar-port", "0", "--http-port", "0"}, args...)
}

// command runs a client command against the node.
func (n node) command(words, input string) result {
	n.t.Helper()
	return run(n.t, geminga(n.t, append(strings.Fields(words), "--url", n.HTTP)...), input)
}

func TestProduceAndConsume(t *testing.T) {
	t.Parallel()
	_, n := serve(t, standalone(t.TempDir())...)
	n.command("consume lines -s s --idle-timeout 1ms", "").succeeds()

	long := strings.Repeat("x", 4<<20)
	n.command("produce lines", "\ufeffone\r\n\r\n zwei \xff\nthree\n"+long+"\nlast").succeeds()
	check(t, equal("first lines", n.command("consume lines -s s -n 3", "").succeeds(), "one\n\n zwei \xff\n"))
	// The rest of a batch is still there, also for a consumer that comes in by the binary protocol.
	rest := run(t, geminga(t, "consume", "persistent://public/default/lines", "-s", "s", "-n", "3", "--url", n.Pulsar), "").succeeds()
	if rest != "three\n"+long+"\nlast\n" {
		t.Errorf("got %d bytes, starting with %.20q", len(rest), rest)
	}
	check(t, equal("backlog", n.stats("public/default/lines").Subscriptions["s"].MsgBacklog, 0))
	n.command("consume lines -s s -n 1 --idle-timeout 100ms", "").fails(1, "only 0 of 1 messages came")

	n.command("consume lines -s late --position latest --idle-timeout 1ms", "").succeeds()
	n.command("produce lines --key k --property a=b=c -p d=", "<é>\n\xff\n").succeeds()
	var got []string
	for line := range strings.Lines(n.command("consume lines -s late --type Shared -n 2 --json", "").succeeds()) {
		var record struct {
			Key, Payload, PayloadBase64 string
			Properties                  map[string]string
		}
		check(t, json.Unmarshal([]byte(line), &record))
		got = append(got, fmt.Sprint(record))
	}
	check(t, equal("records", strings.Join(got, " "), "{k <é>  map[a:b=c d:]} {k  /w== map[a:b=c d:]}"))

	var many strings.Builder
	for i := range 20_000 {
		fmt.Fprintln(&many, i)
	}
	n.command("produce lines", many.String()).succeeds()
	if n.command("consume lines -s late -n 20000", "").succeeds() != many.String() {
		t.Error("20,000 lines did not come back as they were sent")
	}
}

func TestProduceChoosesRegions(t *testing.T) {
	t.Parallel()
	d := up(t)
	const topic = "public/global/chosen"
	d.retain(topic)
	d.in(west).command("produce "+topic+" --disable-replication", "home").succeeds()
	d.in(west).command("produce "+topic+" --replicate-to "+eu, "to eu").succeeds()
	d.in(west).command("produce public/default/t --replicate-to "+eu, "a").fails(1, "public/default is not replicated from us-west to eu-central")
	d.in(west).command("produce "+topic, "to all").succeeds()
	check(t, equal("in eu", d.in(eu).command("consume "+topic+" -s test -n 2", "").succeeds(), "to eu\nto all\n"))
	if record := d.in(south).command("consume "+topic+" -s test -n 1 --json", "").succeeds(); !strings.Contains(record, `"replicatedFrom":"us-west","payload":"to all"`) {
		t.Errorf("in south: %s", record)
	}
}

func TestClientCommandsExplainFailures(t *testing.T) {
	t.Parallel()
	d := up(t, "--regions", west)
	n := d.in(west)
	n.subscribe("held")
	n.command("consume held -s "+subscription, "").fails(1, "cannot subscribe to persistent://public/default/held: ")
	n.command("produce held", "fits\n"+strings.Repeat("x", 6<<20)+"\nnever sent\n").fails(1, "line 2 has no receipt: at 6291456 bytes it is too large")
	check(t, equal("messages stored", n.stats("public/default/held").MsgCounterIn, 1))
	for _, url := range []string{n.HTTP, n.Pulsar} {
		run(t, geminga(t, "produce", "public/nowhere/t", "--url", url), "a").fails(1, "does not exist")
	}
	run(t, geminga(t, "produce", "t", "--url", strings.Replace(n.Pulsar, "pulsar", "http", 1)), "a").fails(1, "write "+n.Pulsar)
	run(t, geminga(t, "produce", "t", "--url", strings.Replace(n.HTTP, "http", "pulsar", 1)), "a").fails(1, "write "+n.HTTP)
	n.command("produce t --replicate-to us-wset", "a").fails(2, `there is no region "us-wset"; the regions are us-west`)
	stranger := httptest.NewServer(http.NotFoundHandler())
	defer stranger.Close()
	run(t, geminga(t, "produce", "t", "--url", stranger.URL), "a").fails(1, "is some other web server")

	// The node dies after one receipt, with more input to come.
	input, keyboard, err := os.Pipe()
	check(t, err)
	defer input.Close()
	cmd := geminga(t, "produce", "typed", "--url", n.HTTP, "--timeout", "3s")
	cmd.Stdin = input
	consumer := n.subscribe("typed")
	producing := launch(t, cmd)
	fmt.Fprintln(keyboard, "stored")
	_, err = consumer.Receive(deadline(t))
	check(t, err)
	d.fault("kill", west)
	fmt.Fprintln(keyboard, "lost")
	keyboard.Close()
	if err := producing.Outcome(); fmt.Sprint(err) != "exit status 1" || !strings.Contains(producing.printed(), "has no receipt") {
		t.Errorf("produce ended with %v", err)
	}

	n.command("produce t", "a").fails(1, "cannot reach "+n.HTTP)
	run(t, geminga(t, "consume", "t", "-s", "s", "--url", n.Pulsar), "").fails(1, "cannot reach "+n.Pulsar)
	d.fault("start", west)
	d.fault("pause", west)
	n.command("produce t --timeout 200ms", "a").fails(1, "does not answer")
	run(t, geminga(t, "produce", "t", "--timeout", "200ms", "--url", n.Pulsar), "a").fails(1, "does not answer")
	d.fault("resume", west)
}

func TestStandaloneKeepsItsDataAndGuardsIt(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	first, n := serve(t, standalone(dir)...)
	check(t, equal("health", n.get("/admin/v2/brokers/health"), "ok"))
	n.subscribe("kept").Close()
	n.publish("kept", "a")

	run(t, geminga(t, standalone(dir)...), "").fails(1, "in use")
	busy, err := net.Listen("tcp", "127.0.0.1:0")
	check(t, err)
	defer busy.Close()
	port := strconv.Itoa(busy.Addr().(*net.TCPAddr).Port)
	for _, flag := range []string{"--pulsar-port", "--http-port"} {
		run(t, geminga(t, standalone(t.TempDir(), flag, port)...), "").fails(1, port)
	}
	run(t, geminga(t, "up", "--dir", t.TempDir(), "--base-port", port), "").fails(1, port)

	check(t, first.Stop(patience))
	_, n = serve(t, standalone(dir)...)
	n.expect("kept", "a")
}

func TestServeReadsAFileSavedOnWindows(t *testing.T) {
	t.Parallel()
	path := filepath.Join(t.TempDir(), "node.yaml")
	text := "\ufeff" + strings.ReplaceAll(`region: north
listen: {pulsar: "127.0.0.1:0", http: "127.0.0.1:0", node: "127.0.0.1:0", geo: "127.0.0.1:0"}
bootstrap:
  tenants: [{name: shop, regions: [north]}]
  namespaces: [{name: shop/orders, regions: [north]}]
broker:
  maxMessageSize: 64 kib
`, "\n", "\r\n")
	check(t, os.WriteFile(path, []byte(text), 0o600))
	_, n := serve(t, "serve", "--config", path, "--dir", t.TempDir(), "--node", "chosen")
	check(t, equal("node", n.Name, "chosen"))
	n.command("produce shop/orders/t", strings.Repeat("x", 60<<10)).succeeds()
	n.command("produce shop/orders/t", strings.Repeat("x", 70<<10)).fails(1, "too large")

	mistyped := geminga(t, "serve", "--config", path, "--dir", t.TempDir())
	mistyped.Env = append(os.Environ(), "GEMINGA_LOG_LEVL=debug")
	run(t, mistyped, "").fails(1, "the nearest is GEMINGA_LOG_LEVEL")
	check(t, os.WriteFile(path, []byte(text+"  keepAliv: 1s\r\n"), 0o600))
	run(t, geminga(t, "serve", "--config", path), "").fails(1, `line 8: there is no setting "broker.keepAliv"; the nearest is "broker.keepAlive"`)
}

func TestVersion(t *testing.T) {
	if got := run(t, geminga(t, "version"), "").succeeds(); !regexp.MustCompile(`^geminga \d+\.\d+\.\d+\S*\n$`).MatchString(got) {
		t.Errorf("got %q", got)
	}
}
