package schema

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/descriptorpb"
)

// maxProtobufDepth bounds the nesting of descriptors.
const maxProtobufDepth = 200

func (p *parsed) parseProtobuf(canonical io.Writer) error {
	var data struct {
		Files []byte `json:"fileDescriptorSet"`
		Root  string `json:"rootMessageTypeName"`
		File  string `json:"rootFileDescriptorName"`
	}
	if err := json.Unmarshal(p.Data, &data); err != nil {
		return err
	}
	var set descriptorpb.FileDescriptorSet
	if err := (proto.UnmarshalOptions{RecursionLimit: maxProtobufDepth}).Unmarshal(data.Files, &set); err != nil {
		return err
	}
	if !slices.ContainsFunc(set.File, func(file *descriptorpb.FileDescriptorProto) bool {
		return file.GetName() == data.File && declares(file, data.Root)
	}) {
		return fmt.Errorf("its descriptors have no message %.200q in a file %.200q", data.Root, data.File)
	}
	// Clients list the files in any order, and some list one more than once.
	slices.SortStableFunc(set.File, func(a, b *descriptorpb.FileDescriptorProto) int { return cmp.Compare(a.GetName(), b.GetName()) })
	set.File = slices.CompactFunc(set.File, func(a, b *descriptorpb.FileDescriptorProto) bool { return a.GetName() == b.GetName() })
	files, err := proto.MarshalOptions{Deterministic: true}.Marshal(&set)
	p.root = data.Root
	fmt.Fprintf(canonical, "%q%s", p.root, files)
	return err
}

func declares(file *descriptorpb.FileDescriptorProto, fullName string) bool {
	if file.GetPackage() != "" {
		var ok bool
		fullName, ok = strings.CutPrefix(fullName, file.GetPackage()+".")
		if !ok {
			return false
		}
	}
	messages := file.GetMessageType()
	for name := range strings.SplitSeq(fullName, ".") {
		i := slices.IndexFunc(messages, func(m *descriptorpb.DescriptorProto) bool { return m.GetName() == name })
		if i < 0 {
			return false
		}
		messages = messages[i].GetNestedType()
	}
	return true
}
