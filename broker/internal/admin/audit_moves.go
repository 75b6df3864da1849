package admin

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"

	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/policy"
)

// RecordMove adds a stage of a move to the region's audit records. Every broker of every region that hears of it does
// so, under the same key, so the record survives the loss of the region that was asked.
func RecordMove(ctx context.Context, store *cluster.Store, name names.Namespace, report policy.MoveReport) error {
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
	return storeAuditRecord(ctx, store, fmt.Sprintf("move%d", order), auditRecord{
		Time: report.Time, ChangedBy: report.By, Region: report.Region, Tenant: name.Tenant, Namespace: name.String(),
		Policy: "failover", Method: post, Value: string(value),
	})
}
