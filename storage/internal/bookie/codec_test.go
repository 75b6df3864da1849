package bookie

import (
	"reflect"
	"testing"

	"github.com/geminga-mq/geminga/storage/internal/volume"
)

func TestAHoldingArrivesWhole(t *testing.T) {
	for _, doubtful := range []bool{true, false} {
		sent := volume.Contents{Ranges: []volume.Range{{First: 1, End: 4}}, Confirmed: volume.Point{Entries: 2, Bytes: 9}, Unchecked: true, Doubtful: doubtful}
		if got, err := whole(readContents)(appendContents(nil, sent)); err != nil || !reflect.DeepEqual(got, sent) {
			t.Errorf("%+v arrived as %+v: %v", sent, got, err)
		}
	}
}

func TestABookieThatDoesNotSayIsInDoubt(t *testing.T) {
	if got, err := whole(readContents)([]byte{2, 9, 0, 1, 1, 4}); err != nil || !got.Doubtful || len(got.Ranges) != 1 {
		t.Errorf("got %+v: %v", got, err)
	}
}
