package config

import (
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"time"

	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/charmap"
	"golang.org/x/text/encoding/unicode"
)

const minimal = "region: west\ndataDir: data\n"

// load reads text as the file node.yaml.
func load(t *testing.T, text string, sources Sources) (Config, error) {
	t.Helper()
	t.Chdir(t.TempDir())
	sources.File = "node.yaml"
	if err := os.WriteFile(sources.File, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return Load(Default(), sources)
}

func TestFlagsWinOverVariablesAndVariablesOverTheFile(t *testing.T) {
	got, err := load(t, minimal+"log: {level: DEBUG}\nlisten: {pulsar: '127.0.0.1:1', http: '127.0.0.1:2', geo: '127.0.0.1:3'}", Sources{
		Environment: []string{
			"GEMINGA_LISTEN_HTTP=127.0.0.1:4", "GEMINGA_LISTEN_GEO=localhost:5", "GEMINGA_REGION=",
			"GEMINGA_STORAGE_CACHE_SIZE=2 gib", "GEMINGA_REGIONS=[{name: east, geo: 'a:1, b:2'}]",
		},
		Flags: []Flag{{Key: "listen.geo", Value: "6", Port: true}, {Key: "dataDir", Value: "a #b: null"}},
	})
	want := Default()
	want.Region, want.Node, want.DataDir, want.Log.Level = "west", "west-1", "a #b: null", "debug"
	want.Listen.Pulsar, want.Listen.HTTP, want.Listen.Geo = "127.0.0.1:1", "127.0.0.1:4", "localhost:6"
	want.Storage.CacheSize, want.MemoryBudget = 2*GiB, 3*(2*GiB+want.Broker.PublishBuffer)
	want.Regions = []Region{{Name: "east", Geo: []string{"a:1", "b:2"}}}
	if err != nil || !reflect.DeepEqual(got, want) {
		t.Fatalf("got %+v, %v\nwant %+v", got, err, want)
	}
}

func TestNamesThatLookLikeOtherValuesStayText(t *testing.T) {
	got, err := load(t, "region: no\nnode: 007\ndataDir: 1e3\n", Sources{})
	if err != nil || got.Region != "no" || got.Node != "007" || got.DataDir != "1e3" {
		t.Fatalf("got %+v, %v", got, err)
	}
}

func TestFaultsInAFileAreNamedWithTheirLine(t *testing.T) {
	for text, want := range map[string]string{
		"storage:\n  cachSize: 1GiB":           `line 4: there is no setting "storage.cachSize"; the nearest is "storage.cacheSize"`,
		"lisetn: {}":                           `line 3: there is no setting "lisetn"; the nearest is "listen"`,
		"storage:\ncacheSize: 1GiB":            `line 4: there is no setting "cacheSize"; the nearest is "storage.cacheSize"`,
		"log.level: debug":                     `line 3: write log.level as nested keys`,
		"regions:\n- naem: east":               `line 4: there is no setting "regions[0].naem"; the nearest is "regions[0].name"`,
		"region: east":                         `line 3: region is set twice, first on line 1`,
		"storage:\n  cacheSize: lots":          `line 4: storage.cacheSize cannot be "lots": write a size`,
		"storage:\n  cacheSize: 128M":          `line 4: storage.cacheSize cannot be "128M": the unit is ambiguous: write MiB or MB`,
		"storage:\n  cacheSize: 128":           `line 4: storage.cacheSize is 128B, but must be from 1MiB to 1TiB`,
		"broker:\n  keepAlive: 30":             `line 4: broker.keepAlive cannot be "30": write a duration with its unit`,
		"insecure: maybe":                      `line 3: insecure cannot be "maybe": write true or false`,
		"log:\n  level: loud":                  `line 4: log.level cannot be "loud": write one of debug, info, warn, error`,
		"log: debug":                           `line 3: log must hold settings`,
		"node: [a, b]":                         `line 3: node takes a single value`,
		"node: a/b":                            `line 3: `,
		"node: caf\xe9":                        `save the file as UTF-8`,
		"log:\n\tlevel: info":                  `line 4: YAML is indented with spaces`,
		"node:\u00a0a\nlog: {}":                `line 3: this line has a no-break space`,
		"```\n":                                `line 3: this line is a Markdown code fence`,
		"log: {level: info":                    `this is not valid YAML`,
		"---\nregion: east":                    `line 4: a second YAML document`,
		"listen:\n  http: 8080":                `line 4: listen.http cannot be "8080": write host:port`,
		"listen:\n  http: localhost:80800":     `line 4: listen.http cannot be "localhost:80800": a port is a number`,
		"listen:\n  http: 127.0.0.1:6650":      `line 4: listen.http cannot be "127.0.0.1:6650": listen.pulsar has that address`,
		"listen:\n  http: 0.0.0.0:80":          `line 4: listen.http is 0.0.0.0:80, where other machines could connect`,
		"insecure: on\nlisten: {geo: ':1'}":    `line 4: listen.geo is on every interface, so advertise.geo must`,
		"advertise:\n  http: example.org:0":    `line 4: advertise.http cannot be "example.org:0"`,
		"regions: {name: east}":                `line 3: regions must be a list`,
		"regions:\n- name: east":               `line 4: region east needs geo`,
		"regions:\n- geo: a:1":                 `line 4: regions[0].name must be set`,
		"regions:\n- name: west\n  http: a:1":  `line 5: regions[0].http cannot be "a:1": write http://host:port`,
		"regions:\n- name: west\n- name: west": `line 5: regions[1].name cannot be "west": an earlier item`,
		"bootstrap:\n  tenants:\n  - name: t\n    regions: [wst]": `line 6: bootstrap.tenants[0].regions[0] cannot be "wst": write one of west`,
		"bootstrap:\n  namespaces:\n  - name: t/n":                `line 5: bootstrap.namespaces[0].name cannot be "t/n": bootstrap.tenants does not list "t"`,
	} {
		t.Run(text, func(t *testing.T) {
			_, err := load(t, minimal+text, Sources{})
			if err == nil || !strings.HasPrefix(err.Error(), "node.yaml, ") || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "\n") {
				t.Errorf("got %v\nwant one line with %s", err, want)
			}
		})
	}
}

