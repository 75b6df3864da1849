package e2e

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"
)

// suggestions returns the commands that up printed for the user to try.
func (d *deployment) suggestions() []string {
	commands := regexp.MustCompile(`(?m)^  .* --url .*$`).FindAllString(d.printed(), -1)
	check(d.t, equal("commands suggested", len(commands), 2))
	return commands
}

func (d *deployment) followSuggestions(dir string) {
	var output string
	for _, command := range d.suggestions() {
		shell := exec.Command("/bin/sh", "-c", command)
		shell.Dir = dir
		output = run(d.t, shell, "").succeeds()
	}
	check(d.t, equal("output of the second command", output, "hello\n"))
}

// awaitGone waits until the nodes have let go of their ports. A paused node keeps its own, and a
// process id proves less: an orphan's lingers until someone reaps it.
func awaitGone(t *testing.T, nodes ...node) {
	t.Helper()
	for _, n := range nodes {
		eventually(t, func() error {
			listener, err := net.Listen("tcp", strings.TrimPrefix(n.HTTP, "http://"))
			if err != nil {
				return fmt.Errorf("%s lives on: %w", n.Name, err)
			}
			return listener.Close()
		})
	}
}

func TestUpProvesItself(t *testing.T) {
	t.Parallel()
	d := up(t)
	proof := regexp.MustCompile(`sent in us-west was read in eu-central after [\d.]+ ms and in ap-south after [\d.]+ ms`)
	if !proof.MatchString(d.printed()) {
		t.Error("no proof was printed")
	}
	for _, region := range regions {
		n := d.in(region)
		check(t, equal("folder", n.Dir, filepath.Join(d.dir, region+"-1")))
		if !strings.Contains(d.printed(), n.Pulsar) || !strings.Contains(d.printed(), n.HTTP) {
			t.Errorf("the addresses of %s were not printed", region)
		}
		eventually(t, func() error {
			return equal("subscriptions left in "+region, len(n.stats("public/global/geminga-up").Subscriptions), 0)
		})
	}
	d.followSuggestions(t.TempDir())
}

func TestUpComesBackOnTheSameFolder(t *testing.T) {
	t.Parallel()
	first := up(t, "--regions", "east,north")
	const topic = "public/global/kept"
	east, north := first.in("east"), first.in("north")
	north.subscribe(topic).Close()
	east.publish(topic, "a")
	run(t, geminga(t, "up", "--dir", first.dir, "--base-port", "0"), "").fails(1, "is in use by another `geminga up`")
	run(t, geminga(t, "fault", "--dir", first.dir, "cut", "east", "north-1"), "").succeeds()
	run(t, geminga(t, "fault", "--dir", first.dir, "kill", "mars"), "").fails(2, `there is no region or node "mars"`)
	east.publish(topic, "b")

	check(t, syscall.Kill(first.PID(), syscall.SIGINT))
	check(t, first.Outcome())
	if strings.Contains(first.printed(), "geminga: ") {
		t.Error("it did not stop cleanly")
	}
	for _, n := range []node{east, north} {
		check(t, equal("signalling "+n.Name, syscall.Kill(n.PID, 0), error(syscall.ESRCH)))
	}
	if _, err := os.Stat(filepath.Join(first.dir, "testbed.json")); err == nil {
		t.Error("testbed.json was left")
	}
	run(t, geminga(t, "fault", "--dir", first.dir, "heal"), "").fails(1, "no `geminga up` is running")

	second := startUp(t, first.dir, geminga(t, "up", "--dir", first.dir))
	second.in("north").expect(topic, "a", "b")
	second.in("east").publish(topic, "c")
	second.in("north").expect(topic, "a", "b", "c")
	check(t, second.Stop(patience))
}

func TestNoNodeOutlivesAKilledUp(t *testing.T) {
	t.Parallel()
	d := up(t, "--regions", west+","+eu)
	const topic = "public/default/kept"
	d.in(west).subscribe(topic).Close()
	d.in(west).publish(topic, "a")
	d.fault("pause", eu)
	nodes := []node{d.in(west), d.in(eu)}
	d.Kill()
	awaitGone(t, nodes...)
	startUp(t, d.dir, geminga(t, "up", "--dir", d.dir)).in(west).expect(topic, "a")
}

func TestUpUnderGoRun(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	dir := t.TempDir()
	cmd := exec.Command("go", "run", "./cmd/geminga", "up", "--dir", dir, "--base-port", "0", "--regions", west)
	cmd.Dir = moduleRoot
	d := startUp(t, dir, cmd)
	if command := d.suggestions()[1]; !strings.HasPrefix(command, "  go run ./cmd/geminga consume ") {
		t.Errorf("it suggests %s", command)
	}
	d.followSuggestions(moduleRoot)

	n := d.in(west)
	d.Kill() // only the go command
	awaitGone(t, n)
	eventually(t, func() error { return equal("signalling the node", syscall.Kill(n.PID, 0), error(syscall.ESRCH)) })
}
