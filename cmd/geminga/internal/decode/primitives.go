package decode

import (
	"encoding/binary"
	"fmt"
	"math"
	"strconv"
	"time"

	"golang.org/x/text/encoding/ianaindex"
)

// Times are written as SQLite's functions take them, in UTC.
const (
	dateLayout   = time.DateOnly
	timeLayout   = "15:04:05.000"
	microsLayout = "15:04:05.000000"
)

func instant(t time.Time, layout string) string { return t.UTC().Format(dateLayout + " " + layout) }
func day(days int64) string                     { return time.Unix(days*24*60*60, 0).UTC().Format(dateLayout) }

// widen returns the float64 that is written with the same digits, so that 0.1 stays 0.1.
func widen(f float32) float64 {
	wide, _ := strconv.ParseFloat(strconv.FormatFloat(float64(f), 'g', -1, 32), 64)
	return wide
}

func primitiveReader(s Schema, order binary.ByteOrder) (reader, error) {
	big := binary.BigEndian
	long := func(b []byte) int64 { return int64(big.Uint64(b)) }
	sized := func(size int, read func([]byte) any) (reader, error) {
		return func(payload []byte) (any, error) {
			if len(payload) != size {
				return nil, fmt.Errorf("it has %d bytes, where %s has %d", len(payload), s.Type, size)
			}
			return read(payload), nil
		}, nil
	}
	switch s.Type {
	case "STRING":
		return stringReader(s.Properties["__charset"])
	case "BOOLEAN":
		return sized(1, func(b []byte) any { return b[0] != 0 })
	case "INT8":
		return sized(1, func(b []byte) any { return int64(int8(b[0])) })
	case "INT16":
		return sized(2, func(b []byte) any { return int64(int16(order.Uint16(b))) })
	case "INT32":
		return sized(4, func(b []byte) any { return int64(int32(order.Uint32(b))) })
	case "INT64":
		return sized(8, func(b []byte) any { return int64(order.Uint64(b)) })
	case "FLOAT":
		return sized(4, func(b []byte) any { return widen(math.Float32frombits(big.Uint32(b))) })
	case "DOUBLE":
		return sized(8, func(b []byte) any { return math.Float64frombits(big.Uint64(b)) })
	case "DATE", "TIME", "TIMESTAMP":
		return sized(8, func(b []byte) any { return instant(time.UnixMilli(long(b)), timeLayout) })
	case "INSTANT":
		return sized(12, func(b []byte) any { return instant(time.Unix(long(b), int64(big.Uint32(b[8:]))), microsLayout) })
	case "LOCAL_DATE":
		return sized(8, func(b []byte) any { return day(long(b)) })
	case "LOCAL_TIME":
		return sized(8, func(b []byte) any { return time.Unix(0, long(b)).UTC().Format(microsLayout) })
	case "LOCAL_DATE_TIME":
		return sized(16, func(b []byte) any { return instant(time.Unix(long(b)*24*60*60, long(b[8:])), microsLayout) })
	}
	// A PROTOBUF schema is Avro's picture of the message, without the numbers of its fields.
	return readRaw, nil
}

func stringReader(charset string) (reader, error) {
	if charset == "" || charset == "UTF-8" {
		return readRaw, nil
	}
	encoding, err := ianaindex.IANA.Encoding(charset)
	if err != nil || encoding == nil {
		return nil, fmt.Errorf("the character set %.50q is not known", charset)
	}
	return func(payload []byte) (any, error) {
		text, err := encoding.NewDecoder().Bytes(payload)
		return Bytes(text), err
	}, nil
}
