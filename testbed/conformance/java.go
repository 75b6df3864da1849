package main

import (
	"context"
	_ "embed"
	"maps"
	"os"
	"os/exec"
	"path/filepath"

	"github.com/geminga-mq/geminga/testbed/internal/jvm"
)

var (
	currentJava = javaProgram{version: "4.2.4", admin: true}
	// The Java client lost four-part names in 4.2.
	olderJava = javaProgram{version: "4.1.3"}
	java5     = javaProgram{version: "5.0.1", admin: true, v5: true}

	javaChecks = []string{"Producing", "Consuming", "Reading", "Schemas", "Administering"}

	javaSuite         = programSuite("java", "our checks on the Java client "+currentJava.version+" and its admin client", currentJava, twoRegionsAndTLS, javaChecks...)
	javaFailoverSuite = programSuite("java-failover", "the same client, while its namespace is moved", currentJava, regionsForFailover, "Failover")
	olderJavaSuite    = programSuite("java-older", "four-part names on the Java client "+olderJava.version, olderJava, plainStandalone, "FourPartNames")

	java5Suite         = slowly(programSuite("java-5", "the checks of java, on the Java client "+java5.version, java5, twoRegionsAndTLS, javaChecks...))
	java5FailoverSuite = slowly(programSuite("java-5-failover", "those of java-failover, on that client", java5, regionsForFailover, "Failover"))
	v5Suite            = programSuite("v5", "our checks on the v5 API of the Java client "+java5.version, java5, smallRegionsAndTLS, "V5")
	v5RelayedSuite     = slowly(programSuite("v5-relayed", "the same, on regions of three nodes with a single address", java5, relayingRegionsAndTLS, "V5"))
)

func smallRegionsAndTLS(ctx context.Context, s *shard) (settings, error) {
	given, err := s.startSecured(ctx)
	if err != nil {
		return nil, err
	}
	regions, err := s.startTwoRegions(ctx, "1")
	maps.Copy(given, regions)
	return given, err
}

func relayingRegionsAndTLS(ctx context.Context, s *shard) (settings, error) {
	if err := os.Setenv("GEMINGA_BROKER_SINGLE_ADDRESS", "true"); err != nil { // the shard is a process of its own
		return nil, err
	}
	return twoRegionsAndTLS(ctx, s)
}

func slowly(s suite) suite {
	s.slow = true
	return s
}

//go:embed java/pom-5.xml
var java5POM []byte

//go:embed java/pom.xml
var javaPOM []byte

// javaProgram is the checks in java/src, on one version of the client.
type javaProgram struct {
	version string
	admin   bool
	v5      bool // it has the v5 API, whose checks are in java/v5
}

func (j javaProgram) jars() jvm.Jars {
	jars := jvm.Jars{Name: "java", Version: j.version, POM: javaPOM}
	if j.v5 {
		jars.POM = java5POM
	} else if j.admin {
		jars.Profile = "admin"
	}
	return jars
}

func (j javaProgram) classes(w *workshop) string { return filepath.Join(w.Scratch, "java-"+j.version) }

func (j javaProgram) install(ctx context.Context, w *workshop) error {
	if _, err := os.Stat(j.classes(w)); err == nil {
		return nil // for another suite of this run
	}
	if err := j.jars().Fetch(ctx, w.Cache); err != nil {
		return err
	}
	sources := []string{w.source("java/src/Main.java"), w.source("java/src/FourPartNames.java")}
	if j.admin {
		sources, _ = filepath.Glob(w.source("java/src/*.java")) // the pattern is sound
	}
	if j.v5 {
		sources = append(sources, w.source("java/v5/V5.java"))
	}
	return javac(ctx, j.jars().ClassPath(w.Cache), j.classes(w), append([]string{"-sourcepath", w.source("java/src")}, sources...)...)
}

func (j javaProgram) command(w *workshop, args ...string) *exec.Cmd {
	return java(classPath(j.classes(w), j.jars().ClassPath(w.Cache)), append([]string{"Main"}, args...)...)
}
