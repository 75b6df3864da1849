package main

import (
	"context"
	"crypto/sha256"
	"embed"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
)

//go:embed kafka.xml pulsar.xml
var poms embed.FS

// mavenInstaller fetches the jars that NAME.xml lists, unless the cache has them.
func mavenInstaller(name, title, version string) func(context.Context, options) (string, string, error) {
	return func(ctx context.Context, o options) (classPath, build string, err error) {
		java, err := output(ctx, "java", "--version")
		if err != nil {
			return "", "", err
		}
		pom, err := poms.ReadFile(name + ".xml")
		if err != nil {
			return "", "", err
		}
		dir := filepath.Join(o.cache, fmt.Sprintf("%s-%s-%.4x", name, version, sha256.Sum256(pom)))
		if _, err = os.Stat(dir); errors.Is(err, os.ErrNotExist) {
			fmt.Fprintln(os.Stderr, "Fetching", title, version)
			err = fetchJars(ctx, pom, version, dir)
		}
		return filepath.Join(dir, "*"), fmt.Sprintf("%s %s on %s", title, version, strings.Join(strings.Fields(java)[:2], " ")), err
	}
}

func fetchJars(ctx context.Context, pom []byte, version, dir string) error {
	draft, err := os.MkdirTemp(filepath.Dir(dir), ".draft-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(draft)
	if err := os.WriteFile(filepath.Join(draft, "pom.xml"), pom, 0o644); err != nil {
		return err
	}
	_, err = output(ctx, "mvn", "--batch-mode", "--quiet", "--file", filepath.Join(draft, "pom.xml"), "-Dpeer.version="+version,
		"-DoutputDirectory="+draft, "org.apache.maven.plugins:maven-dependency-plugin:3.6.1:copy-dependencies")
	if err != nil {
		return err
	}
	return os.Rename(draft, dir)
}
