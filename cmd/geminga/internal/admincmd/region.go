package admincmd

import (
	"errors"
	"strconv"
	"strings"

	"github.com/geminga-mq/geminga/cmd/geminga/internal/cli"
)

func bookieVerbs() []adminVerb {
	const racks = "admin/v2/bookies/racks-info"
	bookie := inPath.option("bookie", "b", "bookie", textValue, "its node's name").required("us-west-1")
	return []adminVerb{
		verb("list-bookies", "List the region's bookies", "GET admin/v2/bookies/all"),
		verb("racks-placement", "Show each bookie's group and rack", "GET "+racks),
		verb("get-bookie-rack", "Show a bookie's rack", "GET "+racks+"/{bookie}", bookie),
		verb("set-bookie-rack", "Put a bookie in a rack and a group", "POST "+racks+"/{bookie}", bookie,
			inBody.option("rack", "r", "rack", rackValue, "its rack, in place of the one in its configuration").required("r1"),
			inQuery.option("group", "g", "group", textValue, "a name by which bookie affinity can choose it").withDefault("default"),
			inBody.option("hostname", "", "hostname", textValue, "its host, which is only stored")),
		verb("delete-bookie-rack", "Return a bookie to the rack in its configuration", "DELETE "+racks+"/{bookie}", bookie),
	}
}

func resourceGroupVerbs() []adminVerb {
	const route = "admin/v2/resourcegroups/{GROUP}"
	rates := []adminOption{
		inBody.option("msg-publish-rate", "", "publishRateInMsgs", intValue, "messages a second in, or -1 for no limit").withExample("1000"),
		inBody.option("byte-publish-rate", "", "publishRateInBytes", sizeValue, "bytes a second in, or -1 for no limit"),
		inBody.option("msg-dispatch-rate", "", "dispatchRateInMsgs", intValue, "messages a second out, or -1 for no limit"),
		inBody.option("byte-dispatch-rate", "", "dispatchRateInBytes", sizeValue, "bytes a second out, or -1 for no limit"),
	}
	evenWithNoRates := func(r *adminRequest) error { r.object(); return nil }
	return []adminVerb{
		verb("list", "List this region's resource groups", "GET admin/v2/resourcegroups"),
		verb("get GROUP", "Show a group's rates", "GET "+route),
		verb("create GROUP", "Add a group", "PUT "+route, rates...).withPrepare(evenWithNoRates),
		verb("update GROUP", "Change some of a group's rates", "PUT "+route, rates...).withPrepare(mergeWithCurrent),
		verb("delete GROUP", "Remove a group that no namespace is in", "DELETE "+route),
	}
}

func bundleVerbs() []adminVerb {
	const route = namespaceRoute + "/{bundle}"
	bundle := inPath.option("bundle", "b", "bundle", textValue, "the bundle's range")
	algorithms := oneOf("range_equally_divide", "topic_count_equally_divide", "flow_or_qps_equally_divide", "specified_positions_divide")
	return []adminVerb{
		verb("bundles NAMESPACE", "Show a namespace's bundles", "GET "+namespaceRoute+"/bundles"),
		verb("unload NAMESPACE", "Have a bundle, or all of them, placed afresh", "PUT "+route+"/unload", bundle,
			inQuery.option("destinationBroker", "d", "destinationBroker", textValue, "the broker to take it: its node's name, or as the list of brokers shows it")),
		verb("split-bundle NAMESPACE", "Split a bundle", "PUT "+route+"/split", bundle.withExample("0x00000000_0x40000000"),
			inQuery.option("bundle-type", "", bundleType, oneOf("LARGEST", "HOT"), "in place of --bundle: LARGEST has most topics, and HOT most traffic"),
			inQuery.option("split-algorithm-name", "", "splitAlgorithmName", algorithms, strings.Join(algorithms.choices, ", ")),
			bodyOption("split-boundaries", "", hashesValue, "the hashes for specified_positions_divide, in decimal or as 0x40000000"),
			inQuery.option("unload", "u", "unload", boolValue, "place the parts afresh, as is the default; with =false their owner keeps them")).withPrepare(chooseBundle),
		verb("get-topic-positions NAMESPACE", "Show the hashes of a bundle's topics", "GET "+route+"/topicHashPositions", bundle.required("0x00000000_0x40000000"),
			inQuery.option("topic-list", "", "topics", repeatedText, "only these topics")).withPrepare(func(r *adminRequest) error {
			r.query["topics"] = splitList(r.query.Get("topics"))
			return nil
		}),
	}
}

// rackValue refuses a name that the server would store, and take for no rack.
var rackValue = valueKind{name: "text", parse: func(text string) (any, error) {
	if strings.Trim(text, "/ ") == "" {
		return nil, errors.New("name a rack, or use delete-bookie-rack")
	}
	return text, nil
}}

// hashesValue takes both spellings, since bundles are shown in hexadecimal and topics' hashes in decimal.
var hashesValue = valueKind{name: "list", repeatable: true, parse: func(text string) (any, error) {
	hashes := []uint64{}
	for _, item := range splitList(strings.ToLower(text)) {
		base := 10
		if digits, isHex := strings.CutPrefix(item, "0x"); isHex {
			item, base = digits, 16
		}
		hash, err := strconv.ParseUint(item, base, 32)
		if err != nil {
			return nil, errors.New("write hashes up to 0xffffffff, such as 1073741824 or 0x40000000")
		}
		hashes = append(hashes, hash)
	}
	return hashes, nil
}}

// repeatedText is a list that stays one text, with commas.
var repeatedText = valueKind{name: "list", repeatable: true, parse: textValue.parse}

// bundleType is where --bundle-type is kept until it is put in the path.
const bundleType = "bundleType"

func chooseBundle(r *adminRequest) error {
	if strings.Contains(r.path, "{bundle}") != r.query.Has(bundleType) {
		return cli.Usagef("split-bundle needs either --bundle or --bundle-type")
	}
	r.path = strings.Replace(r.path, "{bundle}", r.query.Get(bundleType), 1)
	r.query.Del(bundleType)
	return nil
}

func bulkGrantVerbs() []adminVerb {
	topics := inBody.option("topics", "t", "topics", listValue, "topics of one namespace").required("acme/shop/orders")
	role := inBody.option("role", "r", "role", textValue, "the role").required("billing")
	forEachTopic := func(r *adminRequest) error {
		grants := []map[string]any{}
		for _, topic := range r.object()["topics"].([]string) {
			grants = append(grants, map[string]any{"topic": topic, "role": r.object()["role"], "actions": r.object()["actions"]})
		}
		r.body = grants
		return nil
	}
	return []adminVerb{
		verb("grant-permission-on-topics", "Say what a role may do on several topics", "POST admin/v2/namespaces/grantPermissionsOnTopics",
			topics, role, inBody.option("actions", "a", "actions", listValue, "what it may do").required("produce,consume")).withPrepare(forEachTopic),
		verb("revoke-permission-on-topics", "Take back what a role was granted on several topics", "POST admin/v2/namespaces/revokePermissionsOnTopics",
			topics, role).withPrepare(forEachTopic),
	}
}
