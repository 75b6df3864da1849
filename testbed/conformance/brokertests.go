package main

import (
	"context"
	_ "embed"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/geminga-mq/geminga/testbed/internal/jvm"
)

var (
	//go:embed brokertests/pom.xml
	brokerTestsPOM []byte
	//go:embed brokertests/excluded.txt
	brokerTestsExcluded string
)

func brokerTestsSuite() suite {
	tests := software{
		jars: jvm.Jars{Name: "brokertests", Version: jvm.PulsarJars.Version, POM: brokerTestsPOM}, main: "BrokerTests",
		options: []string{"-Xmx1g", "-Dpulsar.allocator.pooled=true", "--add-opens=java.base/java.lang=ALL-UNNAMED"},
	}
	s := softwareSuite("Pulsar "+tests.jars.Version+"'s own tests of its broker, on the Java client", tests, sharedCluster)
	s.slow, s.testsPerShard, s.patience = true, 45, 20*time.Minute
	s.racy = map[string]string{
		"PerMessageUnAcknowledgedRedeliveryTest.testSharedAckedPartitionedTopic": "its sleeps must end between two ticks of the client's ack timeout",
		"ZeroQueueSizeTest.testPauseAndResumeNoReconnection":                     "it sends before it sets the flag that its listener clears, so a quick delivery is missed",
		"NegativeAcksTest.testNegativeAcksWithBackoff":                           "it counts on whole rounds of redeliveries, and the client's timer can fire in the middle of one",
	}
	list := s.prepare
	s.prepare = func(ctx context.Context, w *workshop) (plan, error) {
		all, err := list(ctx, w)
		if err != nil {
			return all, err
		}
		return exclude(all.tests, brokerTestsExcluded)
	}
	return s
}

// sharedCluster has the names and the one setting that the tests' own broker would have.
func sharedCluster(ctx context.Context, s *shard) (settings, error) {
	given, err := standaloneNamed("test-cluster")(ctx, s)
	if err != nil {
		return nil, err
	}
	admin := given["STANDALONE_HTTP"] + "/admin/v2"
	return given, errors.Join(
		callAt(ctx, admin, http.MethodPut, "/tenants/test-tenant", "", `{"allowedClusters": ["test-cluster"]}`),
		callAt(ctx, admin, http.MethodPost, "/brokers/configuration/brokerDeduplicationEnabled/true", "", ""))
}

// exclude reads a list in which each reason is followed by its tests, which are indented. A # starts a comment.
func exclude(tests []string, list string) (plan, error) {
	p := plan{tests: slices.Clone(tests)}
	for line := range strings.Lines(list) {
		line, _, _ = strings.Cut(line, "#")
		text := strings.TrimSpace(line)
		at := slices.Index(p.tests, text)
		switch {
		case text == "":
		case line[0] != ' ':
			p.excluded = append(p.excluded, exclusion{reason: text})
		case at < 0 || p.excluded == nil:
			return p, fmt.Errorf("the excluded %s is no test, is listed twice or has no reason", text)
		default:
			last := &p.excluded[len(p.excluded)-1]
			last.tests, p.tests = append(last.tests, text), slices.Delete(p.tests, at, at+1)
		}
	}
	return p, nil
}
