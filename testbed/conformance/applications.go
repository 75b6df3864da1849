package main

import (
	_ "embed"
	"regexp"
	"time"

	"github.com/geminga-mq/geminga/testbed/internal/jvm"
)

// The suites in which checks of our own drive Pulsar's tools, and frameworks that are built on its clients.

var (
	//go:embed tools/pom.xml
	toolsPOM []byte
	//go:embed spring/pom.xml
	springPOM []byte
	//go:embed flink/pom.xml
	flinkPOM []byte
	//go:embed functions/pom.xml
	functionsPOM []byte
)

func toolsSuite() suite {
	tools := software{jars: jvm.Jars{Name: "tools", Version: "4.0.8", POM: toolsPOM}, main: "Scripts"}
	s := softwareSuite("pulsar-admin and pulsar-client "+tools.jars.Version, tools, standaloneNamed("standalone"))
	s.patience = 20 * time.Minute
	s.quick = regexp.MustCompile(`^(brokers|schemas|topics)\.|^namespaces\.(listBy|splitThe|unloadTo)|^policies\.(deduplication|subscriptionTypes)`)
	return s
}

func springSuite() suite {
	spring := software{jars: jvm.Jars{Name: "spring", Version: "3.5.16", POM: springPOM}, main: "Main"}
	return softwareSuite("applications on Spring Boot "+spring.jars.Version, spring, standaloneNamed("standalone"), "Spring")
}

func flinkSuite() suite {
	flink := software{
		jars: jvm.Jars{Name: "flink", Version: "1.18.1", POM: flinkPOM}, main: "Main",
		options: []string{"--add-opens=java.base/java.lang=ALL-UNNAMED", "--add-opens=java.base/java.util=ALL-UNNAMED"},
	}
	s := softwareSuite("jobs on Flink "+flink.jars.Version+", with its connector for Pulsar", flink, standaloneNamed("standalone"), "Flink")
	s.quick = regexp.MustCompile("Checkpoint")
	return s
}

func functionsSuite() suite {
	runner := software{jars: jvm.Jars{Name: "functions", Version: "4.0.8", POM: functionsPOM}, main: "Main"}
	s := softwareSuite("Functions and connectors under Pulsar's local runner "+runner.jars.Version, runner, standaloneNamed("standalone"), "Functions")
	s.slow, s.patience = true, 10*time.Minute
	return s
}
