package admin

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/stored"
)

// The catalog keeps only its latest values, so the calls that change it are audited in the metadata of the region that
// took them. Changes to topic policies are in __change_events instead. A record's key is:
//
//	changes/<tenant, or ~ for none>/<Unix nanoseconds>-<random, or for a move its stage>
const (
	auditPrefix = "changes/"
	// Each tenant has its own allowance, so that none can push out another's history.
	maxAuditRecords    = 1000
	maxAuditValueBytes = 2048
	pruneBatchSize     = 100
)

var auditFormat = stored.Format{Name: "record of an admin call", Version: 1}

type auditRecord struct {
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

// isAudited reports whether a call is recorded. Calls on topics are not, except for grants. Failovers are recorded by
// [RecordMove].
func isAudited(r *request, route route) bool {
	onTopic := r.pathValues["topic"] != "" && !strings.Contains(route.pattern, "/permissions")
	return slices.Contains([]string{put, post, del}, r.Method) && !r.forwarded() && !onTopic && !strings.Contains(route.pattern, "/failover/")
}

func (a *api) auditRecordOf(r *request, route route) auditRecord {
	entry := auditRecord{Time: time.Now().UTC(), ChangedBy: r.role(), Region: a.Node.Region(), Tenant: r.pathValues["tenant"], Method: r.Method}
	if namespace, err := r.namespace(); err == nil {
		entry.Namespace = namespace.String()
	}
	var path []string
	for part := range strings.SplitSeq(strings.TrimPrefix(strings.TrimPrefix(route.pattern, v2), "/geminga/v1")[1:], "/") {
		if part == "{tenant}" || part == "{namespace}" {
			path = nil
		} else if value, variable := r.pathValues[strings.Trim(part, "{}")]; variable && part[0] == '{' {
			path = append(path, value)
		} else {
			path = append(path, part)
		}
	}
	entry.Policy = strings.Join(path, "/")
	if strings.HasPrefix(route.pattern, v2+"/resource-quotas/") {
		entry.Policy = "resource-quotas/" + entry.Policy
	}
	if quota := r.query.Get("backlogQuotaType"); quota != "" {
		entry.Policy += "/" + quota
	}
	// These bodies may hold keys or passwords.
	if !r.hasNoBody() && !slices.Contains([]string{"/issuer", "/offloadPolicies", "/{cluster}"}, route.pattern[strings.LastIndex(route.pattern, "/"):]) {
		entry.Value = strings.TrimSpace(string(r.body))
	}
	for _, text := range []*string{&entry.Policy, &entry.Value} {
		if len(*text) > maxAuditValueBytes {
			*text = strings.ToValidUTF8((*text)[:maxAuditValueBytes], "") + "…"
		}
	}
	return entry
}

// audit records a call that has succeeded, even if its caller has gone.
func (a *api) audit(r *request, route route) {
	if !isAudited(r, route) {
		return
	}
	entry := a.auditRecordOf(r, route)
	if err := storeAuditRecord(context.WithoutCancel(r.ctx), a.Node.Store(), rand.Text()[:6], entry); err != nil {
		a.Logger.Warn("an admin call took effect, but could not be recorded", "role", entry.ChangedBy, "method", entry.Method, "path", r.URL.EscapedPath(), "error", err)
	}
}

// storeAuditRecord drops the tenant's oldest records to make room. Storing a record again with the same time and
// suffix does nothing.
func storeAuditRecord(ctx context.Context, store *cluster.Store, suffix string, entry auditRecord) error {
	prefix := auditPrefix + cmp.Or(entry.Tenant, "~") + "/"
	key := fmt.Sprintf("%s%019d-%s", prefix, entry.Time.UnixNano(), suffix)
	earlier, err := store.List(ctx, prefix)
	if err != nil || slices.ContainsFunc(earlier, func(record cluster.Record) bool { return record.Key == key }) {
		return err
	}
	write := cluster.Change{Puts: []cluster.Record{{Key: key, Value: auditFormat.Marshal(entry)}}}
	for _, record := range earlier[:min(max(len(earlier)+1-maxAuditRecords, 0), pruneBatchSize)] {
		write.Deletes = append(write.Deletes, record.Key)
	}
	_, err = store.Commit(ctx, write)
	return err
}

// listAuditRecords returns the records oldest first. A tenant's admin gets only those of its own tenants.
func (a *api) listAuditRecords(r *request) (any, error) {
	prefixes := []string{auditPrefix}
	if !r.caller.Superuser {
		prefixes = nil
		for _, tenant := range a.tenantsOf(r) {
			prefixes = append(prefixes, auditPrefix+tenant+"/")
		}
	}
	changes := []auditRecord{}
	for _, prefix := range prefixes {
		records, err := a.Node.Store().List(r.ctx, prefix)
		if err != nil {
			return nil, err
		}
		var visible []auditRecord
		for _, record := range records {
			var entry auditRecord
			if err := auditFormat.Unmarshal(record.Value, &entry); err != nil {
				return nil, err
			}
			// A tenant that is created again may belong to someone else, so hide what came before its delete.
			visible = append(visible, entry)
			if !r.caller.Superuser && entry.Method == del && entry.Namespace == "" && entry.Policy == "" {
				visible = nil
			}
		}
		changes = append(changes, visible...)
	}
	slices.SortStableFunc(changes, func(a, b auditRecord) int { return a.Time.Compare(b.Time) })
	return changes, nil
}
