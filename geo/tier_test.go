package geo

import (
	"testing"

	"github.com/geminga-mq/geminga/internal/tier"
)

func TestMain(m *testing.M) { tier.Run(m) }
