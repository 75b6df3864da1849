package schema

import (
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/policy"
)

// A step is as the conformance suite `schemas` writes it.
type step struct {
	Action, Type, Schema, Verdict string
	Strategy                      policy.SchemaStrategy
	Halves                        []string
	Properties                    map[string]string
}

func (s step) schema() (Schema, error) {
	if s.Halves == nil {
		return FromText(s.Type, s.Schema, s.Properties)
	}
	pair := Schema{Type: KeyValue, Properties: s.Properties}
	for _, half := range s.Halves {
		pair.Data = append(binary.BigEndian.AppendUint32(pair.Data, uint32(len(half))), half...)
	}
	return pair, nil
}

func (s step) play(ctx context.Context, r *Registry, topic names.Topic) (verdict string, err error) {
	rules := Rules{Strategy: s.Strategy, AutoUpdate: true}
	r.Rules = func(context.Context, names.Topic) (Rules, error) { return rules, nil }
	schema, err := s.schema()
	verdict = "accepted"
	switch {
	case err != nil:
	case s.Action == "upload":
		var number int64
		number, err = r.Upload(ctx, topic, schema)
		verdict = fmt.Sprint("version ", number)
	case s.Action == "test":
		_, err = r.Test(ctx, topic, schema)
	case s.Action == "produce":
		_, err = r.AdmitProducer(ctx, topic, schema, rules)
	default:
		err = r.AdmitConsumer(ctx, topic, schema, rules, true)
	}
	switch {
	case errors.Is(err, ErrInvalid):
		return "invalid", err
	case errors.Is(err, ErrIncompatible):
		return "incompatible", err
	case err != nil:
		return "failed", err
	}
	return verdict, nil
}

func readLines[T any](t *testing.T, file string) (all []T) {
	for line := range bytes.Lines(must(os.ReadFile(file))) {
		var item T
		if err := json.Unmarshal(line, &item); err != nil {
			t.Fatal(err)
		}
		all = append(all, item)
	}
	return all
}

// The conformance suite checks that these are Pulsar's verdicts.
func TestVerdictsArePulsars(t *testing.T) {
	r := openRegistry(t)
	for i, steps := range readLines[[]step](t, "testdata/verdicts.jsonl") {
		for j, s := range steps {
			got, err := s.play(t.Context(), r, must(names.ParseTopic(fmt.Sprint("t", i))))
			// A client is not told the kind of a refusal.
			anyRefusal := s.Verdict == "refused" || strings.HasPrefix(s.Verdict, "in") && (s.Action == "produce" || s.Action == "consume")
			if got != s.Verdict && (!anyRefusal || !strings.HasPrefix(got, "in")) {
				t.Errorf("line %d, step %d: %s (%v), want %s", i+1, j+1, got, err, s.Verdict)
				break
			}
		}
	}
}

// The file has the version that 0.1.0 gives each definition, or none if it refuses it.
func TestVersionsAreThoseOfTheFirstRelease(t *testing.T) {
	for i, known := range readLines[struct {
		step
		Version int64
	}](t, "testdata/versions-0.1.0.jsonl") {
		p, err := parse(must(known.schema()))
		if err != nil {
			t.Errorf("line %d: %v", i+1, err)
		} else if got := (versionState{Digest: p.digest[:]}).id(); p.needsV2 != (known.Version == 0) || got != cmp.Or(known.Version, got) {
			t.Errorf("line %d has version %d, want %d; needs region version 2: %v", i+1, got, known.Version, p.needsV2)
		}
	}
}

// store adds a version unchecked, as another region or release would.
func store(t *testing.T, r *Registry, topic names.Topic, s Schema, region string, numbered bool) {
	err := r.update(t.Context(), topic, func(e *edit) error {
		return r.put(t.Context(), e, e.current.next(mustParse(t, s).digest[:], 0, region, numbered), &s, Rules{})
	})
	if err != nil {
		t.Fatal(err)
	}
}

func TestATopicGoesOnWithWhatTheFirstReleaseLetIn(t *testing.T) {
	ctx, r, rules := t.Context(), openRegistry(t), Rules{Strategy: policy.Full, AutoUpdate: true}
	const dashed = `{"name":"a-b","type":"int"}`
	for i, versions := range [][]Schema{
		{recordOf(dashed), recordOf(dashed + `,{"name":"c","type":"int","default":0}`)},
		{{Type: JSON, Data: []byte(`{"type":"object"}`)}, {Type: JSON, Data: fieldOf(`"int"`).Data}},
		{avroOf(`["null","int"]`)},
		{{Type: 8, Data: []byte("null")}},
	} {
		topic := must(names.ParseTopic(fmt.Sprint("t", i)))
		if _, err := r.AdmitProducer(ctx, topic, versions[0], rules); !errors.Is(err, ErrInvalid) {
			t.Errorf("a new topic takes %s: %v", versions[0].Data, err)
		}
		store(t, r, topic, versions[0], r.Node.Region(), true)
		for want, s := range versions {
			got, err := r.AdmitProducer(ctx, topic, s, rules)
			if err := cmp.Or(err, r.AdmitConsumer(ctx, topic, versions[0], rules, false)); err != nil || got != int64(want) {
				t.Errorf("%s has version %d, want %d: %v", s.Data, got, want, err)
			}
		}
	}
}

func TestAConsumerMayHaveTheOnlySchemaThatIsAllowed(t *testing.T) {
	r, topic, rules := openRegistry(t), must(names.ParseTopic("t")), Rules{Strategy: policy.AlwaysIncompatible}
	must(r.Upload(t.Context(), topic, fieldOf(`"int"`)))
	if err := r.AdmitConsumer(t.Context(), topic, fieldOf(`"int"`), rules, false); err != nil {
		t.Error(err)
	}
	if err := r.AdmitConsumer(t.Context(), topic, fieldOf(`"long"`), rules, false); !errors.Is(err, ErrIncompatible) {
		t.Errorf("another schema: %v", err)
	}
}

func TestAnAdminCountsAReplicatedTopicsVersions(t *testing.T) {
	r, topic := openRegistry(t), must(names.ParseTopic("t"))
	all := []Schema{fieldOf(`"int"`), fieldOf(`"long"`), fieldOf(`"float"`)}
	for i, s := range all {
		store(t, r, topic, s, "west", i == 0)
	}
	for i, want := range all {
		if got := must(r.Counted(t.Context(), topic, int64(i))); !bytes.Equal(got.Schema.Data, want.Data) {
			t.Errorf("version %d is %s", i, got.Schema.Data)
		}
	}
	for _, number := range []int64{-1, 3} {
		if _, err := r.Counted(t.Context(), topic, number); !errors.Is(err, ErrNotFound) {
			t.Errorf("version %d: %v", number, err)
		}
	}
}

func TestThePairsTextIsJSON(t *testing.T) {
	inner := must(step{Halves: []string{"null", "// a comment\n\"int\""}}.schema())
	outer := must(step{Halves: []string{"", string(inner.Data)}, Properties: map[string]string{"value.schema.type": "KEY_VALUE"}}.schema())
	if got, want := outer.Text(), `{"key":"","value":{"key":null,"value":"int"}}`; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}
