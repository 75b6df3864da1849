package cli

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestCommandFor(t *testing.T) {
	dir := t.TempDir()
	installed := filepath.Join(dir, "geminga")
	if err := os.WriteFile(installed, nil, 0o700); err != nil {
		t.Fatal(err)
	}
	t.Setenv("PATH", dir)
	t.Chdir("../../../..")
	for binary, want := range map[string]string{
		installed:                          "geminga",
		"/opt/it's here/geminga":           `'/opt/it'\''s here/geminga'`,
		"/tmp/go-build12/b001/exe/geminga": "go run ./cmd/geminga",
		"/cache/0f/" + strings.Repeat("0f", 32) + "-d/geminga": "go run ./cmd/geminga",
	} {
		if got := CommandFor(binary); got != want {
			t.Errorf("%s: got %s, want %s", binary, got, want)
		}
	}
	t.Chdir(dir)
	if binary := "/tmp/go-build12/b001/exe/geminga"; CommandFor(binary) != binary {
		t.Errorf("outside the checkout: got %s", CommandFor(binary))
	}
}
