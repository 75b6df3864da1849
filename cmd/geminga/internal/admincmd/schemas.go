package admincmd

import (
	"encoding/json"
	"errors"
	"strings"

	"github.com/geminga-mq/geminga/cmd/geminga/internal/cli"
)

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
