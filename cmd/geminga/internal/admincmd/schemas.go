package admincmd

import (
	"encoding/json"
	"errors"
	"net/http"
	"strings"

	"github.com/geminga-mq/geminga/cmd/geminga/internal/cli"
)

// The verbs of `geminga admin schemas`, and those of the policies on schemas.

const schemasRoot = "admin/v2/schemas/"

var schemaFileValue = valueKind{name: "file", parse: func(path string) (any, error) {
	text, err := readText(path)
	if err != nil {
		return nil, err
	}
	if !json.Valid([]byte(text.(string))) {
		return nil, errors.New("it is not JSON")
	}
	return json.RawMessage(text.(string)), nil
}}

func schemaVerbs() []adminVerb {
	const route = schemasRoot + "{TOPIC}/"
	file := bodyOption("filename", "f", schemaFileValue, `a file such as {"type": "AVRO", "schema": "...", "properties": {}}`).required("schema.json")
	return []adminVerb{
		verb("get TOPIC", "Show a topic's latest schema", "GET "+route+"schema",
			queryOption("version", "v", "version", intValue, "show this version"),
			queryOption("all-version", "a", "all", boolValue, "show every version, oldest first")).withPrepare(chooseSchemaVersion),
		verb("upload TOPIC", "Add a version", "POST "+route+"schema", file).withPrepare(withoutDomain),
		verb("compatibility TOPIC", "Say whether a schema could be added", "POST "+route+"compatibility", file).withPrepare(withoutDomain),
		verb("metadata TOPIC", "Show the ledger of each version", "GET "+route+"metadata").withPrepare(withoutDomain),
		verb("delete TOPIC", "Delete every version", "DELETE "+route+"schema", forceOption("count versions from 0 again")).withPrepare(withoutDomain),
	}
}

// withoutDomain takes "persistent" out of a schema's path.
func withoutDomain(r *adminRequest) error {
	_, topic, _ := strings.Cut(strings.TrimPrefix(r.path, schemasRoot), "/")
	r.path = schemasRoot + topic
	return nil
}

func chooseSchemaVersion(r *adminRequest) error {
	switch version, all := r.query.Get("version"), r.query.Get("all") == "true"; {
	case version != "" && all:
		return cli.Usagef("give --version or --all-version, not both")
	case version != "":
		r.path += "/" + version
	case all:
		r.path += "s"
	}
	clear(r.query)
	return withoutDomain(r)
}

func schemaPolicyVerbs(ofTopic bool) []adminVerb {
	argument, route, strategyFlag := " NAMESPACE", namespaceRoute, "compatibility"
	if ofTopic {
		argument, route, strategyFlag = " TOPIC", topicRoute, "strategy"
	}
	setting := func(name, path, method, what string, options ...adminOption) []adminVerb {
		verbs := settingVerbs(name+argument, what, route+"/"+path, options...)
		verbs[1].route = method + " " + route + "/" + path
		verbs[1].prepare = needsChoice("")
		return withLevelFlags(verbs, ofTopic)
	}
	all := setting("schema-compatibility-strategy", "schemaCompatibilityStrategy", http.MethodPut, "which schemas may follow a topic's",
		bodyOption(strategyFlag, strategyFlag[:1], oneOf("FULL", "BACKWARD", "FORWARD", "FULL_TRANSITIVE", "BACKWARD_TRANSITIVE", "FORWARD_TRANSITIVE",
			"ALWAYS_COMPATIBLE", "ALWAYS_INCOMPATIBLE", "UNDEFINED"), "FULL, BACKWARD or FORWARD, each also with _TRANSITIVE; ALWAYS_COMPATIBLE or ALWAYS_INCOMPATIBLE").required("BACKWARD"))
	all = append(all, setting("is-allow-auto-update-schema", "isAllowAutoUpdateSchema", http.MethodPost, "whether clients may add schemas", enableOrDisable("", "it")...)...)
	all = append(all, setting("schema-validation-enforce", "schemaValidationEnforced", http.MethodPost, "whether a topic with a schema refuses producers without one", enableOrDisable("", "it")...)...)
	if ofTopic {
		return all
	}
	disabled := valueKind{name: boolValue.name, isBoolFlag: true, parse: func(text string) (any, error) {
		if text != "true" {
			return nil, errors.New("it takes no value")
		}
		return "AutoUpdateDisabled", nil
	}}
	return append(all, setting("schema-autoupdate-strategy", "schemaAutoUpdateCompatibilityStrategy", http.MethodPut, "the older form of the compatibility strategy",
		bodyOption("compatibility", "c", legacyStrategyValue, "FULL, BACKWARD, FORWARD or NONE").withExample("BACKWARD"),
		bodyOption("disabled", "d", disabled, "allow no new schema"))...)
}

var legacyStrategyValue = valueKind{name: "text", parse: func(text string) (any, error) {
	name, ok := map[string]string{"FULL": "Full", "BACKWARD": "Backward", "FORWARD": "Forward", "NONE": "AlwaysCompatible"}[strings.ToUpper(text)]
	if !ok {
		return nil, errors.New("write FULL, BACKWARD, FORWARD or NONE")
	}
	return name, nil
}}