func TestMissingThingsAreNamed(t *testing.T) {
	if _, err := load(t, "# empty\n", Sources{}); err == nil || err.Error() != "node.yaml: region must be set" {
		t.Errorf("empty file: %v", err)
	}
	_, err := Load(Default(), Sources{File: "absent.yaml"})
	if err == nil || err.Error() != "cannot read the configuration file absent.yaml: no such file or directory" {
		t.Errorf("absent file: %v", err)
	}
}

func TestVariables(t *testing.T) {
	for variable, want := range map[string]string{
		"GEMINGA_DATADIR=x":            "the variable GEMINGA_DATADIR is no setting; the nearest is GEMINGA_DATA_DIR",
		"GEMINGA_REGOIN=x":             "the variable GEMINGA_REGOIN is no setting; the nearest is GEMINGA_REGION",
		"GEMINGA_LOG_LVL=x":            "the variable GEMINGA_LOG_LVL is no setting; the nearest is GEMINGA_LOG_LEVEL",
		"GEMINGA_STORAGE_CACH_SIZ=x":   "the variable GEMINGA_STORAGE_CACH_SIZ is no setting; the nearest is GEMINGA_STORAGE_CACHE_SIZE",
		"GEMINGA_LOG_FORMAT=xml":       `GEMINGA_LOG_FORMAT: log.format cannot be "xml": write one of text, json`,
		"GEMINGA_PORT=tcp://a:6650":    "",
		"GEMINGA_NODE_PORT=tcp://a:1":  "",
		"GEMINGA_PORT_6650_TCP_ADDR=a": "",
		"GEMINGA_SERVICE_HOST=a":       "",
		"GEMINGA_BIN=/bin/geminga":     "",
		"GEMINGA_HOME=/opt":            "",
		"GEMINGA_URL=http://a":         "",
		"GEMINGA_TOKEN=a":              "",
	} {
		got := ""
		if _, err := Load(Standalone(), Sources{Environment: []string{variable}}); err != nil {
			got = err.Error()
		}
		if got != want {
			t.Errorf("%s: got %q, want %q", variable, got, want)
		}
	}
}

func TestEncodingsAndLineEndings(t *testing.T) {
	const text = "# Zürich\r\nregion: west\r\ndataDir: data\r\nbroker:\r\n  keepAlive: 2 Min\r\n"
	for name, enc := range map[string]encoding.Encoding{
		"UTF-8":               unicode.UTF8,
		"UTF-8 with BOM":      unicode.UTF8BOM,
		"UTF-16LE with BOM":   unicode.UTF16(unicode.LittleEndian, unicode.UseBOM),
		"UTF-16BE with BOM":   unicode.UTF16(unicode.BigEndian, unicode.UseBOM),
		"Windows-1252 remark": charmap.Windows1252,
	} {
		t.Run(name, func(t *testing.T) {
			encoded, err := enc.NewEncoder().String(text)
			if err != nil {
				t.Fatal(err)
			}
			got, err := load(t, encoded, Sources{})
			if err != nil || got.Region != "west" || got.DataDir != "data" || got.Broker.KeepAlive != Duration(2*time.Minute) {
				t.Errorf("got %+v, %v", got, err)
			}
		})
	}
}

func TestUTF16WithoutAByteOrderMarkIsRefusedWithTheCause(t *testing.T) {
	for _, order := range []unicode.Endianness{unicode.LittleEndian, unicode.BigEndian} {
		encoded, _ := unicode.UTF16(order, unicode.IgnoreBOM).NewEncoder().String("region: west\n")
		if _, err := load(t, encoded, Sources{}); err == nil || !strings.Contains(err.Error(), "save the file as UTF-8") {
			t.Errorf("got %v", err)
		}
	}
}

func TestStandaloneExampleHasEverySettingAtItsDefault(t *testing.T) {
	const path = "../../configs/standalone.yaml"
	got, err := Load(Config{}, Sources{File: path})
	if err != nil {
		t.Fatal(err)
	}
	want, err := Load(Standalone(), Sources{})
	want.Regions, want.Nodes, want.External = []Region{}, []Node{}, External{Etcd: []string{}, NATS: []string{}}
	if err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v\nwant %+v, %v", got, want, err)
	}
}

func TestThreeRegionExamplesAgree(t *testing.T) {
	paths, _ := filepath.Glob("../../configs/three-regions/*.yaml")
	nodes := map[string]Config{}
	for _, path := range paths {
		c, err := Load(Default(), Sources{File: path})
		if err != nil {
			t.Fatal(err)
		}
		nodes[c.Region] = c
	}
	if len(nodes) != 3 {
		t.Fatalf("%d regions in %v", len(nodes), paths)
	}
	for _, c := range nodes {
		if len(c.Regions) != 3 || !reflect.DeepEqual(c.Bootstrap, nodes["us-west"].Bootstrap) {
			t.Errorf("%s does not describe the same deployment", c.Region)
		}
		for _, region := range c.Regions {
			at := nodes[region.Name].Listen
			if want := (Region{region.Name, []string{at.Geo}, "pulsar://" + at.Pulsar, "http://" + at.HTTP, nil}); !reflect.DeepEqual(region, want) {
				t.Errorf("%s has %v, want %v", c.Region, region, want)
			}
		}
	}
}
