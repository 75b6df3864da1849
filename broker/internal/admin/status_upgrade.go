package admin

import (
	"fmt"

	"github.com/geminga-mq/geminga/internal/version"
)

// addUpgradeNotice adds no problem: a region may stay unfinalized for as long as it wants a way back.
func (s *status) addUpgradeNotice(regionVersion int) {
	if regionVersion < version.Newest {
		s.Notices = append(s.Notices, fmt.Sprintf(
			"the upgrade of %s is not finalized, so what needs version %d is still off: see `geminga upgrade status`", s.Region, version.Newest))
	}
}
