package main

import (
	"context"
	_ "embed"
	"os"
	"os/exec"
	"path/filepath"

	"github.com/geminga-mq/geminga/testbed/internal/jvm"
)

var (
	currentJava = javaProgram{version: "4.2.4", admin: true}
	// The Java client lost four-part names in 4.2.
	olderJava = javaProgram{version: "4.1.3"}

	javaSuite = programSuite("java", "our checks on the Java client "+currentJava.version+" and its admin client", currentJava, twoRegionsAndTLS,
		"Producing", "Consuming", "Reading", "Schemas", "Administering")
	javaFailoverSuite = programSuite("java-failover", "the same client, while its namespace is moved", currentJava, regionsForFailover, "Failover")
	olderJavaSuite    = programSuite("java-older", "four-part names on the Java client "+olderJava.version, olderJava, plainStandalone, "FourPartNames")
)

//go:embed java/pom.xml
var javaPOM []byte

// javaProgram is the checks in java/src, on one version of the client.
type javaProgram struct {
	version string
	admin   bool
}

func (j javaProgram) jars() jvm.Jars {
	jars := jvm.Jars{Name: "java", Version: j.version, POM: javaPOM}
	if j.admin {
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
	return javac(ctx, j.jars().ClassPath(w.Cache), j.classes(w), append([]string{"-sourcepath", w.source("java/src")}, sources...)...)
}

func (j javaProgram) command(w *workshop, args ...string) *exec.Cmd {
	return java(classPath(j.classes(w), j.jars().ClassPath(w.Cache)), append([]string{"Main"}, args...)...)
}
