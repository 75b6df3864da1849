package stats

import (
	"testing"
)

func TestPartitionedStatsCountWhatEveryPartitionDropped(t *testing.T) {
	partition := func(n int64, blocked bool) Topic {
		return Topic{Subscriptions: map[string]Subscription{"s": {
			MsgRateExpired: float64(n), TotalMsgExpired: n, TotalMsgEvicted: n, LastExpireTimestamp: n, BlockedSubscriptionOnUnackedMsgs: blocked,
		}}}
	}
	s := Sum([]Topic{partition(1, false), partition(4, true), partition(2, false)}).Subscriptions["s"]
	if s.MsgRateExpired != 7 || s.TotalMsgExpired != 7 || s.TotalMsgEvicted != 7 || s.LastExpireTimestamp != 4 || !s.BlockedSubscriptionOnUnackedMsgs {
		t.Errorf("got %+v", s)
	}
}
