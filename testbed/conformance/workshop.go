package main

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"github.com/gofrs/flock"
)

// A workshop is the folders of one run.
type workshop struct {
	Checkout string // the root of Geminga's source
	Geminga  string // the binary under test
	Cache    string // outlives the run
	Scratch  string // goes with the run, unless something failed
	Rounds   int    // of a benchmark
	// Reference says that a real Pulsar stands in for Geminga.
	Reference bool
}

func openWorkshop(ctx context.Context, o options) (*workshop, error) {
	checkout, err := output(ctx, "", "go", "list", "-m", "-f", "{{.Dir}}", "github.com/geminga-mq/geminga")
	if err != nil {
		return nil, fmt.Errorf("run this inside Geminga's checkout: %w", err)
	}
	if err := os.MkdirAll(o.cache, 0o755); err != nil {
		return nil, err
	}
	scratch, err := os.MkdirTemp("", "geminga-conformance-")
	return &workshop{Checkout: checkout, Geminga: o.geminga, Cache: o.cache, Scratch: scratch, Rounds: o.rounds, Reference: o.reference}, err
}

func (w *workshop) buildGeminga(ctx context.Context) error {
	if w.Geminga != "" || w.Reference {
		return nil
	}
	fmt.Println("building geminga")
	w.Geminga = filepath.Join(w.Scratch, "geminga")
	_, err := output(ctx, w.Checkout, "go", "build", "-buildvcs=false", "-o", w.Geminga, "./cmd/geminga")
	return err
}

// installed is the folder that install fills.
func (w *workshop) installed(name string) string { return filepath.Join(w.Cache, name) }

// install fills a folder of the cache, unless an earlier run has. The name must change whenever its content should.
func (w *workshop) install(ctx context.Context, name string, fill func(dir string) error) error {
	dir := w.installed(name)
	lock := flock.New(dir + ".lock")
	if _, err := lock.TryLockContext(ctx, time.Second); err != nil {
		return err
	}
	defer lock.Close()
	// The folder is not filled elsewhere and renamed, since some installers write its path into their files.
	complete := filepath.Join(dir, ".complete")
	if _, err := os.Stat(complete); err == nil {
		return nil
	}
	fmt.Println("installing", dir)
	if err := os.RemoveAll(dir); err != nil {
		return err
	}
	if err := os.Mkdir(dir, 0o755); err != nil {
		return err
	}
	if err := fill(dir); err != nil {
		return fmt.Errorf("cannot install %s: %w", name, err)
	}
	return os.WriteFile(complete, nil, 0o644)
}

// output runs a program in dir, and returns what it printed.
func output(ctx context.Context, dir, program string, args ...string) (string, error) {
	var stdout, stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.Dir, cmd.Stdout, cmd.Stderr = dir, &stdout, &stderr
	if err := cmd.Run(); err != nil {
		return "", fmt.Errorf("%s %s: %w\n%s", filepath.Base(program), strings.Join(args, " "), err, lastLines(stdout.String()+stderr.String(), 40))
	}
	return strings.TrimSpace(stdout.String()), nil
}

func lastLines(text string, n int) string {
	lines := strings.Split(strings.TrimSpace(text), "\n")
	return strings.Join(lines[max(0, len(lines)-n):], "\n")
}
