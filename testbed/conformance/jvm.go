package main

import (
	"context"
	"net/http"
	"os"
	"os/exec"
	"slices"
	"strings"

	"github.com/geminga-mq/geminga/testbed/internal/jvm"
)

// Where startPulsar puts a real Pulsar, beside a Geminga on Pulsar's usual ports.
const (
	realPulsarURL = "pulsar://localhost:6660"
	realHTTPURL   = "http://localhost:8090"
)

func classPath(entries ...string) string { return strings.Join(entries, string(os.PathListSeparator)) }

// java returns the command that runs a main class. Options of the JVM may come before that in args.
func java(classPath string, args ...string) *exec.Cmd {
	return exec.Command("java", slices.Concat(jvm.Brief, []string{
		"-Dorg.slf4j.simpleLogger.showDateTime=true", "-Dorg.slf4j.simpleLogger.dateTimeFormat=HH:mm:ss.SSS", "-cp", classPath,
	}, args)...)
}

// javac compiles sources into the folder classes. Options of the compiler may come before them.
func javac(ctx context.Context, classPath, classes string, sources ...string) error {
	options := []string{"-J-XX:TieredStopAtLevel=1", "-J-XX:+UseSerialGC", "-Xlint:all,-path,-classfile", "-Werror", "-proc:none", "-cp", classPath, "-d", classes}
	_, err := output(ctx, "", "javac", append(options, sources...)...)
	return err
}

// startPulsar starts a real Pulsar on empty data, with further lines for its standalone.conf. The suite's prepare must have
// fetched jvm.PulsarJars.
func (s *shard) startPulsar(ctx context.Context, settings ...string) error {
	pulsar := jvm.Pulsar{
		ClassPath: jvm.PulsarJars.ClassPath(s.Cache), Dir: s.path("pulsar"), BrokerPort: 6660, HTTPPort: 8090, BookiePort: 3181,
		Settings: append([]string{"journalSyncData=false"}, settings...), Options: slices.Concat(jvm.Brief, []string{"-Xmx1g"}),
	}
	if err := s.ensureFree(pulsar.BrokerPort, pulsar.HTTPPort, pulsar.BookiePort); err != nil {
		return err
	}
	if err := os.Mkdir(pulsar.Dir, 0o755); err != nil {
		return err
	}
	args, err := pulsar.Configure()
	if err != nil {
		return err
	}
	cmd := exec.Command("java", args...)
	cmd.Dir = pulsar.Dir
	return s.serve(ctx, &server{foreign: true}, cmd, func() bool {
		return callAt(ctx, realHTTPURL, http.MethodGet, "/admin/v2/namespaces/public/default", "", "") == nil
	})
}
