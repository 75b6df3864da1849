package main

import (
	"bytes"
	"cmp"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/geminga-mq/geminga/internal/version"
)

const (
	module  = "github.com/geminga-mq/geminga"
	program = module + "/cmd/geminga"
)

// source is a checkout.
type source struct {
	root string
	// commit is as the binary will report it, and time is the commit's.
	commit string
	time   time.Time
	// version names the files. Unless the commit has the release's tag, it sorts before the release.
	version string
}

func readSource() (s source, err error) {
	s.root, err = s.output(nil, "git", "rev-parse", "--show-toplevel")
	if err != nil {
		return s, fmt.Errorf("run this in a clone of the repository: %w", err)
	}
	commit, commitErr := s.output(nil, "git", "rev-parse", "HEAD")
	seconds, timeErr := s.output(nil, "git", "log", "-1", "--no-show-signature", "--format=%ct")
	changes, statusErr := s.output(nil, "git", "status", "--porcelain")
	tag, tagErr := s.output(nil, "git", "tag", "--points-at", "HEAD", "--list", "v"+version.Release)
	unix, parseErr := strconv.ParseInt(seconds, 10, 64)
	if err := cmp.Or(commitErr, timeErr, statusErr, tagErr, parseErr); err != nil {
		return s, err
	}
	s.commit, s.time, s.version = commit[:12], time.Unix(unix, 0).UTC(), version.Release
	if changes != "" {
		s.commit += ".dirty"
	}
	if tag == "" || changes != "" {
		s.version += "~" + s.time.Format("20060102150405") + "." + s.commit
	}
	return s, nil
}

// output runs a command at the root of the checkout, with more variables.
func (s source) output(env []string, name string, args ...string) (string, error) {
	var problems bytes.Buffer
	cmd := exec.Command(name, args...)
	cmd.Dir, cmd.Env, cmd.Stderr = s.root, append(os.Environ(), env...), &problems
	text, err := cmd.Output()
	if err != nil {
		return "", fmt.Errorf("%s %s: %w: %s", name, args[0], err, bytes.TrimSpace(problems.Bytes()))
	}
	return strings.TrimSpace(string(text)), nil
}

// compile stamps the commit itself. Go's own stamp would also depend on which tags the clone has fetched.
func (s source) compile(env []string, scratch string) ([]byte, error) {
	path := filepath.Join(scratch, "geminga")
	if _, err := s.output(env, "go", "build", "-ldflags", "-w -X "+module+"/internal/version.stamp="+s.commit, "-o", path, program); err != nil {
		return nil, err
	}
	return os.ReadFile(path)
}

// tracked reads the files under some paths that git knows, so that no stray key is shipped.
func (s source) tracked(paths ...string) (files []file, err error) {
	names, err := s.output(nil, "git", slices.Concat([]string{"ls-files", "-z", "--"}, paths)...)
	if err != nil {
		return nil, err
	}
	for name := range strings.SplitSeq(strings.TrimSuffix(names, "\x00"), "\x00") {
		data, err := os.ReadFile(filepath.Join(s.root, name))
		if err != nil {
			return nil, err
		}
		files = append(files, file{name, 0o644, data})
	}
	return files, nil
}
