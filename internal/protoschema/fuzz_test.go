package protoschema

import (
	"encoding/json"
	"io"
	"testing"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protodesc"
	"google.golang.org/protobuf/reflect/protoreflect"
	pb "google.golang.org/protobuf/types/descriptorpb"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/geminga-mq/geminga/internal/fuzztest"
)

// A definition with no flaw has all that it takes to decode its message.
func FuzzParse(f *testing.F) {
	file := protodesc.ToFileDescriptorProto(structpb.File_google_protobuf_struct_proto)
	for _, firstNumber := range []int32{0, 1} { // only Java allows 1
		file.EnumType[0].Value[0].Number = &firstNumber
		files, err := proto.Marshal(&pb.FileDescriptorSet{File: []*pb.FileDescriptorProto{file, file}})
		if err != nil {
			f.Fatal(err)
		}
		f.Add(files, file.GetName(), "google.protobuf.Value")
		f.Add(files, file.GetName(), "Struct")
	}
	f.Fuzz(func(t *testing.T, files []byte, file, root string) {
		definition, _ := json.Marshal(map[string]any{"fileDescriptorSet": files, "rootFileDescriptorName": file, "rootMessageTypeName": root})
		s, ok := fuzztest.Decode(t, definition, Parse)
		if !ok || s.WriteCanonical(io.Discard) != nil || s.Flaw != nil {
			return
		}
		found, err := s.Files.FindDescriptorByName(s.Root)
		if _, isMessage := found.(protoreflect.MessageDescriptor); !isMessage {
			t.Fatalf("%s is not there: %v", s.Root, err)
		}
	})
}
