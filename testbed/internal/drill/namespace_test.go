package drill

import "testing"

func TestOnlyUnsetKeysMayDifferBetweenReleases(t *testing.T) {
	const older = `{"deduplication":false,"ttl":null}`
	for newer, agrees := range map[string]bool{
		`{"deduplication":false,"migrated":false,"ttl":null,"types":[]}`: true,
		`{"deduplication":false,"ttl":null,"types":["Shared"]}`:          false,
		`{"deduplication":null,"ttl":null}`:                              false,
		`{"deduplication":false,"ttl":0}`:                                false,
	} {
		texts := map[string]string{"a": older, "b": newer}
		dropUnsetNewKeys(texts)
		if (texts["a"] == texts["b"]) != agrees {
			t.Errorf("%s beside %s gave %v", newer, older, texts)
		}
	}
}
