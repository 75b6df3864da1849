package main

import (
	"context"
	"fmt"
	"os/exec"
	"path/filepath"
	"slices"

	"github.com/geminga-mq/geminga/testbed/internal/jvm"
)

// software is a program that drives somebody else's, which comes unmodified from Maven. The folder that is named as its jars
// are has their POM, and the program in src. That may use Main and Checks, of java/src.
type software struct {
	jars    jvm.Jars
	main    string
	options []string // of the JVM
}

func (p software) classes(w *workshop) string {
	return filepath.Join(w.Scratch, p.jars.Name+"-classes")
}

func (p software) install(ctx context.Context, w *workshop) error {
	if err := p.jars.Fetch(ctx, w.Cache); err != nil {
		return err
	}
	if w.Reference {
		if err := jvm.PulsarJars.Fetch(ctx, w.Cache); err != nil {
			return err
		}
	}
	sources, _ := filepath.Glob(w.source(p.jars.Name + "/src/*.java")) // the pattern is sound
	if p.main == "Main" {
		sources = append(sources, w.source("java/src/Main.java"), w.source("java/src/Checks.java"))
	}
	return javac(ctx, p.jars.ClassPath(w.Cache), p.classes(w), sources...)
}

func (p software) command(w *workshop, args ...string) *exec.Cmd {
	// What it leaves in temporary files goes with the run.
	options := []string{"-Djava.io.tmpdir=" + w.Scratch, "-Dcheck.folder=" + w.source(p.jars.Name)}
	return java(classPath(p.classes(w), p.jars.ClassPath(w.Cache)), slices.Concat(jvm.NettyOptions, p.options, options, []string{p.main}, args)...)
}

// softwareSuite runs against one broker, which -pulsar makes a real Pulsar.
func softwareSuite(about string, p software, start stage, groups ...string) suite {
	s := programSuite(p.jars.Name, about, p, start, groups...)
	s.takesReference = true
	return s
}

// standaloneNamed is a stage with one broker, whose cluster has the given name.
func standaloneNamed(cluster string) stage {
	return func(ctx context.Context, s *shard) (settings, error) {
		if s.Reference {
			given := settings{"STANDALONE_PULSAR": realPulsarURL, "STANDALONE_HTTP": realHTTPURL}
			return given, s.startPulsar(ctx, "clusterName="+cluster, "advertisedAddress=localhost", "forceDeleteNamespaceAllowed=true", "forceDeleteTenantAllowed=true",
				"brokerDeleteInactiveTopicsEnabled=false", "activeConsumerFailoverDelayTimeMillis=0", "webSocketServiceEnabled=true")
		}
		configuration := fmt.Sprintf(`
region: %[1]s
advertise: {pulsar: "localhost:6650", http: "localhost:8080"}
bootstrap:
  tenants: [{name: public, regions: [%[1]s]}]
  namespaces: [{name: public/default, regions: [%[1]s], replication: [%[1]s]}]
`, cluster)
		return settings{"STANDALONE_PULSAR": pulsarURL, "STANDALONE_HTTP": httpURL}, s.startStandalone(ctx, configuration)
	}
}
