package policy

import (
	"encoding/json"
	"strconv"
)

// quotedInt is a number that may come in quotes. Pulsar reads those, and scripts that set quotas rely on it.
type quotedInt int64

func (q *quotedInt) UnmarshalJSON(data []byte) error {
	var text string
	if json.Unmarshal(data, &text) == nil {
		if n, err := strconv.ParseInt(text, 10, 64); err == nil {
			*q = quotedInt(n)
			return nil
		}
	}
	return json.Unmarshal(data, (*int64)(q))
}
