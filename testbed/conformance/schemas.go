package main

import (
	"bytes"
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"
	pulsarlog "github.com/apache/pulsar-client-go/pulsar/log"
	"golang.org/x/sync/errgroup"

	"github.com/geminga-mq/geminga/testbed/internal/jvm"
	"github.com/geminga-mq/geminga/testbed/internal/schemacases"
)

// The suite plays cases against Pulsar's schema registry, in one JVM, and then against Geminga, through the admin API and a
// stock client. A test is a family of cases and a seed. The cases that differ are written to differences.jsonl, from which they
// can be added to keptCases, which `go test` plays too.
var schemasSuite = suite{
	name: "schemas", about: "generated schemas and evolutions get the verdicts of Pulsar " + jvm.PulsarJars.Version + "'s registry",
	prepare: prepareSchemas, run: runSchemas, quick: regexp.MustCompile(`^Kept$|\.1$`),
}

const (
	schemaSeeds = 10
	keptCases   = "broker/internal/schema/testdata/verdicts.jsonl"
)

func prepareSchemas(ctx context.Context, w *workshop) (plan, error) {
	p := plan{tests: []string{"Kept"}}
	for _, family := range schemacases.Families {
		for seed := 1; seed <= schemaSeeds; seed++ {
			p.tests = append(p.tests, fmt.Sprint(family.Name, ".", seed))
		}
	}
	if err := jvm.PulsarJars.Fetch(ctx, w.Cache); err != nil {
		return p, err
	}
	return p, javac(ctx, jvm.PulsarJars.ClassPath(w.Cache), filepath.Join(w.Scratch, "schemas"), w.source("schemas/Verdicts.java"))
}

func runSchemas(ctx context.Context, s *shard) error {
	cases, all := map[string][]schemacases.Case{}, []schemacases.Case{}
	for _, test := range s.Tests {
		some, err := s.schemaCases(test)
		if err != nil {
			return err
		}
		cases[test], all = some, append(all, some...)
	}
	if err := s.addPulsarsVerdicts(ctx, all); err != nil {
		return err
	}
	if err := s.startStandalone(ctx, ""); err != nil {
		return err
	}
	client, err := pulsar.NewClient(pulsar.ClientOptions{URL: pulsarURL, Logger: pulsarlog.DefaultNopLogger()})
	if err != nil {
		return err
	}
	defer client.Close()
	var differing []schemacases.Case
	for _, test := range s.Tests {
		start := time.Now()
		differences, err := playCases(ctx, client, test, cases[test])
		if err == nil && len(differences) > 0 {
			first := slices.MinFunc(differences, func(a, b difference) int { return len(a.String()) - len(b.String()) })
			err = fmt.Errorf("%d of %d cases differ; the shortest:\n%v", len(differences), len(cases[test]), first)
		}
		for _, d := range differences {
			differing = append(differing, d.steps)
		}
		if err := s.record(test, time.Since(start), err); err != nil {
			return err
		}
	}
	return writeCases(s.path("differences.jsonl"), differing)
}

func (s *shard) schemaCases(test string) (cases []schemacases.Case, err error) {
	name, seed, _ := strings.Cut(test, ".")
	if i := slices.IndexFunc(schemacases.Families, func(f schemacases.Family) bool { return f.Name == name }); i >= 0 {
		number, err := strconv.ParseUint(seed, 10, 64)
		return schemacases.Families[i].Cases(number), err
	}
	kept, err := os.ReadFile(filepath.Join(s.Checkout, keptCases))
	for line := range bytes.Lines(kept) {
		var c schemacases.Case
		err, cases = errors.Join(err, json.Unmarshal(line, &c)), append(cases, c)
	}
	return cases, err
}

func writeCases(file string, cases []schemacases.Case) error {
	var lines bytes.Buffer
	for _, c := range cases {
		if err := json.NewEncoder(&lines).Encode(c); err != nil {
			return err
		}
	}
	return os.WriteFile(file, lines.Bytes(), 0o644)
}

func (s *shard) addPulsarsVerdicts(ctx context.Context, cases []schemacases.Case) error {
	asked, answered := s.path("cases.jsonl"), s.path("verdicts.txt")
	if err := writeCases(asked, cases); err != nil {
		return err
	}
	classes := classPath(filepath.Join(s.Scratch, "schemas"), jvm.PulsarJars.ClassPath(s.Cache))
	if err := s.check(ctx, "pulsar", java(classes, "org.apache.pulsar.broker.service.schema.Verdicts", asked, answered)); err != nil {
		return err
	}
	written, err := os.ReadFile(answered)
	lines, tally := strings.Split(strings.TrimSpace(string(written)), "\n"), map[string]int{}
	if err != nil || len(lines) != len(cases) {
		return errors.Join(err, fmt.Errorf("%s has %d lines for %d cases", answered, len(lines), len(cases)))
	}
	for i, line := range lines {
		for j, verdict := range strings.Split(line, ",") {
			step := &cases[i][j]
			if step.Verdict != "" && step.Verdict != verdict {
				return fmt.Errorf("%s says %q where Pulsar says %q: %+v", keptCases, step.Verdict, verdict, *step)
			}
			step.Verdict = verdict
			tally[strings.Fields(verdict)[0]]++
		}
	}
	fmt.Printf("%d cases; Pulsar's verdicts:", len(cases))
	for _, verdict := range slices.Sorted(maps.Keys(tally)) {
		fmt.Printf(" %s %d", verdict, tally[verdict])
	}
	fmt.Println()
	return writeCases(asked, cases)
}

