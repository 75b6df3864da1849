// Package audit keeps the record of who changed what, in the metadata of the region that took the call. Changes to
// topic policies are in __change_events instead. A record's key is:
//
//	<kind>/<tenant, or ~ for none>/<Unix nanoseconds>-<random, or for a move its stage>
//
// A call is recorded once, after it took effect, by the node that took it. Each tenant has an allowance of records of
// each [Kind], so that nobody can push out another tenant's history, or that of calls which need a higher permission.
package audit

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/stored"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/policy"
)

const (
	noTenant       = "~"
	maxRecords     = 1000 // of a tenant, of each kind
	maxValueBytes  = 2048
	pruneBatchSize = 100
)

var format = stored.Format{Name: "record of an admin call", Version: 1}

// Kind is what a call acts on, and the prefix of its record's key. A node of version 1 knows only Catalog.
type Kind string

const (
	Catalog       Kind = "changes/" // tenants, namespaces, grants, regions and nodes
	Topics        Kind = "topic-changes/"
	Subscriptions Kind = "subscription-changes/"
)

var kinds = []Kind{Catalog, Topics, Subscriptions}

type Record struct {
	Time      time.Time `json:"time"`
	ChangedBy string    `json:"changedBy"`
	Region    string    `json:"region"`
	Tenant    string    `json:"tenant,omitempty"`
	Namespace string    `json:"namespace,omitempty"`
	// Policy is what the path names within the tenant or namespace, or without those the whole path.
	Policy string `json:"policy,omitempty"`
	Method string `json:"method"`
	Value  string `json:"value,omitempty"`
}

func (r Record) deletesTenant() bool {
	return r.Method == http.MethodDelete && r.Namespace == "" && r.Policy == ""
}

type Log struct{ Node *cluster.Node }

// Write records a call that has succeeded, even if ctx has ended. It fills in the time and the region.
func (l Log) Write(ctx context.Context, kind Kind, entry Record) (err error) {
	entry.Time, entry.Region = time.Now().UTC(), l.Node.Region()
	for _, text := range []*string{&entry.Policy, &entry.Value} {
		if len(*text) > maxValueBytes {
			*text = strings.ToValidUTF8((*text)[:maxValueBytes], "") + "…"
		}
	}
	for _, k := range kinds {
		// A tenant's delete hides the records before it, so it must last as long as those of any kind do.
		if k == kind || entry.deletesTenant() {
			err = cmp.Or(err, l.put(context.WithoutCancel(ctx), k, rand.Text()[:6], entry))
		}
	}
	return err
}

// RecordMove adds a stage of a move to the region's audit records. Every broker of every region that hears of it does
// so, under the same key, so the record survives the loss of the region that was asked.
func (l Log) RecordMove(ctx context.Context, name names.Namespace, report policy.MoveReport) error {
	value, _ := json.Marshal(struct { // strings always encode
		policy.Move
		Stage  policy.MoveStage `json:"stage"`
		Cause  string           `json:"cause"`
		Reason string           `json:"reason,omitempty"`
	}{report.Move, report.Stage, report.Kind(), report.Reason})
	order := slices.Index([]policy.MoveStage{policy.CatchingUp, policy.HandingOver, policy.Done, policy.Cancelled}, report.Stage)
	return l.put(ctx, Catalog, fmt.Sprintf("move%d", order), Record{
		Time: report.Time, ChangedBy: report.By, Region: report.Region, Tenant: name.Tenant, Namespace: name.String(),
		Policy: "failover", Method: http.MethodPost, Value: string(value),
	})
}

// put drops the tenant's oldest records to make room. Storing a record again with the same time and
// suffix does nothing.
func (l Log) put(ctx context.Context, kind Kind, suffix string, entry Record) error {
	// A full store still takes records, whose number is bounded. One with an alarm would only keep the caller waiting.
	if l.Node.Store().Usage().Alarm {
		return cluster.ErrFull
	}
	prefix := string(kind) + cmp.Or(entry.Tenant, noTenant) + "/"
	key := fmt.Sprintf("%s%019d-%s", prefix, entry.Time.UnixNano(), suffix)
	// Mostly one record is to go. More are only after calls at once, which each dropped the same.
	oldest, total, err := l.Node.Store().First(ctx, prefix, 1)
	excess := min(max(total+1-maxRecords, 0), pruneBatchSize)
	if err == nil && excess > 1 {
		oldest, _, err = l.Node.Store().First(ctx, prefix, excess)
	}
	if err != nil {
		return err
	}
	write := cluster.Change{Guards: []cluster.Guard{{Key: key}}, Puts: []cluster.Record{{Key: key, Value: format.Marshal(entry)}}}
	for _, record := range oldest[:min(excess, len(oldest))] {
		write.Deletes = append(write.Deletes, record.Key)
	}
	if _, err := l.Node.Store().Commit(ctx, write); !errors.Is(err, cluster.ErrConflict) {
		return err
	}
	return nil
}

// All returns every record, oldest first.
func (l Log) All(ctx context.Context) ([]Record, error) { return l.read(ctx, "") }

// OfTenants returns the records that the admins of some tenants may see, oldest first.
func (l Log) OfTenants(ctx context.Context, tenants []string) (visible []Record, _ error) {
	for _, tenant := range tenants {
		records, err := l.read(ctx, tenant+"/")
		if err != nil {
			return nil, err
		}
		// A tenant that is created again may belong to someone else, so hide what came before its delete.
		since := 0
		for i, entry := range records {
			if entry.deletesTenant() {
				since = i + 1
			}
		}
		visible = append(visible, records[since:]...)
	}
	return oldestFirst(visible), nil
}

// read returns the records of every kind whose keys go on with a prefix, oldest first.
func (l Log) read(ctx context.Context, prefix string) ([]Record, error) {
	byKind, err := tasks.Map(kinds, func(kind Kind) ([]cluster.Record, error) { return l.Node.Store().List(ctx, string(kind)+prefix) })
	listed := slices.Concat(byKind...)
	records := make([]Record, len(listed))
	for i, record := range listed {
		err = cmp.Or(err, format.Unmarshal(record.Value, &records[i]))
	}
	return slices.Compact(oldestFirst(records)), err // a tenant's delete is under every kind
}

func oldestFirst(records []Record) []Record {
	slices.SortStableFunc(records, func(a, b Record) int { return a.Time.Compare(b.Time) })
	return records
}

// Prune limits the audit records of all deleted tenants together to one tenant's allowance, by dropping
// the oldest.
func (l Log) Prune(ctx context.Context, catalog *policy.Catalog) error {
	return tasks.All(kinds, func(kind Kind) error {
		records, err := l.Node.Store().List(ctx, string(kind))
		if err := cmp.Or(err, catalog.Refresh(ctx)); err != nil {
			return err
		}
		tenants := catalog.Tenants.Names()
		var keys []string
		for _, record := range records {
			tenant, _, _ := strings.Cut(strings.TrimPrefix(record.Key, string(kind)), "/")
			if _, exists := slices.BinarySearch(tenants, tenant); !exists && tenant != noTenant {
				keys = append(keys, record.Key)
			}
		}
		slices.SortFunc(keys, func(a, b string) int { return strings.Compare(path.Base(a), path.Base(b)) })
		for some := range slices.Chunk(keys[:max(len(keys)-maxRecords, 0)], pruneBatchSize) {
			if _, err := l.Node.Store().Commit(ctx, cluster.Change{Deletes: some}); err != nil {
				return err
			}
		}
		return nil
	})
}
