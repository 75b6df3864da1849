package schema

import (
	"fmt"
	"strings"
	"testing"
)

// ring returns a record that holds itself by way of others, which all have its short name.
func ring(length int) Schema {
	var others []string
	next := "top.R"
	for i := 1; i < length; i++ {
		name := fmt.Sprintf("n%d.R", i)
		others = append(others, fmt.Sprintf(`{"name":"of%dis%d","default":[],"type":{"type":"array","items":{"type":"record","name":%q,"fields":[{"name":"next","type":%q}]}}},`, length, i, name, next))
		next = name
	}
	return avroOf(fmt.Sprintf(`{"type":"record","name":"top.R","fields":[%s{"name":"next","type":%q}]}`, strings.Join(others, ""), next))
}

func TestComparingRecursiveRecordsNeedsLittleStack(t *testing.T) {
	if err := mustParse(t, ring(7)).reads(mustParse(t, ring(5))); err != nil {
		t.Error(err)
	}
	// Each record of one meets each of the other, and every pair lies within the one before.
	if err := mustParse(t, ring(300)).reads(mustParse(t, ring(301))); err == nil {
		t.Error("the comparison went 90,000 records deep")
	}
}
