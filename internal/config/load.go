package config

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"reflect"
	"regexp"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/geminga-mq/geminga/internal/bom"
)

// maxFileSize stops a data file or a device that was named by mistake from filling memory.
const maxFileSize = MiB

// Sources are the places that settings come from, weakest first.
type Sources struct {
	File        string   // "" for none
	Environment []string // as os.Environ gives it
	Flags       []Flag
}

// Flag is one setting given on the command line.
type Flag struct {
	Name  string // "--dir", for errors
	Key   string // "dataDir", "listen.http"
	Value string
	Port  bool // Value replaces only the port of the address at Key
}

// Load lays the sources over base and checks the result.
// An error is one sentence that starts with where the fault was written.
func Load(base Config, sources Sources) (Config, error) {
	l := &loader{config: base, file: sources.File, setAt: map[string]string{}}
	if sources.File != "" {
		if err := l.readFile(); err != nil {
			return Config{}, err
		}
		l.resolvePaths()
	}
	if err := l.readEnvironment(sources.Environment); err != nil {
		return Config{}, err
	}
	for _, flag := range sources.Flags {
		if err := l.set(flag); err != nil {
			return Config{}, err
		}
	}
	if err := l.check(); err != nil {
		return Config{}, err
	}
	return l.config, nil
}

type loader struct {
	config Config
	file   string
	setAt  map[string]string // by key, where its value was last set
}

func (l *loader) readFile() error {
	text, err := readText(l.file)
	if err != nil {
		return fmt.Errorf("cannot read the configuration file %s: %w", l.file, cmp.Or(errors.Unwrap(err), err)) // without the path again
	}
	if pulsarSetting.Match(text) {
		return fmt.Errorf("%s is a configuration of Apache Pulsar, and Geminga's is YAML with settings of its own: see docs/coming-from-pulsar.md", l.file)
	}
	d := decoder{setAt: l.setAt, where: func(n *yaml.Node) string { return fmt.Sprintf("%s, line %d", l.file, n.Line) }}
	documents := yaml.NewDecoder(bytes.NewReader(text))
	for seen := false; ; {
		var document yaml.Node
		if err := documents.Decode(&document); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return syntaxError(l.file, text, err)
		}
		root := document.Content[0]
		if isNull(root) {
			continue
		}
		if seen {
			return fmt.Errorf("%s: a second YAML document starts here, but a file configures one node", d.where(root))
		}
		seen = true
		if err := d.decode(root, reflect.ValueOf(&l.config).Elem(), ""); err != nil {
			return err
		}
	}
}

// pulsarSetting matches a line that Pulsar's broker.conf, standalone.conf, proxy.conf or client.conf has, and no YAML file of ours.
var pulsarSetting = regexp.MustCompile(`(?m)^(clusterName|brokerServicePort|webServicePort|advertisedAddress|metadataStoreUrl|zookeeperServers|brokerServiceUrl) *=`)

// readText returns a file as UTF-8. Bytes that are no Unicode become U+FFFD, which does no harm
// in a comment and is refused in a value.
func readText(path string) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	raw, err := io.ReadAll(io.LimitReader(file, int64(maxFileSize)+1))
	if Size(len(raw)) > maxFileSize {
		return nil, fmt.Errorf("it is larger than %s", maxFileSize)
	}
	return bytes.ToValidUTF8(bom.Decode(raw), []byte("\uFFFD")), err
}

// commonMistakes come with editors and pasted text. The parser's errors do not name them, and often point at another line.
var commonMistakes = []struct {
	pattern *regexp.Regexp
	cause   string
}{
	{regexp.MustCompile(`\x00`), "this line has a NUL byte: save the file as UTF-8"},
	{regexp.MustCompile(`(?m)^ *\t[ \t]*[^\s#]`), "YAML is indented with spaces, and this line has a tab"},
	{regexp.MustCompile(`(?m)^(?:[ -]*|[^#\n]*:)\x{a0}`), "this line has a no-break space where YAML needs a plain one"},
	{regexp.MustCompile(`(?m)^[\w.]+ *=`), "this line has key=value, where YAML has key: value"},
	{regexp.MustCompile("(?m)^```"), "this line is a Markdown code fence, not YAML"},
}

func syntaxError(file string, text []byte, err error) error {
	for _, mistake := range commonMistakes {
		if at := mistake.pattern.FindIndex(text); at != nil {
			return fmt.Errorf("%s, line %d: %s", file, 1+bytes.Count(text[:at[0]], []byte("\n")), mistake.cause)
		}
	}
	problem := strings.TrimPrefix(err.Error(), "yaml: ")
	if line, cause, _ := strings.Cut(problem, ": "); strings.HasPrefix(line, "line ") {
		return fmt.Errorf("%s, near %s: this is not valid YAML: %s", file, line, cause)
	}
	return fmt.Errorf("%s is not valid YAML: %s", file, problem)
}

// set gives one setting the value of a variable or flag. A list is written in YAML; any other value is taken as it stands.
func (l *loader) set(flag Flag) error {
	origin, key, text := flag.Name, flag.Key, flag.Value
	target := reflect.ValueOf(&l.config).Elem()
	section := ""
	for name := range strings.SplitSeq(key, ".") {
		field, ok := fieldByKey(target, name)
		if !ok {
			return unknownKey(origin, section, name, target.Type())
		}
		target, section = field, join(section, name)
	}
	if flag.Port {
		host, _, err := splitAddress(target.String())
		if err != nil {
			return l.invalidValue(key, target.String(), err)
		}
		text = net.JoinHostPort(host, text)
	}
	node := &yaml.Node{Kind: yaml.ScalarNode, Tag: "!!str", Value: text}
	if kind := target.Kind(); kind == reflect.Slice || kind == reflect.Struct {
		var document yaml.Node
		if err := yaml.Unmarshal([]byte(text), &document); err != nil {
			return syntaxError(origin, nil, err)
		}
		if len(document.Content) > 0 {
			node = document.Content[0]
		}
	}
	return decoder{setAt: l.setAt, where: func(*yaml.Node) string { return origin }}.decode(node, target, key)
}
