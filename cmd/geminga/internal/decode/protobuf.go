package decode

import (
	"bytes"
	"encoding/json"
	"fmt"
	"slices"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protodesc"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/descriptorpb"
	"google.golang.org/protobuf/types/dynamicpb"
)

// protobufReader gives protobuf's own JSON, with the fields' names as they are declared and none left out.
func protobufReader(definition string) (reader, error) {
	var data struct {
		Files []byte `json:"fileDescriptorSet"`
		Root  string `json:"rootMessageTypeName"`
	}
	if err := json.Unmarshal([]byte(definition), &data); err != nil {
		return nil, err
	}
	var set descriptorpb.FileDescriptorSet
	if err := proto.Unmarshal(data.Files, &set); err != nil {
		return nil, err
	}
	// Some clients list a file more than once.
	listed := map[string]bool{}
	set.File = slices.DeleteFunc(set.File, func(file *descriptorpb.FileDescriptorProto) bool {
		again := listed[file.GetName()]
		listed[file.GetName()] = true
		return again
	})
	files, err := protodesc.FileOptions{AllowUnresolvable: true}.NewFiles(&set)
	if err != nil {
		return nil, err
	}
	found, _ := files.FindDescriptorByName(protoreflect.FullName(data.Root))
	root, ok := found.(protoreflect.MessageDescriptor)
	if !ok {
		return nil, fmt.Errorf("it has no message %.200q", data.Root)
	}
	format := protojson.MarshalOptions{UseProtoNames: true, EmitUnpopulated: true, Resolver: dynamicpb.NewTypes(files)}
	return func(payload []byte) (any, error) {
		message := dynamicpb.NewMessage(root)
		if err := proto.Unmarshal(payload, message); err != nil {
			return nil, err
		}
		text, err := format.Marshal(message)
		if err != nil {
			return nil, err
		}
		var compact bytes.Buffer // the library varies its spacing on purpose
		err = json.Compact(&compact, text)
		return json.RawMessage(compact.Bytes()), err
	}, nil
}
