package schemacases

import (
	"slices"

	"google.golang.org/protobuf/proto"
	pb "google.golang.org/protobuf/types/descriptorpb"
)

// protobuf is a PROTOBUF_NATIVE definition: an order, whose file imports another.
type protobuf struct {
	files          []*pb.FileDescriptorProto
	main           *pb.FileDescriptorProto
	order          *pb.DescriptorProto
	state          *pb.EnumDescriptorProto
	root, rootFile string
	suffix         string
}

func protobufField(name string, number int32, kind pb.FieldDescriptorProto_Type, typeName string) *pb.FieldDescriptorProto {
	f := &pb.FieldDescriptorProto{Name: &name, Number: &number, Type: &kind, Label: pb.FieldDescriptorProto_LABEL_OPTIONAL.Enum()}
	if typeName != "" {
		f.TypeName = &typeName
	}
	return f
}

func newProtobuf() *protobuf {
	p := &protobuf{root: "shop.Order", rootFile: "order.proto"}
	p.state = &pb.EnumDescriptorProto{Name: new("State"), Value: []*pb.EnumValueDescriptorProto{
		{Name: new("NEW"), Number: new(int32(0))}, {Name: new("PAID"), Number: new(int32(1))},
	}}
	p.order = &pb.DescriptorProto{Name: new("Order"), NestedType: []*pb.DescriptorProto{{Name: new("Line")}}, Field: []*pb.FieldDescriptorProto{
		protobufField("id", 1, pb.FieldDescriptorProto_TYPE_INT64, ""),
		protobufField("price", 2, pb.FieldDescriptorProto_TYPE_MESSAGE, ".common.Money"),
		protobufField("state", 3, pb.FieldDescriptorProto_TYPE_ENUM, "State"),
	}}
	p.main = &pb.FileDescriptorProto{
		Name: new("order.proto"), Package: new("shop"), Syntax: new("proto3"), Dependency: []string{"money.proto"},
		MessageType: []*pb.DescriptorProto{p.order, {Name: new("Refund")}}, EnumType: []*pb.EnumDescriptorProto{p.state},
	}
	p.files = []*pb.FileDescriptorProto{p.main, {Name: new("money.proto"), Package: new("common"), MessageType: []*pb.DescriptorProto{{Name: new("Money")}}}}
	return p
}

func (p *protobuf) text() string {
	files, _ := proto.MarshalOptions{Deterministic: true}.Marshal(&pb.FileDescriptorSet{File: p.files}) // descriptors have no required field
	return text(object{"fileDescriptorSet": files, "rootMessageTypeName": p.root, "rootFileDescriptorName": p.rootFile}) + p.suffix
}

func (g *generator) changedProtobuf(p *protobuf) *protobuf {
	field := pick(g, p.order.Field...)
	add := func(name string, number int32) {
		p.order.Field = append(p.order.Field, protobufField(name, number, pb.FieldDescriptorProto_TYPE_STRING, ""))
	}
	pick(g,
		func() { add("note", 4) },
		func() { add("note", pick[int32](g, 0, -1, 1, 19000, 1<<29)) },
		func() { add(pick(g, "", "id", "Id", "i_d", "a-b", "Line"), 5) },
		func() { p.order.Field = p.order.Field[:1] },
		func() {
			field.Type = pick(g, pb.FieldDescriptorProto_TYPE_STRING, pb.FieldDescriptorProto_TYPE_MESSAGE, pb.FieldDescriptorProto_TYPE_ENUM).Enum()
		},
		func() {
			field.TypeName = new(pick(g, "Missing", "Line", ".Line", "Order.Line", "common.Money", ".shop.State"))
		},
		func() {
			field.Label = pick(g, nil, pb.FieldDescriptorProto_LABEL_REQUIRED.Enum(), pb.FieldDescriptorProto_LABEL_REPEATED.Enum())
		},
		func() { field.DefaultValue = new(pick(g, "1", "PAID", "what")) },
		func() { field.Options = &pb.FieldOptions{Packed: new(true)} },
		func() { field.OneofIndex = new(int32(0)) },
		func() { p.order.ReservedName = []string{"id"} },
		func() {
			p.order.ReservedRange = []*pb.DescriptorProto_ReservedRange{{Start: new(int32(1)), End: new(int32(3))}}
		},
		func() { p.state.Value = p.state.Value[min(1, len(p.state.Value)):] },
		func() {
			p.state.Value = append(p.state.Value, &pb.EnumValueDescriptorProto{Name: new(pick(g, "SETTLED", "NEW")), Number: new(int32(1))})
		},
		func() { p.main.Syntax = pick(g, nil, new("proto2"), new("proto4")) },
		func() {
			p.root = pick(g, "shop.Refund", "shop.Order.Line", "Order", ".shop.Order", "shop.Missing", "shop.State", "common.Money", "")
		},
		func() { p.main.Package, p.root = nil, pick(g, "Order", "Order.Line", ".Order") },
		func() { p.main.Package, p.root = new("shop.v2"), "shop.v2.Order" },
		func() { p.order.Name, p.root = new("OrderV2"), "shop.OrderV2" },
		func() { p.rootFile = pick(g, "money.proto", "missing.proto", "") },
		func() { p.files = p.files[:1] },
		func() {
			p.main.Dependency = pick(g, nil, []string{"money.proto", "missing.proto"}, []string{"money.proto", "order.proto"})
		},
		func() {
			p.files = append(p.files, &pb.FileDescriptorProto{Name: new("unused.proto"), Dependency: []string{"missing.proto"}})
		},
	)()
	return p
}

func (g *generator) protobufEvolution() (c Case) {
	strategy := g.strategy()
	for range 4 {
		p := newProtobuf()
		for range pick(g, 0, 1, 1, 1, 2) {
			g.changedProtobuf(p)
		}
		c = append(c, Step{Action: Upload, Strategy: strategy, Type: "PROTOBUF_NATIVE", Schema: p.text()})
		if len(c) > 1 && g.oneIn(8) { // as other clients spell it
			p.files, p.suffix = slices.Concat(p.files[1:], p.files), pick(g, "", "\n", " junk")
			c[len(c)-1].Action, c[len(c)-1].Schema = g.action(strategy, Test), p.text()
			if strategy == alwaysIncompatible {
				c = c[:len(c)-1]
			}
		}
	}
	return c
}
