// Package audit keeps the record of who changed what. The catalog keeps only its latest values, so the calls that
// change it are recorded in the metadata of the region that took them. Changes to topic policies are in __change_events
// instead. A record's key is:
//
//	changes/<tenant, or ~ for none>/<Unix nanoseconds>-<random, or for a move its stage>
//
// A call is recorded once, after it took effect, by the node that took it. Each tenant has its own allowance of records,
// so that none can push out another's history.
package audit

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"log/slog"
	"net/http"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/adminrpc"
	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/stored"
	"github.com/geminga-mq/geminga/policy"
)

const (
	keyPrefix      = "changes/"
	noTenant       = "~"
	maxRecords     = 1000 // of a tenant
	maxValueBytes  = 2048
	pruneBatchSize = 100
)

var format = stored.Format{Name: "record of an admin call", Version: 1}

// Record describes one call.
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

// Log is a region's audit records.
type Log struct {
	Node   *cluster.Node
	Logger *slog.Logger
}

// Write records a call that has succeeded, even if ctx has ended. It fills in the time, the caller and the region.
func (l *Log) Write(ctx context.Context, caller adminrpc.Caller, entry Record) {
	if caller.Forwarded {
		return
	}
	entry.Time, entry.ChangedBy, entry.Region = time.Now().UTC(), caller.NameIn(entry.Tenant), l.Node.Region()
	for _, text := range []*string{&entry.Policy, &entry.Value} {
		if len(*text) > maxValueBytes {
			*text = strings.ToValidUTF8((*text)[:maxValueBytes], "") + "…"
		}
	}
	if err := l.put(context.WithoutCancel(ctx), rand.Text()[:6], entry); err != nil {
		l.Logger.Warn("an admin call took effect, but could not be recorded",
			"role", entry.ChangedBy, "method", entry.Method, "path", path.Join(cmp.Or(entry.Namespace, entry.Tenant), entry.Policy), "error", err)
	}
}

// RecordMove adds a stage of a move to the region's audit records. Every broker of every region that hears of it does
// so, under the same key, so the record survives the loss of the region that was asked.
func (l *Log) RecordMove(ctx context.Context, name names.Namespace, report policy.MoveReport) error {
	value, err := json.Marshal(struct {
		policy.Move
		Stage  policy.MoveStage `json:"stage"`
		Cause  string           `json:"cause"`
		Reason string           `json:"reason,omitempty"`
	}{report.Move, report.Stage, report.Kind(), report.Reason})
	if err != nil {
		return err
	}
	order := slices.Index([]policy.MoveStage{policy.CatchingUp, policy.HandingOver, policy.Done, policy.Cancelled}, report.Stage)
	return l.put(ctx, fmt.Sprintf("move%d", order), Record{
		Time: report.Time, ChangedBy: report.By, Region: report.Region, Tenant: name.Tenant, Namespace: name.String(),
		Policy: "failover", Method: http.MethodPost, Value: string(value),
	})
}

// put drops the tenant's oldest records to make room. Storing a record again with the same time and
// suffix does nothing.
func (l *Log) put(ctx context.Context, suffix string, entry Record) error {
	prefix := keyPrefix + cmp.Or(entry.Tenant, noTenant) + "/"
	key := fmt.Sprintf("%s%019d-%s", prefix, entry.Time.UnixNano(), suffix)
	earlier, err := l.Node.Store().List(ctx, prefix)
	if err != nil || slices.ContainsFunc(earlier, func(record cluster.Record) bool { return record.Key == key }) {
		return err
	}
	write := cluster.Change{Puts: []cluster.Record{{Key: key, Value: format.Marshal(entry)}}}
	for _, record := range earlier[:min(max(len(earlier)+1-maxRecords, 0), pruneBatchSize)] {
		write.Deletes = append(write.Deletes, record.Key)
	}
	_, err = l.Node.Store().Commit(ctx, write)
	return err
}

// All returns every record, oldest first.
func (l *Log) All(ctx context.Context) ([]Record, error) {
	records, err := l.read(ctx, keyPrefix)
	return oldestFirst(records), err
}

// OfTenants returns the records that the admins of some tenants may see, oldest first.
func (l *Log) OfTenants(ctx context.Context, tenants []string) (visible []Record, _ error) {
	for _, tenant := range tenants {
		records, err := l.read(ctx, keyPrefix+tenant+"/")
		if err != nil {
			return nil, err
		}
		// A tenant that is created again may belong to someone else, so hide what came before its delete.
		since := 0
		for i, entry := range records {
			if entry.Method == http.MethodDelete && entry.Namespace == "" && entry.Policy == "" {
				since = i + 1
			}
		}
		visible = append(visible, records[since:]...)
	}
	return oldestFirst(visible), nil
}

func (l *Log) read(ctx context.Context, prefix string) ([]Record, error) {
	listed, err := l.Node.Store().List(ctx, prefix)
	records := make([]Record, len(listed))
	for i, record := range listed {
		err = cmp.Or(err, format.Unmarshal(record.Value, &records[i]))
	}
	return records, err
}

func oldestFirst(records []Record) []Record {
	slices.SortStableFunc(records, func(a, b Record) int { return a.Time.Compare(b.Time) })
	return records
}

// Prune limits the audit records of all deleted tenants together to one tenant's allowance, by dropping
// the oldest.
func (l *Log) Prune(ctx context.Context, catalog *policy.Catalog) error {
	records, err := l.Node.Store().List(ctx, keyPrefix)
	if err == nil {
		err = catalog.Refresh(ctx)
	}
	if err != nil {
		return err
	}
	tenants := catalog.Tenants.Names()
	var keys []string
	for _, record := range records {
		tenant, _, _ := strings.Cut(strings.TrimPrefix(record.Key, keyPrefix), "/")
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
}
