package main

import (
	"context"
	"os/exec"
	"path/filepath"
)

var (
	pythonSuite = programSuite("python", "our checks on the Python client 3.13.0, which wraps the C++ client", pythonProgram{}, twoRegionsAndTLS,
		"producing", "consuming", "reading", "schemas")
	pythonFailoverSuite = programSuite("python-failover", "the same client, while its namespace is moved", pythonProgram{}, regionsForFailover, "failover")
)

const requirements = "python/requirements.txt"

// pythonProgram is the checks in python/. It needs Python 3.11 or later, with venv.
type pythonProgram struct{}

func (pythonProgram) interpreter(w *workshop) string {
	return filepath.Join(w.installed(w.fingerprint("python", requirements)), "bin", "python")
}

func (p pythonProgram) install(ctx context.Context, w *workshop) error {
	return w.install(ctx, w.fingerprint("python", requirements), func(dir string) error {
		if _, err := output(ctx, "", "python3", "-m", "venv", dir); err != nil {
			return err
		}
		_, err := output(ctx, "", p.interpreter(w), "-m", "pip", "install", "--quiet", "--requirement", w.source(requirements))
		return err
	})
}

func (p pythonProgram) command(w *workshop, args ...string) *exec.Cmd {
	return exec.Command(p.interpreter(w), append([]string{"-B", w.source("python/main.py")}, args...)...)
}
