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

// The catalog keeps only its latest values, so the calls that change it are recorded in the metadata of the
// region that took them. Topics' policies have __change_events instead.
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

// isAudited leaves out work on topics, but for their grants, and the calls of a failover, which has [RecordMove].
func isAudited(r *request, route route) bool {
	onTopic := r.pathValues["topic"] != "" && !strings.Contains(route.pattern, "/permissions")
	return slices.Contains([]string{put, post, del}, r.Method) && !r.forwarded() && !onTopic && !strings.Contains(route.pattern, "/failover/")
}

func (a *api) auditRecordOf(r *request, route route) auditRecord {
	c := auditRecord{Time: time.Now().UTC(), ChangedBy: r.role(), Region: a.Node.Region(), Tenant: r.pathValues["tenant"], Method: r.Method}
	if namespace, err := r.namespace(); err == nil {
		c.Namespace = namespace.String()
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
	c.Policy = strings.Join(path, "/")
	if strings.HasPrefix(route.pattern, v2+"/resource-quotas/") {
		c.Policy = "resource-quotas/" + c.Policy
	}
	if quota := r.query.Get("backlogQuotaType"); quota != "" {
		c.Policy += "/" + quota
	}
	// These bodies may hold keys or passwords.
	if !r.hasNoBody() && !slices.Contains([]string{"/issuer", "/offloadPolicies", "/{cluster}"}, route.pattern[strings.LastIndex(route.pattern, "/"):]) {
		c.Value = strings.TrimSpace(string(r.body))
	}
	for _, text := range []*string{&c.Policy, &c.Value} {
		if len(*text) > maxAuditValueBytes {
			*text = strings.ToValidUTF8((*text)[:maxAuditValueBytes], "") + "…"
		}
	}
	return c
}

// audit follows a call that has succeeded, even if its caller has gone.
func (a *api) audit(r *request, route route) {
	if !isAudited(r, route) {
		return
	}
	c := a.auditRecordOf(r, route)
	if err := storeAuditRecord(context.WithoutCancel(r.ctx), a.Node.Store(), rand.Text()[:6], c); err != nil {
		a.Logger.Warn("an admin call took effect, but could not be recorded", "role", c.ChangedBy, "method", c.Method, "path", r.URL.EscapedPath(), "error", err)
	}
}

// storeAuditRecord drops the tenant's oldest to make room. It stores a change with the same time and suffix once.
func storeAuditRecord(ctx context.Context, store *cluster.Store, suffix string, c auditRecord) error {
	prefix := auditPrefix + cmp.Or(c.Tenant, "~") + "/"
	key := fmt.Sprintf("%s%019d-%s", prefix, c.Time.UnixNano(), suffix)
	earlier, err := store.List(ctx, prefix)
	if err != nil || slices.ContainsFunc(earlier, func(record cluster.Record) bool { return record.Key == key }) {
		return err
	}
	write := cluster.Change{Puts: []cluster.Record{{Key: key, Value: auditFormat.Marshal(c)}}}
	for _, record := range earlier[:min(max(len(earlier)+1-maxAuditRecords, 0), pruneBatchSize)] {
		write.Deletes = append(write.Deletes, record.Key)
	}
	_, err = store.Commit(ctx, write)
	return err
}

// listAuditRecords gives a tenant's admin those of its tenants, oldest first.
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
		var life []auditRecord
		for _, record := range records {
			var c auditRecord
			if err := auditFormat.Unmarshal(record.Value, &c); err != nil {
				return nil, err
			}
			// A tenant that is made again may be someone else's.
			life = append(life, c)
			if !r.caller.Superuser && c.Method == del && c.Namespace == "" && c.Policy == "" {
				life = nil
			}
		}
		changes = append(changes, life...)
	}
	slices.SortStableFunc(changes, func(a, b auditRecord) int { return a.Time.Compare(b.Time) })
	return changes, nil
}
