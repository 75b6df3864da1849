// Release builds the archives and Debian packages of the checkout in which it is run, and their checksums.
//
//	go run ./deploy/release [-out FOLDER] [OS/ARCH...]
//
// The same commit and Go release give the same bytes, whatever the folder, the user and the time.
package main

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"flag"
	"fmt"
	"io/fs"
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

var platforms = []string{"linux/amd64", "linux/arm64", "darwin/amd64", "darwin/arm64"}

// file is a member of an archive or a package.
type file struct {
	name string
	mode fs.FileMode
	data []byte
}

func main() {
	out := flag.String("out", "dist", "the `folder` to write to")
	flag.Usage = func() {
		fmt.Fprintf(os.Stderr, "Usage: go run ./deploy/release [-out FOLDER] [OS/ARCH...]\nThe default is all of %s.\n", strings.Join(platforms, " "))
		flag.PrintDefaults()
	}
	flag.Parse()
	wanted := flag.Args()
	if len(wanted) == 0 {
		wanted = platforms
	}
	if err := release(*out, wanted); err != nil {
		fmt.Fprintln(os.Stderr, "release:", err)
		os.Exit(1)
	}
}

func release(out string, wanted []string) error {
	for _, platform := range wanted {
		if !slices.Contains(platforms, platform) {
			return fmt.Errorf("there is no platform %q; the platforms are %s", platform, strings.Join(platforms, ", "))
		}
		if _, err := exec.LookPath("dpkg-deb"); err != nil && strings.HasPrefix(platform, "linux/") {
			return fmt.Errorf("the package for %s needs dpkg-deb; install dpkg", platform)
		}
	}
	s, err := readSource()
	if err != nil {
		return err
	}
	if err := os.MkdirAll(out, 0o755); err != nil {
		return err
	}
	var sums []byte
	for _, platform := range slices.Compact(slices.Sorted(slices.Values(wanted))) {
		products, err := s.products(platform)
		if err != nil {
			return fmt.Errorf("%s: %w", platform, err)
		}
		for _, product := range products {
			path := filepath.Join(out, product.name)
			if err := os.WriteFile(path, product.data, product.mode); err != nil {
				return err
			}
			sums = fmt.Appendf(sums, "%x  %s\n", sha256.Sum256(product.data), product.name)
			fmt.Println(path)
		}
	}
	return os.WriteFile(filepath.Join(out, "SHA256SUMS"), sums, 0o644)
}

// products makes a platform's archive and, for Linux, its package.
func (s source) products(platform string) ([]file, error) {
	system, arch, _ := strings.Cut(platform, "/")
	scratch, err := os.MkdirTemp("", "geminga-release-")
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(scratch)
	// Nothing that the caller has set for the go command may change the result.
	env := []string{
		"GOOS=" + system, "GOARCH=" + arch, "CGO_ENABLED=0", "GOAMD64=v1", "GOARM64=v8.0",
		"GOFLAGS=-trimpath -buildvcs=false", "GOEXPERIMENT=", "GOFIPS140=off", "GOWORK=off",
	}
	// The commit is stamped here, as Go's own stamp would also depend on which tags the clone has fetched.
	path := filepath.Join(scratch, "geminga")
	if _, err := s.output(env, "go", "build", "-ldflags", "-w -X "+module+"/internal/version.stamp="+s.commit, "-o", path, program); err != nil {
		return nil, err
	}
	binary, err := os.ReadFile(path)
	notices, noticesErr := s.notices(env)
	manual, readErr := s.tracked("LICENSE", "README.md", "CONTRIBUTING.md", "docs", "configs")
	if err := cmp.Or(err, noticesErr, readErr); err != nil {
		return nil, err
	}
	manual = append(manual, file{"THIRD-PARTY-LICENSES", 0o644, notices})

	name := fmt.Sprintf("geminga-%s-%s-%s", s.version, system, arch)
	packed, err := archive(name, append(manual, file{"geminga", 0o755, binary}), s.time)
	products := []file{{name + ".tar.gz", 0o644, packed}}
	if err != nil || system != "linux" {
		return products, err
	}
	deb, err := s.debianPackage(scratch, arch, binary, manual)
	return append(products, deb), err
}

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
