package schema

import (
	"cmp"
	"context"
	"encoding/binary"
	"log/slog"
	"slices"
	"testing"

	"google.golang.org/protobuf/encoding/protowire"

	"github.com/geminga-mq/geminga/cluster/regiontest"
	"github.com/geminga-mq/geminga/geo"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/wire"
	"github.com/geminga-mq/geminga/policy"
	"github.com/geminga-mq/geminga/storage"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// openRegistry returns one that sends nothing by itself.
func openRegistry(t *testing.T) *Registry {
	o := Options{Node: regiontest.Node(t), Logger: slog.New(slog.DiscardHandler)}
	o.Rules = func(context.Context, names.Topic) (Rules, error) { return Rules{Strategy: policy.Full}, nil }
	o.Storage = must(storage.Open(t.Context(), storage.Options{Node: o.Node, Dir: t.TempDir()}))
	t.Cleanup(func() { o.Storage.Close() })
	o.Catalog = must(policy.OpenCatalog(t.Context(), o.Node.Store(), o.Node.Region(), o.Logger))
	t.Cleanup(o.Catalog.Close)
	o.Links = must(geo.Start(t.Context(), geo.Options{Region: o.Node.Region(), Node: "n", Listen: "127.0.0.1:0", Catalog: o.Catalog, Logger: o.Logger}))
	t.Cleanup(o.Links.Close)
	r := must(Open(t.Context(), o))
	t.Cleanup(r.Close)
	r.syncer.tasks.Stop()
	return r
}

func entryOf(version uint64) storage.Entry {
	metadata := protowire.AppendBytes(protowire.AppendTag(nil, 16, protowire.BytesType), binary.BigEndian.AppendUint64(nil, version))
	return storage.Entry{Data: wire.AppendChecksummed(nil, append(binary.BigEndian.AppendUint32(nil, uint32(len(metadata))), metadata...))}
}

func TestEntriesLeaveWithIDsAndWaitForTheirSchemas(t *testing.T) {
	ctx, topic := t.Context(), must(names.ParseTopic("t-partition-1"))
	here, there, s := openRegistry(t), openRegistry(t), fieldOf(`"int"`)
	must(here.Upload(ctx, topic, s))
	id := must(here.Versions(ctx, topic))[0]

	stored := []storage.Entry{entryOf(0), entryOf(7), entryOf(firstID + 1), entryOf(rawVersion)}
	leaving := slices.Clone(stored)
	needs := here.Gate(topic).Outgoing(leaving)
	for i, want := range []int64{id, lostVersion, firstID + 1, rawVersion} {
		if got, _ := wire.SchemaVersion(leaving[i].Data); got != want || wire.Verify(leaving[i].Data) != nil {
			t.Errorf("entry %d leaves with version %d, want %d and a sound checksum", i, got, want)
		}
	}
	if got, _ := wire.SchemaVersion(stored[0].Data); got != 0 {
		t.Error("the stored entry has changed")
	}

	pass := func(body *Schema) error {
		v := must(here.read(ctx, topic))
		_, err := there.receive(ctx, syncRequest{Topic: v.topic.String(), Versions: []syncVersion{{v.current[0].versionState, body}}})
		return cmp.Or(err, there.Gate(topic).Incoming(geo.Address{Region: "here"}, needs))
	}
	if pass(nil) == nil {
		t.Error("entries pass before their schema")
	}
	if err := pass(&s); err != nil {
		t.Errorf("entries wait after their schema has come: %v", err)
	}

	// Nothing can wait for a schema that its sender no longer has.
	must(here.Delete(ctx, topic, false))
	if needs := here.Gate(topic).Outgoing(slices.Clone(stored)); needs != nil {
		t.Errorf("they need %x", needs)
	}
}
