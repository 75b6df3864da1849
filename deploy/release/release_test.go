package main

import (
	"bytes"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"
)

func TestAnArchiveDoesNotDependOnTheOrderOfItsFiles(t *testing.T) {
	a, b, at := file{"a", 0o644, []byte("one")}, file{"b/c", 0o755, []byte("two")}, time.Unix(1e9, 0)
	first, err := archive("x", []file{a, b}, at)
	second, _ := archive("x", []file{b, a}, at)
	if err != nil || !bytes.Equal(first, second) {
		t.Errorf("the archives differ; %v", err)
	}
}

func TestNoticesAreThoseOfTheLinkedPackages(t *testing.T) {
	dir := t.TempDir()
	var files []file
	for _, name := range strings.Fields("LICENCE NOTICE.txt licenserc.toml a/b/license.go a/MIT-LICENSE unused/LICENSE") {
		files = append(files, file{name, 0o644, []byte("terms")})
	}
	if err := writeTree(dir, files); err != nil {
		t.Fatal(err)
	}
	text, err := linked{"m@v1", dir, []string{"/a/b/"}}.appendNotices(nil)
	got := regexp.MustCompile(`m@v1\S+`).FindAllString(string(text), -1)
	if want := []string{"m@v1/LICENCE", "m@v1/NOTICE.txt", "m@v1/a/MIT-LICENSE"}; err != nil || !slices.Equal(got, want) {
		t.Errorf("got %v, want %v; %v", got, want, err)
	}
	if _, err := (linked{"m@v1", filepath.Join(dir, "a/b"), []string{"/"}}).appendNotices(nil); err == nil {
		t.Error("a module with no licence was shipped")
	}
}

func TestAWrongPlatformIsRefusedBeforeAnythingIsBuilt(t *testing.T) {
	out := filepath.Join(t.TempDir(), "dist")
	err := release(out, []string{"darwin/arm64", "windows/amd64"})
	if _, missing := os.Stat(out); err == nil || !strings.Contains(err.Error(), `"windows/amd64"`) || missing == nil {
		t.Errorf("got %v, and for the folder %v", err, missing)
	}
}
