package main

import (
	"context"
	"os"
	"os/exec"
	"path/filepath"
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

const copyDependencies = "org.apache.maven.plugins:maven-dependency-plugin:3.6.1:copy-dependencies"

// javaProgram is the checks in java/src, on one version of the client. It needs a JDK of version 17 or later, and Maven.
type javaProgram struct {
	version string
	admin   bool
}

func (j javaProgram) name(w *workshop) string {
	return w.fingerprint("java-"+j.version, "java/pom.xml")
}

func (j javaProgram) classes(w *workshop) string { return filepath.Join(w.Scratch, "java-"+j.version) }

func (j javaProgram) jars(w *workshop) string { return filepath.Join(w.installed(j.name(w)), "*") }

func (j javaProgram) install(ctx context.Context, w *workshop) error {
	if _, err := os.Stat(j.classes(w)); err == nil {
		return nil // for another suite of this run
	}
	maven := []string{"--batch-mode", "--quiet", "--file", w.source("java/pom.xml"), "-Dpulsar.version=" + j.version, copyDependencies}
	sources := []string{w.source("java/src/Main.java"), w.source("java/src/FourPartNames.java")}
	if j.admin {
		maven = append(maven, "--activate-profiles", "admin")
		sources, _ = filepath.Glob(w.source("java/src/*.java")) // the pattern is sound
	}
	err := w.install(ctx, j.name(w), func(dir string) error {
		_, err := output(ctx, dir, "mvn", append(maven, "-DoutputDirectory="+dir, "-DmarkersDirectory="+dir)...)
		return err
	})
	if err != nil {
		return err
	}
	javac := []string{"-J-XX:TieredStopAtLevel=1", "-Xlint:all", "-Werror", "-proc:none", "-cp", j.jars(w), "-sourcepath", w.source("java/src"), "-d", j.classes(w)}
	_, err = output(ctx, "", "javac", append(javac, sources...)...)
	return err
}

func (j javaProgram) command(w *workshop, args ...string) *exec.Cmd {
	return exec.Command("java", append([]string{
		"-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", // the run is too short to repay more
		"-Dorg.slf4j.simpleLogger.showDateTime=true", "-Dorg.slf4j.simpleLogger.dateTimeFormat=HH:mm:ss.SSS",
		"-cp", j.classes(w) + string(os.PathListSeparator) + j.jars(w), "Main",
	}, args...)...)
}
