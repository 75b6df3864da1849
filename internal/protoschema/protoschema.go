// Package protoschema reads the definition of a PROTOBUF_NATIVE schema as Pulsar does: JSON that has a set of file
// descriptors, and names a file and a message in it.
//
// It also reads every definition that 0.1.0 accepted, since topics have those, and tells the two kinds apart.
package protoschema

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"slices"
	"strings"

	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protodesc"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	pb "google.golang.org/protobuf/types/descriptorpb"
)

// maxDepth bounds the nesting of descriptors.
const maxDepth = 200

// Schema is a definition that has been read.
type Schema struct {
	// Root is the full name of the message.
	Root protoreflect.FullName
	// Files are the root's file and those that it imports. They are nil if they make no sense, and there is then a Flaw.
	Files *protoregistry.Files
	// Flaw is why Pulsar would refuse the definition, if it would.
	Flaw error
	// NeedsV2 says that 0.1.0 cannot read the definition.
	NeedsV2 bool

	written string // the root's name
	set     *pb.FileDescriptorSet
}

// Parse returns an error only if the definition has no such message. One with a lesser fault has a Flaw.
func Parse(definition []byte) (*Schema, error) {
	var data struct {
		Files []byte `json:"fileDescriptorSet"`
		Root  string `json:"rootMessageTypeName"`
		File  string `json:"rootFileDescriptorName"`
	}
	if err := json.NewDecoder(bytes.NewReader(definition)).Decode(&data); err != nil {
		return nil, fmt.Errorf("it is not the JSON of one: %w", err)
	}
	var set pb.FileDescriptorSet
	if err := (proto.UnmarshalOptions{RecursionLimit: maxDepth}).Unmarshal(data.Files, &set); err != nil {
		return nil, err
	}
	s := &Schema{Root: protoreflect.FullName(data.Root), written: data.Root, set: &set}
	byName := map[string]*pb.FileDescriptorProto{}
	var exact bool
	for _, file := range set.File {
		byName[file.GetName()] = file // some clients list one more than once
		path, within := strings.CutPrefix(data.Root, prefixOf(file))
		exact = exact || file.GetName() == data.File && within && declares(file, path)
	}
	// Pulsar takes the package and the first dot out of the name, wherever they are.
	file := byName[data.File]
	path := strings.Replace(strings.Replace(data.Root, file.GetPackage(), "", 1), ".", "", 1)
	switch {
	case declares(file, path):
		s.Root = protoreflect.FullName(prefixOf(file) + path)
	case exact:
		s.Flaw = fmt.Errorf("the nested message %.200q must be in a package", data.Root)
	default:
		return nil, fmt.Errorf("its descriptors have no message %.200q in a file %.200q", data.Root, data.File)
	}
	s.NeedsV2 = !exact || !json.Valid(definition)
	s.Flaw = cmp.Or(s.Flaw, s.link(imported(byName, data.File)))
	return s, nil
}

func prefixOf(file *pb.FileDescriptorProto) string {
	if file.GetPackage() == "" {
		return ""
	}
	return file.GetPackage() + "."
}

func declares(file *pb.FileDescriptorProto, path string) bool {
	messages := file.GetMessageType()
	for name := range strings.SplitSeq(path, ".") {
		i := slices.IndexFunc(messages, func(m *pb.DescriptorProto) bool { return m.GetName() == name })
		if i < 0 {
			return false
		}
		messages = messages[i].GetNestedType()
	}
	return true
}

// imported takes a file out of byName, with all that it needs.
func imported(byName map[string]*pb.FileDescriptorProto, name string) *pb.FileDescriptorSet {
	set := new(pb.FileDescriptorSet)
	for due := []string{name}; len(due) > 0; due = due[1:] {
		if file := byName[due[0]]; file != nil {
			delete(byName, due[0])
			set.File, due = append(set.File, file), append(due, file.Dependency...)
		}
	}
	return set
}

// link sets Files, and returns why Java could not.
func (s *Schema) link(set *pb.FileDescriptorSet) (flaw error) {
	relaxed := proto.CloneOf(set)
	for _, file := range relaxed.File {
		if file.GetSyntax() != "editions" {
			file.Syntax = nil
		}
		flaw = cmp.Or(flaw, relax(file.MessageType, file.EnumType))
	}
	lenient, err := protodesc.NewFiles(relaxed)
	// The files as they are say best how to decode a message.
	s.Files, _ = protodesc.FileOptions{AllowUnresolvable: true}.NewFiles(set)
	s.Files = cmp.Or(s.Files, lenient)
	return cmp.Or(err, flaw)
}

// relax takes out of descriptors what Go's library judges and Java's does not. It returns what only Java's refuses.
func relax(messages []*pb.DescriptorProto, enums []*pb.EnumDescriptorProto) (flaw error) {
	for _, e := range enums {
		numbers := map[int32]bool{}
		for _, value := range e.Value {
			value.Number = new(value.GetNumber())
			numbers[value.GetNumber()] = true
		}
		e.ReservedName, e.ReservedRange, e.Options = nil, nil, &pb.EnumOptions{AllowAlias: new(len(numbers) < len(e.Value))}
	}
	for _, m := range messages {
		m.ReservedName, m.ReservedRange = nil, nil
		named := map[string]bool{}
		for _, f := range m.Field { // before any is taken out
			if named[f.GetName()] {
				flaw = fmt.Errorf("field %.200q is declared twice", f.GetName())
			}
			named[f.GetName()] = true
		}
		m.Field = slices.DeleteFunc(m.Field, func(f *pb.FieldDescriptorProto) bool { return f.GetNumber() > int32(protowire.MaxValidNumber) })
		for _, f := range m.Field {
			f.Proto3Optional = nil
			unpackable := []pb.FieldDescriptorProto_Type{
				pb.FieldDescriptorProto_TYPE_STRING, pb.FieldDescriptorProto_TYPE_BYTES, pb.FieldDescriptorProto_TYPE_MESSAGE, pb.FieldDescriptorProto_TYPE_GROUP,
			}
			if f.GetOptions().GetPacked() && (f.GetLabel() != pb.FieldDescriptorProto_LABEL_REPEATED || slices.Contains(unpackable, f.GetType())) {
				flaw = fmt.Errorf("field %.200q cannot be packed", f.GetName())
			}
		}
		flaw = cmp.Or(flaw, relax(m.NestedType, m.EnumType))
	}
	return flaw
}

// WriteCanonical writes a form that is the same in whatever order the files are listed, and however often. Stored versions are
// derived from it, so it must never change.
func (s *Schema) WriteCanonical(w io.Writer) error {
	set := proto.CloneOf(s.set)
	slices.SortStableFunc(set.File, func(a, b *pb.FileDescriptorProto) int { return cmp.Compare(a.GetName(), b.GetName()) })
	set.File = slices.CompactFunc(set.File, func(a, b *pb.FileDescriptorProto) bool { return a.GetName() == b.GetName() })
	encoded, err := proto.MarshalOptions{Deterministic: true}.Marshal(set)
	fmt.Fprintf(w, "%q%s", s.written, encoded)
	return err
}
