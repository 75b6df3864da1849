package jvm

import (
	_ "embed"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

//go:embed pulsar.xml
var pulsarPOM []byte

// PulsarJars make up a Pulsar server, with its clients and its schema registry.
var PulsarJars = Jars{Name: "pulsar", Version: "4.2.4", POM: pulsarPOM}

// Pulsar is Apache Pulsar's standalone on loopback: a broker, a bookie and their metadata in one JVM. Its cluster is named
// standalone. It is ready once it has the namespace public/default.
type Pulsar struct {
	ClassPath                        string // of PulsarJars
	Dir                              string // for its configuration and data
	BrokerPort, HTTPPort, BookiePort int
	Settings                         []string // further lines of standalone.conf
	Options                          []string // of the JVM
}

// Configure writes the configuration file, and returns the arguments of `java`, which must run in Dir.
func (p Pulsar) Configure() (args []string, err error) {
	settings := append([]string{
		"clusterName=standalone", "bindAddress=127.0.0.1", "advertisedAddress=127.0.0.1", "listeningInterface=lo", "allowLoopback=true",
		fmt.Sprint("brokerServicePort=", p.BrokerPort), fmt.Sprint("webServicePort=", p.HTTPPort),
		"managedLedgerDefaultEnsembleSize=1", "managedLedgerDefaultWriteQuorum=1", "managedLedgerDefaultAckQuorum=1",
		"diskUsageThreshold=0.99", "diskUsageWarnThreshold=0.99",
	}, p.Settings...)
	config := filepath.Join(p.Dir, "standalone.conf")
	args = slices.Concat(p.Options, NettyOptions, []string{
		"-Djava.io.tmpdir=" + p.Dir, "-cp", p.ClassPath, "org.apache.pulsar.PulsarStandaloneStarter", "--config", config,
		"--bookkeeper-port", fmt.Sprint(p.BookiePort), "--no-functions-worker", "--no-stream-storage",
	})
	return args, os.WriteFile(config, []byte(strings.Join(settings, "\n")+"\n"), 0o644)
}

// NettyOptions are those that Pulsar's scripts give a JVM. Without them, Netty and BookKeeper fall back to slower ways.
var NettyOptions = []string{
	"-Djava.net.preferIPv4Stack=true", "-Dio.netty.tryReflectionSetAccessible=true",
	"--add-opens=java.base/java.io=ALL-UNNAMED", "--add-opens=java.base/java.nio=ALL-UNNAMED",
	"--add-opens=java.base/java.util.zip=ALL-UNNAMED", "--add-opens=java.base/jdk.internal.misc=ALL-UNNAMED",
	"--add-opens=java.base/jdk.internal.platform=ALL-UNNAMED", "--add-opens=java.base/sun.net=ALL-UNNAMED",
	"--add-opens=java.management/sun.management=ALL-UNNAMED",
}
