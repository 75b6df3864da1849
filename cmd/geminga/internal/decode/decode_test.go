package decode

import (
	"encoding/hex"
	"fmt"
	"strings"
	"testing"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protodesc"
	"google.golang.org/protobuf/types/descriptorpb"
	"google.golang.org/protobuf/types/known/sourcecontextpb"
)

func record(fields string) Schema {
	return Schema{Type: "AVRO", Data: `{"type": "record", "name": "a.Outer$R", "fields": [` + fields + `]}`}
}

func TestValues(t *testing.T) {
	file := protodesc.ToFileDescriptorProto(sourcecontextpb.File_google_protobuf_source_context_proto)
	files, err := proto.Marshal(&descriptorpb.FileDescriptorSet{File: []*descriptorpb.FileDescriptorProto{file, file}})
	if err != nil {
		t.Fatal(err)
	}
	native := Schema{Type: "PROTOBUF_NATIVE", Data: `{"rootFileDescriptorName": "` + file.GetName() + `", "rootMessageTypeName": "google.protobuf.SourceContext", "fileDescriptorSet": ` + JSON(files) + `}`}
	pair := func(encoding string) Schema {
		return Schema{"KEY_VALUE", `{"key": "", "value": ` + record(`{"name": "n", "type": "int"}`).Data + `}`,
			map[string]string{"key.schema.type": "INT16", "value.schema.type": "AVRO", "kv.encoding.type": encoding}}
	}
	for _, test := range []struct {
		schema        Schema
		payload, want string
	}{
		{Schema{Type: "INT32"}, "fffffffe", "-2"},
		{Schema{Type: "INT32"}, "ff", "error: it has 1 bytes"},
		{Schema{Type: "FLOAT"}, "3dcccccd", "0.1"},
		{Schema{Type: "BOOLEAN"}, "01", "true"},
		{Schema{Type: "TIMESTAMP"}, "00000000000003e9", "1970-01-01 00:00:01.001"},
		{Schema{Type: "LOCAL_DATE_TIME"}, "0000000000000001 000000003b9aca00", "1970-01-02 00:00:01.000000"},
		{Schema{Type: "STRING", Properties: map[string]string{"__charset": "ISO-8859-1"}}, "e9", "é"},
		{Schema{Type: "JSON"}, "7b", "error: it is not JSON"},
		{native, "0a0161", `{"file_name":"a"}`},
		{native, "0a05", "error: "},
		{pair("INLINE"), "00000002 0007 00000001 06", `{"key":7,"value":{"n":3}}`},
		{pair("INLINE"), "ffffffff ffffffff", `{"key":null,"value":null}`},
		{pair("INLINE"), "7fffffff 00", "error: it is too short"},
		{pair("SEPARATED"), "06", `{"key":258,"value":{"n":3}}`},
		{record(`{"name": "a$b", "type": ["null", "string"], "default": 1}, {"name": "pos_x10", "type": {"type": "array", "items": "long"}}`),
			"02 0261 04 02 03 00", `{"a$b":"a","pos_x10":[1,-2]}`},
		{record(`{"name": "m", "type": {"type": "map", "values": {"type": "enum", "name": "E", "symbols": ["X", "Y"]}}}`), "02 026b 02 00", `{"m":{"k":"Y"}}`},
		{record(`{"name": "d", "type": {"type": "bytes", "logicalType": "decimal", "precision": 5, "scale": 2}}, {"name": "t", "type": {"type": "int", "logicalType": "date"}}`),
			"02 85 02", `{"d":-1.23,"t":"1970-01-02"}`},
		{record(`/* later */ {"name": "a", "type": "E"}, {"name": "b", "type": {"type": "enum", "name": "E", "symbols": ["X", "Y"]}}`), "02 00", `{"a":"Y","b":"X"}`},
		{record(`{"name": "of 0.1.0", "type": {"type": ["null", "int"]}}`), "02 02", `{"of 0.1.0":1}`},
		{record(`{"name": "n", "type": "int"}`), "02 02", "error: it is longer"},
		{record(`{"name": "n", "type": "int"}`), "", "error: it does not fit"},
		{record(`{"name": "s", "type": "string"}`), "feffffffffffffff7f", "error: it does not fit"},
		{record(`{"name": "self", "type": "a.Outer$R"}`), "", "error: it does not fit its Avro schema: it is too deep"},
		{Schema{Type: "AVRO", Data: "{"}, "", "error: its schema cannot be used"},
	} {
		payload, err := hex.DecodeString(strings.ReplaceAll(test.payload, " ", ""))
		if err != nil {
			t.Fatal(err)
		}
		value, err := New(test.schema, false).Value([]byte{1, 2}, payload)
		if err != nil && !strings.HasPrefix("error: "+err.Error(), test.want) || err == nil && fmt.Sprint(value) != test.want {
			t.Errorf("%s %s: got %v, %v; want %s", test.schema.Type, test.payload, value, err, test.want)
		}
	}
	if value, err := New(Schema{Type: "INT16"}, true).Value(nil, []byte{1, 0}); value != int64(1) {
		t.Errorf("little-endian: got %v, %v", value, err)
	}
}
