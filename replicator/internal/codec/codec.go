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
	return storage.Origin{Region: f.Name(), Incarnation: f.Uint()}
}

func AppendMarks(dst []byte, marks storage.Marks) []byte { return marks.Append(dst, AppendOrigin) }

func ReadMarks(f *stored.Fields) storage.Marks {
	return storage.ReadMarks(f, func() storage.Origin { return ReadOrigin(f) })
}
