package main

import (
	"context"
	"fmt"
	"regexp"
	"strings"
	"time"
)

var suites = []suite{
	goClientSuite,
	goAdminSuite,
	javaSuite,
	olderJavaSuite,
	java5Suite,
	java5FailoverSuite,
	v5Suite,
	v5RelayedSuite,
	pythonSuite,
	javaFailoverSuite,
	pythonFailoverSuite,
	javaSingleAddressSuite,
	pythonSingleAddressSuite,
	webSocketSuite,
	sweepSuite,
	toolsSuite(),
	brokerTestsSuite(),
	springSuite(),
	flinkSuite(),
	functionsSuite(),
	schemasSuite,
	failoverTimeSuite,
}

// A suite is one client's tests. Its two steps run in different processes, and share only files.
type suite struct {
	name, about string
	// prepare installs what the tests need and lists them. It is the only step that can reach the network.
	prepare func(context.Context, *workshop) (plan, error)
	// run starts servers, and records a result for each of the shard's tests. Its network is a loopback of its own.
	run func(context.Context, *shard) error
	// onRequest says that it runs only if it is named.
	onRequest bool
	// slow says that it runs only with -all, or if it is named.
	slow bool
	// quick matches the tests that run even without -all or the suite's name. Nil means all of them.
	quick *regexp.Regexp
	// takesReference says that -pulsar can run it against a real Pulsar.
	takesReference bool
	// patience is how long one program may run. Zero means testTimeout.
	patience time.Duration
	// testsPerShard is the most that one call of run is given. Zero means all.
	testsPerShard int
	// racy says, for each test that can fail against a faultless broker, what in its source makes it so.
	// Such a test gets several attempts, and the report shows each one that failed. docs/compatibility.md lists them too.
	racy map[string]string
}

// A plan says what becomes of each test of a suite.
type plan struct {
	tests    []string
	excluded []exclusion
	// serverless counts the tests that need no broker. They say nothing of Geminga, and are neither run nor scored.
	serverless int
}

// An exclusion is of tests that need a broker and are not run. docs/compatibility.md gives each reason too.
type exclusion struct {
	reason string
	tests  []string
}

func suiteNamed(name string) (suite, error) {
	var names []string
	for _, s := range suites {
		if s.name == name {
			return s, nil
		}
		names = append(names, s.name)
	}
	return suite{}, fmt.Errorf("there is no suite %q; flags go first, and the suites are %s", name, strings.Join(names, ", "))
}

// deal shares tests out like cards. Slow ones tend to be neighbours, and each run must deal alike.
func (s suite) deal(tests []string) [][]string {
	hands := min(len(tests), 1)
	if s.testsPerShard > 0 {
		hands = (len(tests) + s.testsPerShard - 1) / s.testsPerShard
	}
	dealt := make([][]string, hands)
	for i, test := range tests {
		dealt[i%hands] = append(dealt[i%hands], test)
	}
	return dealt
}
