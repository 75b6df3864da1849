package e2e

import (
	"bytes"
	"cmp"
	"context"
	"flag"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/geminga-mq/geminga/testbed/internal/poll"
	"github.com/geminga-mq/geminga/testbed/internal/process"
)

const (
	moduleRoot = "../.."
	// patience bounds every wait. It is only ever used up by a failure.
	patience = 90 * time.Second
)

var buildDir string

func TestMain(m *testing.M) {
	for _, variable := range os.Environ() {
		if name, _, _ := strings.Cut(variable, "="); strings.HasPrefix(name, "GEMINGA_") {
			os.Unsetenv(name)
		}
	}
	var err error
	if buildDir, err = os.MkdirTemp("", "geminga e2e"); err != nil { // the space tests quoting
		panic(err)
	}
	defer os.RemoveAll(buildDir)
	// Most tests wait for the nodes' timers, so more can run at once than there are cores. The command line wins over this.
	cores := runtime.GOMAXPROCS(0)
	if err := flag.Set("test.parallel", fmt.Sprint(max(cores, min(3*cores, 8)))); err != nil {
		panic(err)
	}
	m.Run()
}

// shortTier has the tests that also run under -short.
var shortTier = []string{"TestUpProvesItself", "TestProduceAndConsume", "TestMessagesGoOnlyWhereTheyAreMeantTo", "TestNoReceiptedMessageIsLostWithItsRegion"}

// skipIfShort is called by whatever starts a process.
func skipIfShort(t testing.TB) {
	t.Helper()
	if test, _, _ := strings.Cut(t.Name(), "/"); testing.Short() && !slices.Contains(shortTier, test) {
		t.Skip("it is too slow for -short")
	}
}

// buildOnce returns a function that builds a program at its first call.
func buildOnce(name, pkg string) func() (path string, err error) {
	return sync.OnceValues(func() (string, error) {
		path := filepath.Join(buildDir, name)
		cmd := exec.Command("go", "build", "-buildvcs=false", "-ldflags=-w", "-o", path, pkg) // it links faster with no debug information
		cmd.Dir = moduleRoot
		if output, err := cmd.CombinedOutput(); err != nil {
			return "", fmt.Errorf("building %s: %w\n%s", name, err, output)
		}
		return path, nil
	})
}

var build = sync.OnceValues(func() (string, error) {
	if given := os.Getenv("GEMINGA"); given != "" { // to see that a test fails on a release that has its fault
		return filepath.Abs(given)
	}
	// The test cache knows only of files that the test itself looks at.
	for _, folder := range []string{"broker", "cluster", "cmd", "geo", "internal", "policy", "replicator", "storage", "testbed"} {
		_ = filepath.WalkDir(filepath.Join(moduleRoot, folder), func(string, fs.DirEntry, error) error { return nil })
	}
	return buildOnce("geminga", "./cmd/geminga")()
})

// geminga returns a command that runs the binary outside the checkout.
func geminga(t testing.TB, args ...string) *exec.Cmd {
	t.Helper()
	skipIfShort(t)
	path, err := build()
	check(t, err)
	cmd := exec.Command(path, args...)
	cmd.Dir = buildDir
	return cmd
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func deadline(t testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	t.Cleanup(cancel)
	return ctx
}

// eventually waits until the condition returns nil.
func eventually(t testing.TB, condition func() error) {
	t.Helper()
	within(t, patience, 10*time.Millisecond, condition)
}

func within(t testing.TB, limit, interval time.Duration, condition func() error) {
	t.Helper()
	check(t, poll.Until(context.Background(), limit, interval, condition)) // a cleanup may wait too, when t.Context has ended
}

func equal[T comparable](what string, got, want T) error {
	if got != want {
		return fmt.Errorf("%s: got %v, want %v", what, got, want)
	}
	return nil
}

func sameSet(what string, got, want []string) error {
	return equal(what, fmt.Sprint(slices.Sorted(slices.Values(got))), fmt.Sprint(slices.Sorted(slices.Values(want))))
}

// result is how a command ended.
type result struct {
	t              testing.TB
	command        string
	code           int
	stdout, stderr string
}

// run runs a command to its end, with input on its standard input.
func run(t testing.TB, cmd *exec.Cmd, input string) result {
	t.Helper()
	var stdout, stderr bytes.Buffer
	cmd.Stdin, cmd.Stdout, cmd.Stderr, cmd.WaitDelay = strings.NewReader(input), &stdout, &stderr, time.Second
	check(t, cmd.Start())
	defer time.AfterFunc(patience, func() { _ = cmd.Process.Kill() }).Stop()
	_ = cmd.Wait() // the exit code says it
	return result{t, strings.Join(cmd.Args[1:], " "), cmd.ProcessState.ExitCode(), stdout.String(), stderr.String()}
}

// succeeds checks for exit code 0 and a silent standard error, and returns standard output.
func (r result) succeeds() string {
	r.t.Helper()
	if r.code != 0 || r.stderr != "" {
		r.t.Fatalf("%s: exit %d, %s%s", r.command, r.code, r.stdout, r.stderr)
	}
	return r.stdout
}

// fails checks for the exit code, and for one sentence that has the words.
func (r result) fails(code int, words string) {
	r.t.Helper()
	if r.code != code || !strings.HasPrefix(r.stderr, "geminga: ") || strings.Count(r.stderr, "\n") != 1 || !strings.Contains(r.stderr, words) {
		r.t.Errorf("%s: exit %d with %q, want %d with one sentence that has %q", r.command, r.code, r.stderr, code, words)
	}
}

// daemon is a command that runs until it is stopped. It cannot outlive the test.
type daemon struct {
	*process.Process
	t      testing.TB
	output string // the file that holds both its streams
}

func launch(t testing.TB, cmd *exec.Cmd) *daemon {
	t.Helper()
	output, err := os.Create(filepath.Join(t.TempDir(), "output"))
	check(t, err)
	defer output.Close()
	cmd.Stdout, cmd.Stderr = output, output
	p, err := process.Start(cmd)
	check(t, err)
	t.Cleanup(func() {
		err := p.Stop(patience)
		if t.Failed() {
			t.Logf("%s ended with %v", cmd, err)
			logTail(t, output.Name())
		}
	})
	return &daemon{p, t, output.Name()}
}

func (d *daemon) printed() string {
	text, err := os.ReadFile(d.output)
	check(d.t, err)
	return string(text)
}

// await waits for a condition that only the running command can bring about.
func (d *daemon) await(condition func() error) {
	d.t.Helper()
	eventually(d.t, func() error {
		alive, err := d.Alive(), condition()
		if err != nil && !alive {
			d.t.Fatalf("the command has ended, and %v", err)
		}
		return err
	})
}

func logTail(t testing.TB, path string) {
	text, err := os.ReadFile(path)
	t.Logf("--- %s\n%s", path, cmp.Or(string(text[max(0, len(text)-8<<10):]), fmt.Sprint("empty: ", err)))
}
