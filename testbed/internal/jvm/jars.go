// Package jvm fetches jars from Maven Central, and starts a real Apache Pulsar from them. It needs a JDK of version 17 or
// later, and Maven.
package jvm

import (
	"context"
	"crypto/sha256"
	_ "embed"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
)

// Brief are the options for a JVM whose run is too short to repay an optimizing compiler or a concurrent collector.
var Brief = []string{"-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"}

//go:embed settings.xml
var centralOnly []byte

// Jars are the dependencies of a POM.
type Jars struct {
	Name    string
	Version string // the POM's ${jars.version}
	POM     []byte
	Profile string // of the POM; may be empty
}

// Dir is the folder of the cache that Fetch fills. Its name changes whenever its content should.
func (j Jars) Dir(cache string) string {
	return filepath.Join(cache, fmt.Sprintf("%s-%s-%.4x", j.Name, j.Version, sha256.Sum256([]byte(j.Profile+string(j.POM)))))
}

// ClassPath names every jar in Dir.
func (j Jars) ClassPath(cache string) string { return filepath.Join(j.Dir(cache), "*") }

// Fetch fills Dir, unless it exists. The folder appears whole or not at all.
func (j Jars) Fetch(ctx context.Context, cache string) error {
	dir := j.Dir(cache)
	if _, err := os.Stat(dir); !errors.Is(err, os.ErrNotExist) {
		return err
	}
	fmt.Fprintln(os.Stderr, "fetching", j.Name, j.Version)
	draft, err := os.MkdirTemp(cache, ".draft-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(draft)
	pom, settings := filepath.Join(draft, "pom.xml"), filepath.Join(draft, "settings.xml")
	if err := errors.Join(os.WriteFile(pom, j.POM, 0o644), os.WriteFile(settings, centralOnly, 0o644)); err != nil {
		return err
	}
	// The settings are given as the global ones, so that a user's own mirror or proxy still applies.
	maven := exec.CommandContext(ctx, "mvn", "--batch-mode", "--quiet", "--global-settings", settings, "--file", pom,
		"-Djars.version="+j.Version, "-DoutputDirectory="+draft, "-Dmdep.prependGroupId=true",
		"org.apache.maven.plugins:maven-dependency-plugin:3.6.1:copy-dependencies")
	if j.Profile != "" {
		maven.Args = append(maven.Args, "--activate-profiles", j.Profile)
	}
	maven.Env = append(os.Environ(), "MAVEN_OPTS=-XX:TieredStopAtLevel=1 "+os.Getenv("MAVEN_OPTS"))
	if printed, err := maven.CombinedOutput(); err != nil {
		return fmt.Errorf("cannot fetch %s %s: mvn: %w\n%s", j.Name, j.Version, err, printed[max(0, len(printed)-4000):])
	}
	if err := os.Rename(draft, dir); !errors.Is(err, os.ErrExist) { // another process may have been quicker
		return err
	}
	return nil
}