// A difference is a case up to the step whose verdict is not Pulsar's.
type difference struct {
	steps           schemacases.Case
	verdict, reason string
}

func (d difference) String() (all string) {
	for _, step := range d.steps {
		all += fmt.Sprintf("  %s %s %s%s %v under %s: Pulsar: %s\n", step.Action, step.Type, step.Schema, strings.Join(step.Halves, " "), step.Properties, step.Strategy, step.Verdict)
	}
	return fmt.Sprintf("%s  Geminga: %s %s", all, d.verdict, d.reason)
}

func playCases(ctx context.Context, client pulsar.Client, test string, cases []schemacases.Case) ([]difference, error) {
	const players = 8
	differences := make([][]difference, players)
	group, ctx := errgroup.WithContext(ctx)
	for n := range players {
		group.Go(func() error {
			p := player{client: client, namespace: fmt.Sprintf("public/%s-%d", test, n)}
			if err := call(ctx, http.MethodPut, "/admin/v2/namespaces/"+p.namespace, "", ""); err != nil {
				return err
			}
			for i := n; i < len(cases); i += players {
				for j, step := range cases[i] {
					verdict, reason, err := p.play(ctx, fmt.Sprint(p.namespace, "/case-", i), step)
					if err != nil {
						return fmt.Errorf("%+v: %w", step, err)
					}
					if !sameVerdict(verdict, step.Verdict) {
						differences[n] = append(differences[n], difference{cases[i][:j+1], verdict, reason})
						break
					}
				}
			}
			return nil
		})
	}
	err := group.Wait()
	return slices.Concat(differences...), err
}

func sameVerdict(a, b string) bool {
	isRefusal := func(verdict string) bool { return verdict != "accepted" && !strings.HasPrefix(verdict, "version") }
	return a == b || (a == "refused" || b == "refused") && isRefusal(a) && isRefusal(b)
}

// A player has a namespace to itself.
type player struct {
	client              pulsar.Client
	namespace, strategy string
}

func (p *player) play(ctx context.Context, topic string, step schemacases.Step) (verdict, reason string, err error) {
	if p.strategy != step.Strategy {
		p.strategy = step.Strategy
		if err := call(ctx, http.MethodPut, "/admin/v2/namespaces/"+p.namespace+"/schemaCompatibilityStrategy", "", strconv.Quote(p.strategy)); err != nil {
			return "", "", err
		}
	}
	var attached interface{ Close() }
	switch step.Action {
	case schemacases.Produce:
		attached, err = p.client.CreateProducer(pulsar.ProducerOptions{Topic: topic, Schema: clientSchema(step)})
	case schemacases.Consume:
		attached, err = p.client.Subscribe(pulsar.ConsumerOptions{Topic: topic, SubscriptionName: "s", SubscriptionMode: pulsar.NonDurable, Schema: clientSchema(step)})
	default:
		return postSchema(ctx, topic, step)
	}
	if err == nil {
		attached.Close()
		return "accepted", "", nil
	} else if strings.Contains(err.Error(), "IncompatibleSchema") {
		return "refused", err.Error(), nil
	}
	return "", "", err
}

// protocolTypes are in the order of their numbers in the protocol.
var protocolTypes = strings.Fields(`NONE STRING JSON PROTOBUF AVRO BOOLEAN INT8 INT16 INT32 INT64 FLOAT DOUBLE DATE TIME TIMESTAMP
	KEY_VALUE INSTANT LOCAL_DATE LOCAL_TIME LOCAL_DATE_TIME PROTOBUF_NATIVE AUTO_CONSUME EXTERNAL`)

// clientSchema returns one that the client sends as it is.
func clientSchema(step schemacases.Step) pulsar.Schema {
	data := []byte(step.Schema)
	for _, half := range step.Halves {
		data = append(binary.BigEndian.AppendUint32(data, uint32(len(half))), half...)
	}
	return &pulsar.BytesSchema{SchemaInfo: pulsar.SchemaInfo{
		Name: "s", Type: pulsar.SchemaType(slices.Index(protocolTypes, step.Type)), Schema: string(data), Properties: step.Properties,
	}}
}

func postSchema(ctx context.Context, topic string, step schemacases.Step) (verdict, reason string, err error) {
	route := map[string]string{schemacases.Upload: "/schema", schemacases.Test: "/compatibility"}[step.Action]
	body, _ := json.Marshal(map[string]any{"type": step.Type, "schema": step.Schema, "properties": step.Properties}) // they are strings
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, httpURL+"/admin/v2/schemas/"+topic+route, bytes.NewReader(body))
	if err != nil {
		return "", "", err
	}
	request.Header.Set("Content-Type", "application/json")
	response, err := loopback.Do(request)
	if err != nil {
		return "", "", err
	}
	defer response.Body.Close()
	body, err = io.ReadAll(response.Body)
	var answer struct {
		Version       *struct{ Version int64 }
		Compatibility bool
	}
	switch {
	case response.StatusCode == http.StatusUnprocessableEntity:
		return "invalid", string(body), err
	case response.StatusCode == http.StatusConflict:
		return "incompatible", string(body), err
	case response.StatusCode >= http.StatusMultipleChoices || json.Unmarshal(body, &answer) != nil:
		return "", "", fmt.Errorf("%s %s", response.Status, body)
	case answer.Version != nil:
		return fmt.Sprint("version ", answer.Version.Version), "", nil
	case answer.Compatibility:
		return "accepted", "", nil
	}
	return "incompatible", "", nil
}
