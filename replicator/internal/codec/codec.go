// Package codec encodes the fields that replication frames and subscription states have in common. A log stores an
// origin in another form.
package codec

import (
	"encoding/binary"

	"github.com/geminga-mq/geminga/internal/stored"
	"github.com/geminga-mq/geminga/storage"
)

func AppendOrigin(dst []byte, o storage.Origin) []byte {
	return binary.AppendUvarint(stored.AppendBytes(dst, o.Region), o.Incarnation)
}

func ReadOrigin(f *stored.Fields) storage.Origin {
	return storage.Origin{Region: f.Text(), Incarnation: f.Uint()}
}

func AppendMarks(dst []byte, marks storage.Marks) []byte {
	dst = stored.AppendInt(dst, int64(len(marks)))
	for origin, mark := range marks {
		dst = binary.AppendUvarint(AppendOrigin(dst, origin), mark)
	}
	return dst
}

func ReadMarks(f *stored.Fields) storage.Marks {
	marks := storage.Marks{}
	for range f.Count() {
		origin := ReadOrigin(f)
		marks[origin] = f.Uint()
	}
	return marks
}
